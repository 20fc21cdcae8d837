"""RoPE's cosines and sines, and applying them where there is no cache to write."""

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


def rotation_by(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=1).contiguous()


def rotation_at_reference(
    positions: Tensor, frequencies: Tensor, axes: Tensor | None, gain: float
) -> Tensor:
    by_frequency = positions[:, None] if positions.dim() == 1 else positions.T[:, axes]
    rotation = rotation_by(by_frequency * frequencies)
    return rotation if gain == 1 else rotation * gain


@kernel("positions_ptr", "axis_stride")
def _rotation_kernel(
    out_ptr: Pointer,
    positions_ptr: Pointer,
    frequencies_ptr: Pointer,
    axes_ptr: Pointer,
    axis_stride: int,
    gain: float,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """It never releases the next kernel, so that all the layers find the step's layout written."""
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HALF)
    inside = pairs < HALF
    frequencies = tl.load(frequencies_ptr + pairs, mask=inside, other=0.0)
    axes = 0 if axes_ptr is None else tl.load(axes_ptr + pairs, mask=inside, other=0)
    await_inputs(CHAINED)
    angles = tl.load(positions_ptr + axes * axis_stride + token).to(tl.float32) * frequencies
    out_ptrs = out_ptr + token * (2 * HALF) + pairs
    tl.store(out_ptrs, tl.cos(angles) * gain, mask=inside)
    tl.store(out_ptrs + HALF, tl.sin(angles) * gain, mask=inside)


def rotation_at(positions: Tensor, frequencies: Tensor, axes: Tensor | None, gain: float) -> Tensor:
    """[tokens], or [3, tokens] -> float32 [tokens, 2 * frequencies]: cosines, then sines.

    `axes` says which of three positions each frequency turns with.
    """
    if not uses_triton(positions):
        return rotation_at_reference(positions, frequencies, axes, gain)
    positions, tokens, half = positions.contiguous(), positions.shape[-1], len(frequencies)
    out = frequencies.new_empty(tokens, 2 * half)
    axis_stride = tokens if positions.dim() == 2 else 0
    sizes = {"HALF": half, "BLOCK_HALF": next_power_of_2(half), "num_warps": 2}
    launch(
        _rotation_kernel,
        (tokens,),
        out,
        positions,
        frequencies,
        axes,
        axis_stride,
        float(gain),
        **sizes,
    )
    return out


def sorted_into_halves(heads: Tensor) -> Tensor:
    """Of heads whose pairs are neighbours: the first of each pair, then the second."""
    return torch.cat([heads[..., 0::2], heads[..., 1::2]], dim=-1)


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
def load_pairs(
    heads_ptrs: Block,
    is_head: Block,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
) -> Block:
    """For a column of heads: the first of each pair, and the second."""
    if NEIGHBOURS:
        dims = tl.arange(0, 2 * BLOCK_HALF)[None, :]
        whole = tl.load(heads_ptrs + dims, mask=is_head & (dims < 2 * HALF), other=0.0)
        low, high = tl.split(tl.reshape(whole.to(tl.float32), (is_head.shape[0], BLOCK_HALF, 2)))
    else:
        dims = tl.arange(0, BLOCK_HALF)[None, :]
        low, high = load_halves(heads_ptrs + dims, is_head & (dims < HALF), HALF)
    return low, high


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
