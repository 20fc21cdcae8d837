"""RoPE where there is no cache to write."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
    uses_triton,
)


def rotated_reference(heads: Tensor, rotation: Tensor) -> Tensor:
    """Float32 [tokens, heads, head size]."""
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


@kernel()
def load_halves(ptrs: Block, mask: Block, HALF: tl.constexpr) -> Block:
    low = tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)
    return low, tl.load(ptrs + HALF, mask=mask, other=0.0).to(tl.float32)


@kernel()
def _rotate_kernel(
    heads_ptr: Pointer,
    rotation_ptr: Pointer,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    inside = (heads < HEADS) & (dims < HALF)
    ptrs = heads_ptr + token * STRIDE + heads * (2 * HALF) + dims
    await_inputs(CHAINED)
    release_next(CHAINED)
    cos, sin = load_halves(rotation_ptr + token * (2 * HALF) + dims, dims < HALF, HALF)
    low, high = load_halves(ptrs, inside, HALF)
    tl.store(ptrs, low * cos - high * sin, mask=inside)
    tl.store(ptrs + HALF, high * cos + low * sin, mask=inside)


def rotate(heads: Tensor, rotation: Tensor) -> None:
    """[tokens, heads, head size], in place. `rotation` is as `Rope` gives it."""
    if not uses_triton(heads):
        heads.copy_(rotated_reference(heads, rotation))
        return
    tokens, count, size = heads.shape
    assert heads.stride()[1:] == (size, 1) and rotation.is_contiguous()
    launch(
        _rotate_kernel,
        (tokens,),
        heads,
        rotation,
        STRIDE=heads.stride(0),
        HEADS=count,
        HALF=size // 2,
        BLOCK_HEADS=next_power_of_2(count),
        BLOCK_HALF=next_power_of_2(size // 2),
    )
