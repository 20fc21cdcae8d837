from contextlib import nullcontext

import pytest
import torch

from tests.support.four_bit import KINDS, nvfp4, packed, random_weight
from tests.support.numerics import (
    OUTPUT_FORMATS,
    ROUNDING,
    assert_same_activation,
    relative_error,
    wanted_input,
)
from tokenmill.kernels.four_bit import four_bit_linear, four_bit_swiglu
from tokenmill.kernels.four_bit.scratch import decode_weight
from tokenmill.kernels.four_bit.tiles import tile_nvfp4
from tokenmill.kernels.fp8 import FP8, quantize_reference, to_fp8
from tokenmill.kernels.launch import posing_as
from tokenmill.kernels.swiglu import swiglu_reference


def operands(kind, tokens, outputs, inputs, dtype, device):
    weight, exact = random_weight(kind, outputs, inputs, dtype, device)
    x = torch.randn(tokens, inputs, device=device).to(dtype)
    bias = torch.randn(outputs, device=device).to(dtype)
    return (x, weight, bias), x.double() @ exact.T + bias


@pytest.mark.parametrize("global_scale", [1.7e-4, 23.0])
def test_every_code_under_every_finite_scale(global_scale, kernel_device, kernel_dtype):
    """Q5: zero, negative and subnormal scales too. Each weight is rounded once, on every path."""
    scales = torch.arange(256, dtype=torch.uint8, device=kernel_device).view(FP8)
    scales = scales.float().nan_to_num(1.0).to(FP8).view(64, 4)
    row_scales = torch.full((64,), global_scale, device=kernel_device)
    for turn in range(16 if kernel_device == "cuda" else 1):  # other codes in each place
        codes = (torch.arange(64, device=kernel_device).expand(64, 64) + 7 * turn) % 16
        weight, exact = nvfp4(codes, scales, row_scales, kernel_dtype)
        want = exact.float().to(kernel_dtype)
        one_hot = torch.eye(64, dtype=kernel_dtype, device=kernel_device)

        assert want.isfinite().all()
        assert torch.equal(decode_weight(weight, kernel_dtype), want)
        for tokens in (8, 16, 64):
            got = torch.cat([four_bit_linear(x, weight) for x in one_hot.split(tokens)])
            assert torch.equal(got.T, want)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "tokens, outputs, inputs",
    [(1, 32, 3072), (11, 83, 336), (3, 5, 16), (37, 83, 720), (600, 21, 48)],
)
@pytest.mark.slow
def test_awkward_sizes(tokens, outputs, inputs, kind, kernel_device, kernel_dtype):
    arguments, want = operands(kind, tokens, outputs, inputs, kernel_dtype, kernel_device)
    assert relative_error(four_bit_linear(*arguments), want) < ROUNDING[kernel_dtype]


@pytest.mark.parametrize("tokens", [2, 20])
def test_int4_inputs_in_multiples_of_8(tokens, kernel_device):
    arguments, want = operands("int4 zeros", tokens, 16, 72, torch.float16, kernel_device)
    assert relative_error(four_bit_linear(*arguments), want) < ROUNDING[torch.float16]


@pytest.mark.parametrize("kind, output", [*zip(KINDS, OUTPUT_FORMATS, strict=False)])
@pytest.mark.parametrize("tokens, width", [(5, 80), (19, 80), (5, 72)])
def test_swiglu(tokens, width, kind, output, kernel_device):
    dtype, wanted = torch.float16, wanted_input(output, kernel_device)
    arguments, gate_up = operands(kind, tokens, 2 * width, 272, dtype, kernel_device)
    exact = swiglu_reference(gate_up)
    want = quantize_reference(exact, wanted, dtype)
    got = four_bit_swiglu(*arguments, wanted)
    if wanted is None:
        assert_same_activation(got, want)
        return
    # Among so few values, one near a tie would decide a norm. So each is checked by itself.
    slack = ROUNDING[dtype] * exact.abs().amax(dim=1, keepdim=True)
    low, high = (to_fp8(exact + each, got.scale).float() for each in (-slack, slack))
    assert ((low <= got.values.float()) & (got.values.float() <= high)).all()
    assert relative_error(got.scale, want.scale) < ROUNDING[dtype]


@pytest.mark.parametrize("tokens", [3, 20])
def test_a_padding_row_of_nan_stays_in_its_row(tokens, kernel_device):
    (x, *rest), want = operands("nvfp4", tokens, 32, 208, torch.float16, kernel_device)
    x[-1] = torch.nan
    assert relative_error(four_bit_linear(x, *rest)[:-1], want[:-1]) < ROUNDING[torch.float16]


@pytest.mark.gpu
@pytest.mark.parametrize("kind, card", [("nvfp4", None), ("int4 zeros", None), ("int4", 86)])
@pytest.mark.parametrize("outputs, inputs", [(6144, 4096), (4096, 14336), (28672, 4096)])
def test_real_shapes_on_both_sides_of_each_handover(outputs, inputs, kind, card):
    (x, *rest), want = operands(kind, 513, outputs, inputs, torch.bfloat16, "cuda")
    multiply = four_bit_linear
    if outputs > 20_000:
        multiply, want = four_bit_swiglu, swiglu_reference(want)
    with posing_as(card) if card else nullcontext():
        for tokens in (1, 8, 9, 16, 17, 64, 65, 256, 257, 512, 513):
            got = multiply(x[:tokens], *rest)
            assert relative_error(got, want[:tokens]) < ROUNDING[torch.bfloat16]
            assert torch.equal(got, multiply(x[:tokens], *rest))


@pytest.mark.gpu
def test_weight_past_2_to_the_31_elements():
    """K6"""
    outputs, inputs, dtype = 2**31 // 8192 + 64, 8192, torch.bfloat16
    _, exact = nvfp4(
        codes := torch.randint(16, (64, inputs), device="cuda"),
        scales := torch.ones(64, inputs // 16, device="cuda").to(FP8),
        torch.ones(64, device="cuda"),
        dtype,
    )
    all_codes = torch.zeros(outputs, inputs // 2, dtype=torch.uint8, device="cuda")
    all_codes[-64:] = packed(codes)
    all_scales = scales.view(torch.uint8).repeat(outputs // 64, 1).view(FP8)
    weight = tile_nvfp4(all_codes, all_scales, torch.ones(outputs, device="cuda"), dtype)
    x = torch.randn(600, inputs, device="cuda").to(dtype)
    for tokens in (2, 40, 600):
        got = four_bit_linear(x[:tokens], weight)[:, -64:]
        assert relative_error(got, x[:tokens].double() @ exact.T) < ROUNDING[dtype]
