"""Random 4-bit weights whose exact values are known, and the checking of a stack of them."""

import torch
import torch.nn.functional as F

from tests.support.numerics import ROUNDING
from tokenmill.kernels.experts.groups import NO_SLOT
from tokenmill.kernels.four_bit.tiles import tile_int4, tile_nvfp4
from tokenmill.kernels.fp8 import FP8

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
# INT4's group, with None for whole rows, and whether it has zero points
KINDS = {"nvfp4": None, "int4": (128, False), "int4 zeros": (32, True), "int4 rows": (None, True)}


def packed(codes):
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def nvfp4(codes, block_scales, row_scales, dtype):
    """The tiles, and the float64 weight."""
    values = torch.tensor(E2M1, dtype=torch.float64, device=codes.device)[codes]
    exact = values * block_scales.double().repeat_interleave(16, dim=1) * row_scales[:, None]
    return tile_nvfp4(packed(codes), block_scales, row_scales, dtype), exact


def random_weight(kind, outputs, inputs, dtype, device):
    codes = torch.randint(16, (outputs, inputs), device=device)
    if kind == "nvfp4":
        block_scales = (torch.rand(outputs, inputs // 16, device=device) * 448).to(FP8)
        row_scales = (0.5 + torch.rand(outputs, device=device)) / (700 * inputs**0.5)
        return nvfp4(codes, block_scales, row_scales, dtype)
    group, has_zeros = KINDS[kind]
    group = group or inputs
    grid = outputs, -(-inputs // group)
    scales = ((0.5 + torch.rand(grid, device=device)) / (5 * inputs**0.5)).to(dtype)
    zeros = torch.randint(16, grid, dtype=torch.uint8, device=device) if has_zeros else None
    of_column = torch.arange(inputs, device=device) // group
    exact = (codes.double() - (zeros[:, of_column] if has_zeros else 8)) * scales[:, of_column]
    return tile_int4(packed(codes), scales, zeros, group, dtype), exact


def route(tokens, choices, count, device, *, hot=False):
    """Slot 1 stays empty, and the second token is padding. With `hot`, all choose the last slot."""
    merits = torch.rand(tokens, count)
    merits[:, 1] = -1
    merits[:, -1] += hot
    slots = merits.topk(choices).indices.int()
    slots[1:2] = NO_SLOT
    return slots.to(device)


def check_pairs(experts, groups, product, dtype, swiglus=(True, False)):
    """As gate and up on a row for each token, then as down on a row for each pair.

    `product(slot, x)` is the answer for that slot's inputs.
    """
    slots = groups.slots.flatten()
    is_routed = slots != NO_SLOT
    outputs, inputs = experts.shape
    for swiglu in swiglus:
        rows = len(groups.slots) if swiglu else groups.pairs
        x = torch.randn(rows, inputs, device=slots.device).to(dtype)
        x[~is_routed.view(rows, -1).any(dim=1)] = torch.nan
        of_pair = x.repeat_interleave(groups.pairs // rows, dim=0)
        want = x.new_zeros(groups.pairs, outputs, dtype=torch.float64)
        for slot in slots[is_routed].unique().tolist():
            want[slots == slot] = product(slot, of_pair[slots == slot])
        if swiglu:
            gate, up = want.chunk(2, dim=1)
            got, want = experts.multiply_swiglu(x, groups, None), F.silu(gate) * up
        else:
            got = experts.multiply(x, groups)
        assert (got.shape, got.dtype) == (want.shape, dtype)
        errors = ((got - want).norm(dim=1) / want.norm(dim=1))[is_routed]
        assert errors.max() < ROUNDING[dtype] * (2 if swiglu else 1)  # a product of two sums
