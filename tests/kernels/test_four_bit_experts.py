"""Stacks of NVFP4 and INT4 experts, against each pair's own product in float64."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.support.four_bit import KINDS, check_pairs, random_weight, route
from tokenmill.kernels.experts.groups import NO_SLOT, Groups, group_pairs, sort_pairs_reference
from tokenmill.kernels.launch import posing_as
from tokenmill.quant.experts.stacking import as_experts, stack_weights
from tokenmill.quant.formats.base import tensors_in
from tokenmill.quant.formats.tiled import TiledFourBit

SLOW = pytest.mark.slow


class Stack:
    """Every slot has its own codes, scales and zero points, and if `reordered` its own order."""

    def __init__(self, kind, count, outputs, inputs, dtype, device, *, reordered=False):
        self.dtype, self.exact = dtype, {}

        def make(slot):
            tiles, exact = random_weight(kind, outputs, inputs, dtype, device)
            order = torch.randperm(inputs, device=device) if reordered else None
            self.exact[slot] = exact[:, order.argsort()] if reordered else exact
            return TiledFourBit(tiles, kind, dtype, order)

        self.experts = as_experts(stack_weights(count, make, torch.device(device)))

    def check(self, groups, **options):
        check_pairs(self.experts, groups, self.product, self.dtype, **options)

    def product(self, slot, x):
        return x.double() @ self.exact[slot].T


@pytest.mark.parametrize(
    "kind, tokens",
    [*((kind, 3) for kind in KINDS), *(pytest.param(kind, 19, marks=SLOW) for kind in KINDS)],
)
def test_each_pair_gets_its_own_experts_product(tokens, kind, kernel_device, kernel_dtype):
    groups = sort_pairs_reference(route(tokens, 2, 3, kernel_device), 3)
    Stack(kind, 3, 32 if tokens == 3 else 160, 144, kernel_dtype, kernel_device).check(groups)


@pytest.mark.parametrize("kind", ["nvfp4", pytest.param("int4 zeros", marks=SLOW)])
def test_unsorted_pairs(kind, kernel_device):
    """The rows are longer than the steps that are loaded ahead."""
    slots = torch.tensor([[2, 0], [NO_SLOT, NO_SLOT], [NO_SLOT, 2]], dtype=torch.int32)
    Stack(kind, 3, 32, 1168, torch.float16, kernel_device).check(Groups(slots.to(kernel_device), 3))


@pytest.mark.parametrize("tokens", [2, pytest.param(12, marks=SLOW)])
@pytest.mark.parametrize("kind, outputs, inputs", [("nvfp4", 42, 16), ("int4 zeros", 48, 72)])
def test_gate_and_up_that_share_a_tile(kind, outputs, inputs, tokens, kernel_device):
    groups = group_pairs(route(tokens, 2, 3, kernel_device), 3)
    Stack(kind, 3, outputs, inputs, torch.float16, kernel_device).check(groups)


@pytest.mark.parametrize("tokens", [1, 12])
def test_each_slot_has_its_own_activation_order(tokens, kernel_device):
    groups = group_pairs(route(tokens, 2, 3, kernel_device), 3)
    Stack("int4", 3, 32, 528, torch.float16, kernel_device, reordered=True).check(groups)


@pytest.mark.parametrize("tokens", [30, 130, 300, 1400])
def test_all_pairs_on_one_slot(tokens, kernel_device):
    """Whatever the tiles were chosen for. The last one takes each of its sizes."""
    slots = route(tokens, 1, 8, kernel_device, hot=True)
    with posing_as(90) if kernel_device == "cpu" else nullcontext():
        Stack("nvfp4", 8, 32, 64, torch.float16, kernel_device).check(group_pairs(slots, 8))


def test_an_expert_is_whole_in_its_slot(kernel_device):
    """So moving it needs only copies within the stacked tensors."""
    stack = Stack("int4 zeros", 3, 32, 64, torch.float16, kernel_device, reordered=True)
    for tensor in tensors_in(stack.experts):
        tensor.copy_(tensor.roll(1, dims=0))
    stack.exact = {(slot + 1) % 3: exact for slot, exact in stack.exact.items()}
    stack.check(group_pairs(route(3, 2, 3, kernel_device), 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind, card, count, choices, outputs, inputs",
    [
        ("nvfp4", None, 128, 8, 1536, 2048),
        ("int4 zeros", None, 128, 8, 2048, 768),
        ("int4", 86, 8, 2, 4096, 14336),
    ],
    ids=["Qwen3 gate and up", "Qwen3 down", "Mixtral down"],
)
def test_real_shapes_in_every_plan(kind, card, count, choices, outputs, inputs):
    torch.manual_seed(0)
    stack = Stack(kind, count, outputs, inputs, torch.bfloat16, "cuda")
    with posing_as(card) if card else nullcontext():
        for usual_size in (0, 3, 12, 30, 100, 250):
            tokens = max(1, usual_size * count // choices)
            groups = group_pairs(route(tokens, choices, count, "cuda", hot=True), count)
            stack.check(groups, swiglus=[outputs == 1536])


@pytest.mark.gpu
def test_a_stack_of_more_than_2_to_the_31_bytes():
    """K6. DeepSeek-V3's gate and up, in the last slots of 256."""
    torch.manual_seed(0)
    stack = Stack("nvfp4", 4, 4096, 7168, torch.bfloat16, "cuda")
    tiles = stack.experts.tiles
    grown = {
        name: torch.cat([each.new_zeros(252, *each.shape[1:]), each])
        for name, each in vars(tiles).items()
        if isinstance(each, torch.Tensor)
    }
    assert grown["words"][:252].nbytes > 2**31
    stack.experts = replace(stack.experts, tiles=replace(tiles, **grown))
    stack.exact = {252 + slot: exact for slot, exact in stack.exact.items()}
    for tokens in (1, 64, 3000):
        slots = route(tokens, 2, 4, "cuda")
        stack.check(group_pairs(slots.where(slots == NO_SLOT, slots + 252), 256), swiglus=[True])
