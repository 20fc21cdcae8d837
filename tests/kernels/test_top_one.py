"""Llama 4's short way for a few tokens: its kernel, its layer, and a producer's checkpoint."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.support.checkpoints import expected_of
from tests.support.engines import logits_by_position, start_engine
from tests.support.numerics import relative_error
from tests.support.top_one import STATIC, build_block
from tokenmill.kernels.experts.groups import NO_SLOT
from tokenmill.kernels.experts.top_one import MOST_TOKENS, route_top_one, route_top_one_reference
from tokenmill.kernels.fp8 import Fp8Input, values_of
from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.quant.formats.base import tensors_in

BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32]}
INT4 = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
# Each one's config and settings, and the error that quantizing its activations may add.
FORMATS = {
    "plain": (None, {}, 1e-5),
    "FP8 weights": (STATIC, {"quantize_activations": False}, 1e-5),
    "FP8 by token": (None, {"quantization": "fp8"}, 0.08),
    "FP8 blocks": (BLOCKS, {}, 0.08),
    "NVFP4": (None, {"quantization": "nvfp4", "quantize_activations": False}, 1e-5),
    "INT4": (INT4, {}, 1e-5),
    "plain shared": (STATIC | {"modules_to_not_convert": ["mlp.shared_expert"]}, {}, 0.08),
    "plain shared down": (
        STATIC | {"modules_to_not_convert": ["mlp.shared_expert.down_proj"]},
        {},
        0.08,
    ),
}


def rows_with_padding(tokens, device):
    rows = torch.arange(tokens, dtype=torch.int32, device=device)
    rows[1::3] = -1
    return rows


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("scales", ["none", "fixed", "token", "group"])
@pytest.mark.parametrize("tokens, experts, width", [(1, 16, 2100), (3, 5, 48), (8, 3, 96)])
def test_against_the_reference(tokens, experts, width, scales, shared, kernel_device, kernel_dtype):
    logits = torch.randn(3, tokens, experts, device=kernel_device)
    x = torch.randn(tokens, width, device=kernel_device).to(kernel_dtype)
    rows = rows_with_padding(tokens, kernel_device)
    fixed = Fp8Input(0.01 * 3.0 ** torch.rand(experts + shared, device=kernel_device))
    wanted = {"fixed": fixed, "token": Fp8Input(), "group": Fp8Input(group=32)}.get(scales)

    got, groups = route_top_one(logits, x, rows, wanted, shared=shared)
    want, sorted_groups = route_top_one_reference(logits, x, rows, wanted, shared)

    assert groups.slots.equal(sorted_groups.slots) and groups.num_slots == experts + shared
    has_slot = groups.slots.flatten() != NO_SLOT
    if tokens > 1:
        assert groups.counts.equal(sorted_groups.counts)
        assert groups.order[: has_slot.sum()].equal(sorted_groups.order[: has_slot.sum()])
    codes = [values_of(each).float()[has_slot] for each in (got, want)]
    assert relative_error(*codes) < (1e-5 if scales == "none" and x.itemsize == 4 else 0.01)
    if scales in ("token", "group"):
        assert relative_error(got.scale[has_slot], want.scale[has_slot]) < 0.01
    elif scales == "fixed":
        assert got.scale is fixed.scale


def test_ties_and_nan_choose_a_real_expert(kernel_device):
    logits = torch.tensor([[[-2.0, 30, 31], [-1, -1, -1], [torch.nan] * 3]], device=kernel_device)
    x, rows = torch.ones(3, 16, device=kernel_device), logits.new_zeros(3, dtype=torch.int32)
    _, groups = route_top_one(logits, x, rows, None, shared=False)
    assert groups.slots.flatten().tolist() == [2, 0, 0]


def run(block, x, rows):
    return block(x, SimpleNamespace(places=TokenPlaces(rows, rows)))


@pytest.mark.parametrize("name", FORMATS)
def test_both_ways_give_the_sum_of_a_weighed_and_the_shared_expert(name, kernel_device):
    config, settings, tolerance = FORMATS[name]
    block, matrices = build_block(config, kernel_device, torch.float32, **settings)
    assert block.experts.adds_shared(1) == ("shared" not in name)

    def expert(index, x):
        gate, up = (matrices[index][0] @ x).chunk(2)
        return matrices[index][1] @ (F.silu(gate) * up)

    for tokens in (1, MOST_TOKENS, MOST_TOKENS + 1):
        x = torch.randn(tokens, block.experts.router.shape[1], device=kernel_device)
        rows = rows_with_padding(tokens, kernel_device)
        best = (x.double() @ block.experts.router.double().T).max(dim=1)
        chosen = zip(x.double(), best.values.sigmoid(), best.indices, strict=True)
        want = torch.stack([expert(n, weight * own) + expert(-1, own) for own, weight, n in chosen])
        assert relative_error(run(block, x, rows)[rows >= 0], want[rows >= 0]) < tolerance


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_few_tokens_take_five_launches(tokens, kernel_device, monkeypatch):
    from triton.runtime.jit import KernelInterface

    block, _ = build_block(STATIC, kernel_device, torch.float32)
    x = torch.randn(tokens, block.experts.router.shape[1], device=kernel_device)
    names, at_grid = [], KernelInterface.__getitem__

    def noting(kernel, grid):
        names.append(kernel.fn.__name__.removesuffix("_kernel").strip("_"))
        return at_grid(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", noting)
    run(block, x, rows_with_padding(tokens, kernel_device))
    assert names == ["router_logits", "route_top_one", *["grouped_matmul"] * 2, "combine"]


def test_the_shared_expert_is_held_once(kernel_device):
    block, _ = build_block(STATIC, kernel_device, torch.float32)

    def storages(*weights):
        return {each.untyped_storage().data_ptr() for each in tensors_in(weights)}

    shared, routed = block.shared_experts, block.experts
    held = storages(routed.gate_up, routed.down)
    assert storages(shared.gate_up_proj.weight, shared.down_proj.weight) <= held


@pytest.mark.slow
def test_modelopts_checkpoint_in_steps_of_few_tokens(checkpoints, kernel_device):
    folder = checkpoints / "modelopt-llama4-fp8"
    expected = expected_of(folder)
    with start_engine(folder, kernel_device, max_num_batched_tokens=MOST_TOKENS) as engine:
        layers = [each for each in engine._runner.model.modules() if hasattr(each, "adds_shared")]
        assert layers and all(each.adds_shared(MOST_TOKENS) for each in layers)
        got = logits_by_position(engine, expected["input_ids"][:16].tolist())
    assert relative_error(got, expected["logits_weight_only"][:16]) < 1.3 * 0.065
