"""The latent's norm, RoPE and the write to the paged cache, in one pass.

The cache is a `PagedKV` of one head, whose keys are the rotated keys and whose values are the
normed latents. In FP8 a key has a scale of its own, and all latents share a fixed one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.kernels.e4m3 import kernel_view, saturate_to_fp8
from tokenmill.kernels.fp8 import (
    FP8_MAX,
    SMALLEST_SCALE,
    Fp8Input,
    fitting_scale,
    group_within,
    quantize_reference,
)
from tokenmill.kernels.latent.widths import Queries
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.norm import rms_norm_reference
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces
from tokenmill.kernels.rope import load_halves, load_pairs, rotated_reference, sorted_into_halves
from tokenmill.kernels.rope_cache import store_halves, write_reference, written_slots

HEADS_PER_PROGRAM = 32


@dataclass(frozen=True)
class LatentNorm:
    weight: Tensor  # [rank]
    eps: float
    rounding: Fp8Input | None = None  # leaves the values that a layer with this input would see

    def fp8_scale(self) -> float:
        """No latent saturates under it: at most, one channel holds all of a token's energy."""
        largest = math.sqrt(len(self.weight)) * float(self.weight.abs().max())
        return max(largest / FP8_MAX, SMALLEST_SCALE)


def _rotate_reference(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    return rotated_reference(sorted_into_halves(x) if interleaved else x, rotation)


def cache_latents_reference(
    query: Tensor,
    compressed: Tensor,
    rotation: Tensor,
    kv: PagedKV,
    places: TokenPlaces,
    norm: LatentNorm,
    interleaved: bool,
) -> Queries:
    rope = kv.head_size
    latent = rms_norm_reference(compressed[:, :-rope], norm.weight, norm.eps)
    latent = quantize_reference(latent, norm.rounding, torch.float32).float()
    key = _rotate_reference(compressed[:, None, -rope:], rotation, interleaved)
    slots = places.once_per_table(written_slots, kv)
    write_reference(key, slots, kv.keys, kv.key_scale, kv.key_token_scales)
    write_reference(latent[:, None], slots, kv.values, kv.value_scale, None)
    rotated = _rotate_reference(query[..., -rope:], rotation, interleaved)
    return Queries(query[..., :-rope], rotated.to(query.dtype))


@kernel()
def _load_rotated(
    ptrs: Block, live: Block, cos: Block, sin: Block, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
) -> Block:
    """From a column of pointers to the first channels -> the two members of each pair."""
    low, high = load_pairs(ptrs, live, HALF, cos.shape[1], INTERLEAVED)
    return low * cos - high * sin, high * cos + low * sin


@kernel()
def _round_to_fp8(x: Block, scale_ptr: Pointer, SPAN: tl.constexpr) -> Block:
    """Under the fixed scale if there is one, or else one that fits each SPAN channels."""
    spans = tl.reshape(x, (x.shape[0] // SPAN, SPAN))
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)
    else:
        scale = fitting_scale(tl.max(tl.abs(spans), axis=1))[:, None]
    codes = tl.clamp(spans / scale, -448.0, 448.0).to(tl.float8e4nv)
    return tl.reshape(codes.to(tl.float32) * scale, x.shape)


@kernel("table_stride")
def _latent_cache_kernel(
    query_ptr: Pointer,
    compressed_ptr: Pointer,
    rotation_ptr: Pointer,
    rows_ptr: Pointer,
    positions_ptr: Pointer,
    page_table_ptr: Pointer,
    rotated_ptr: Pointer,
    keys_ptr: Pointer,
    latents_ptr: Pointer,
    key_scales_ptr: Pointer,
    norm_ptr: Pointer,
    rounding_scale_ptr: Pointer,
    table_stride: int,
    latent_scale: float,
    eps: float,
    QUERY_STRIDE: tl.constexpr,
    COMPRESSED_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    PLAIN: tl.constexpr,
    HALF: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROUNDING_SPAN: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A token's first program writes its slot, and each of the others rotates some queries."""
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    # The step's layout was fixed before the first layer, so it needs no wait.
    row = tl.load(rows_ptr + token).to(tl.int64)
    position = tl.load(positions_ptr + token)
    page = tl.load(page_table_ptr + row * table_stride + position // PAGE_SIZE, mask=row >= 0)
    await_inputs(CHAINED)
    release_next(CHAINED)

    cos, sin = load_halves(rotation_ptr + token * (2 * HALF) + pairs, pairs < HALF, HALF)
    if tl.program_id(1) > 0:
        heads = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        query_ptrs = query_ptr + token * QUERY_STRIDE + heads * (PLAIN + 2 * HALF) + PLAIN
        q_low, q_high = _load_rotated(query_ptrs, heads < HEADS, cos, sin, HALF, INTERLEAVED)
        store_halves(
            rotated_ptr, None, 1.0, token * HEADS + heads, heads < HEADS, q_low, q_high, HALF
        )
    elif row >= 0:
        slot = page.to(tl.int64) * PAGE_SIZE + position % PAGE_SIZE
        source_ptr = compressed_ptr + token * COMPRESSED_STRIDE
        one = tl.arange(0, 1)[:, None]
        low, high = _load_rotated(source_ptr + RANK + one, one == 0, cos, sin, HALF, INTERLEAVED)
        store_halves(keys_ptr, key_scales_ptr, 1.0, slot + one, one == 0, low, high, HALF)

        dims = tl.arange(0, BLOCK_RANK)
        x = tl.load(source_ptr + dims, mask=dims < RANK, other=0.0).to(tl.float32)
        weight = tl.load(norm_ptr + dims, mask=dims < RANK, other=0.0).to(tl.float32)
        latent = x * tl.rsqrt(tl.sum(x * x) / RANK + eps) * weight
        if ROUNDING_SPAN:
            latent = _round_to_fp8(latent, rounding_scale_ptr, ROUNDING_SPAN)
        if key_scales_ptr is not None:
            latent = saturate_to_fp8(latent, latent_scale, latents_ptr)
        tl.store(latents_ptr + slot * RANK + dims, latent, mask=dims < RANK)


def cache_latents(
    query: Tensor,
    compressed: Tensor,
    rotation: Tensor,
    kv: PagedKV,
    places: TokenPlaces,
    norm: LatentNorm,
    interleaved: bool,
) -> Queries:
    """Store each token's latent and key; return its queries.

    `query` is [tokens, heads, plain + rope] and `compressed` [tokens, rank + rope]; either may be
    some columns of a wider matrix. `rotation` is float32 [tokens, rope]: cosines, then sines.
    RoPE pairs neighbouring channels if `interleaved`, and otherwise those half a width apart.
    """
    if not uses_triton(query):
        return cache_latents_reference(query, compressed, rotation, kv, places, norm, interleaved)
    assert query[0].is_contiguous() and compressed.stride(1) == 1 and rotation.is_contiguous()
    (tokens, heads, size), rank, rope = query.shape, len(norm.weight), kv.head_size
    block_heads, block_rank = min(next_power_of_2(heads), HEADS_PER_PROGRAM), next_power_of_2(rank)
    rotated = query.new_empty(tokens, heads, rope)
    launch(
        _latent_cache_kernel,
        (tokens, 1 + cdiv(heads, block_heads)),
        query,
        compressed,
        rotation,
        places.rows,
        places.positions,
        kv.page_table,
        rotated,
        kernel_view(kv.keys),
        kernel_view(kv.values),
        kv.key_token_scales,
        norm.weight,
        norm.rounding and norm.rounding.scale,
        kv.page_table.stride(0),
        kv.value_scale,
        norm.eps,
        QUERY_STRIDE=query.stride(0),
        COMPRESSED_STRIDE=compressed.stride(0),
        HEADS=heads,
        RANK=rank,
        PLAIN=size - rope,
        HALF=rope // 2,
        PAGE_SIZE=kv.page_size,
        INTERLEAVED=interleaved,
        ROUNDING_SPAN=(group_within(norm.rounding, rank) or block_rank) if norm.rounding else 0,
        BLOCK_HEADS=block_heads,
        BLOCK_RANK=block_rank,
        BLOCK_HALF=next_power_of_2(rope // 2),
    )
    return Queries(query[..., :-rope], rotated)
