"""Stacks of plain and FP8 experts, against each pair's own product in float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.numerics import ROUNDING, relative_error
from tokenmill.kernels.experts.groups import NO_SLOT, group_pairs
from tokenmill.kernels.fp8 import FP8, Fp8Input, Fp8Tensor, quantize_reference, to_fp8
from tokenmill.kernels.launch import posing_as
from tokenmill.quant.experts.stacking import as_experts, stack_weights
from tokenmill.quant.formats.fp8 import Fp8Weight
from tokenmill.quant.formats.plain import PlainWeight

# The block of the weight's scales, and the form of the input.
FORMATS = {
    "plain": None,
    "static": ((None, None), "static"),
    "per token": ((1, None), "token"),
    "blocks": ((128, 128), 128),
    "blocks, weights only": ((64, 32), None),
    "weights only": ((1, None), None),
}
FP8_SUMS = 4e-3  # tensor cores add FP8 products with few bits


def make_experts(name, count, outputs, inputs, dtype, device):
    """Each of another magnitude, so that a neighbour's scale would show."""
    weights = []
    for slot in range(count):
        plain = torch.randn(outputs, inputs, device=device) * (1 + slot % 4) / inputs**0.5
        plain *= torch.rand(outputs, 1, device=device) + torch.rand(inputs, device=device)
        weight = PlainWeight(plain.to(dtype))
        if FORMATS[name]:
            (rows, columns), form = FORMATS[name]
            fixed = Fp8Input(torch.full((1,), 0.01 + 0.007 * (slot % 3), device=device))
            wanted = {"static": fixed, "token": Fp8Input(), 128: Fp8Input(group=128)}.get(form)
            weight = Fp8Weight.quantize(plain, (rows or outputs, columns or inputs), wanted)
        weights.append(weight.prepare(dtype, activations=True))
    return weights, as_experts(stack_weights(count, weights.__getitem__, torch.device(device)))


def route(tokens, choices, count, device, *, hot=False):
    """The last token is padding. With `hot`, all others choose the last expert."""
    merits = torch.rand(tokens, count)
    merits[:, -1] += hot
    slots = merits.topk(choices).indices.int()
    slots[max(1, tokens - 1) :] = NO_SLOT
    return slots.to(device)


def products(x, weights, slots):
    """Float64 [pairs, outputs], zero where there is no slot."""
    rows = x.double().repeat_interleave(slots.numel() // len(x), dim=0)
    out = rows.new_zeros(len(rows), weights[0].shape[0])
    for slot in slots[slots >= 0].unique().tolist():
        own = slots.flatten() == slot
        out[own] = rows[own] @ weights[slot].decode().double().T
    return out


def check(name, count, outputs, inputs, slots, dtype, device):
    weights, experts = make_experts(name, count, outputs, inputs, dtype, device)
    groups, is_real = group_pairs(slots, count), slots.flatten() >= 0
    has_fast_sums = device == "cuda" and experts.wanted_input and dtype != torch.float32
    tolerance = ROUNDING[dtype] + FP8_SUMS * bool(has_fast_sums)
    for rows in (len(slots), slots.numel()):
        x = torch.randn(rows, inputs, device=device).to(dtype)
        x[~is_real.view(rows, -1)[:, 0]] = torch.nan
        x = quantize_reference(x, getattr(experts, "for_all", None), dtype)
        want = products(x.float(), weights, slots)[is_real]
        if rows == len(slots):
            got = experts.multiply_swiglu(x, groups, None)
            want = F.silu(want[:, : outputs // 2]) * want[:, outputs // 2 :]
        else:
            got = experts.multiply(x, groups)
        assert got.dtype == dtype
        assert relative_error(got[is_real], want) < tolerance


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize("name", FORMATS)
def test_each_pair_gets_its_own_experts_product(name, tokens, kernel_device, kernel_dtype):
    slots = route(tokens, 2, 3, kernel_device, hot=True)
    check(name, 3, 144, 272, slots, kernel_dtype, kernel_device)


@pytest.mark.parametrize("tokens, count", [(2, 40), (70, 5), (1300, 2)])
def test_groups_of_any_size(tokens, count, kernel_device):
    slots = route(tokens, 2, count, kernel_device, hot=True)
    check("plain", count, 136, 24, slots, torch.float16, kernel_device)


@pytest.mark.parametrize("name, inputs", [("plain", 576), ("per token", 1152)])
def test_large_groups_on_hopper(name, inputs, kernel_device):
    if kernel_device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a copy engine")
    with posing_as(90):
        check(name, 2, 272, inputs, route(170, 2, 2, kernel_device), torch.float16, kernel_device)


@pytest.mark.parametrize("name", ["static", "blocks"])
def test_cards_without_fp8_keep_the_weights_packed(name, kernel_device):
    """Q4."""
    with posing_as(80):
        _, experts = make_experts(name, 2, 32, 256, torch.float16, kernel_device)
        assert experts.values.dtype == FP8 and experts.wanted_input is None
        assert "decoded from bytes" in experts.describe()
        check(name, 3, 32, 256, route(9, 2, 3, kernel_device), torch.float16, kernel_device)


def test_the_second_matmul_takes_its_input_under_each_slots_own_scale(kernel_device):
    first, gate_up = make_experts("plain", 3, 64, 48, torch.float32, kernel_device)
    second, down = make_experts("static", 3, 48, 32, torch.float32, kernel_device)
    slots = torch.tensor([[0, 2], [1, 0]], dtype=torch.int32, device=kernel_device)
    groups, x = group_pairs(slots, 3), torch.randn(2, 48).to(kernel_device)

    inner = gate_up.multiply_swiglu(x, groups, down.wanted_input)
    got = down.multiply(inner, groups)

    gate, up = products(x, first, slots).chunk(2, dim=1)
    scales = torch.stack([second[slot].input_format.scale for slot in slots.flatten()])
    rounded = to_fp8(F.silu(gate) * up, scales).double() * scales
    assert isinstance(inner, Fp8Tensor)
    assert relative_error(got, products(rounded, second, slots)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "static", "blocks", "weights only"])
@pytest.mark.parametrize("tokens", [1, 64, 500, 3000])
@pytest.mark.parametrize("count, choices", [(8, 2), (64, 6)])
def test_every_size_of_tile(name, tokens, count, choices):
    torch.manual_seed(0)
    slots = route(tokens, choices, count, "cuda", hot=True)
    check(name, count, 2816, 2048, slots, torch.bfloat16, "cuda")


@pytest.mark.gpu
def test_a_stack_of_more_than_2_to_the_31_weights():
    torch.manual_seed(0)
    slots = route(40, 2, 76, "cuda", hot=True)
    check("static", 76, 4096, 7168, slots, torch.bfloat16, "cuda")
