"""Query and key norms, RoPE, and the write to the paged cache, in one pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.e4m3 import kernel_view, saturate_to_fp8
from tokenmill.kernels.fp8 import FP8, dynamic_scale, fitting_scale, to_fp8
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
from tokenmill.kernels.norm import rms_norm_reference
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces
from tokenmill.kernels.rope import load_halves, load_pairs, rotated_reference, sorted_into_halves


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms over each head, applied before RoPE but after any sorting of its pairs."""

    query: Tensor  # [head size]
    key: Tensor
    eps: float


class Sharpening(NamedTuple):
    """Queries grow by 1 + strength * ln(1 + the whole periods up to and with their position)."""

    period: int
    strength: float


@dataclass(frozen=True)
class Positioning:
    """Neighbours are sorted into halves, in queries and keys alike, so no weight is reordered."""

    pairs: Literal["halves", "neighbours"] | None  # of a head, that RoPE turns; None for no RoPE
    sharpening: Sharpening | None = None


PLAIN_ROPE = Positioning("halves")


def write_reference(
    x: Tensor, slots: Tensor, cache: Tensor, scale: float, token_scales: Tensor | None
) -> None:
    x, cache = x.flatten(0, 1)[: len(slots)], cache.flatten(0, 2)
    if cache.dtype != FP8:
        cache.index_copy_(0, slots, x.to(cache.dtype))
        return
    if token_scales is None:
        codes = to_fp8(x, scale)
    else:
        scales = dynamic_scale(x)
        token_scales.view(-1, 1).index_copy_(0, slots, scales)
        codes = to_fp8(x, scales)
    cache.view(torch.uint8).index_copy_(0, slots, codes.view(torch.uint8))


def written_slots(kv: PagedKV, places: TokenPlaces) -> Tensor:
    """[tokens before the padding * kv heads]"""
    real = int((places.rows >= 0).sum())
    return kv.slots(places.rows[:real, None], places.positions[:real, None]).flatten()


def rope_and_cache_reference(
    qkv: Tensor,
    rotation: Tensor | None,
    kv: PagedKV,
    places: TokenPlaces,
    norms: HeadNorms | None = None,
    positioning: Positioning = PLAIN_ROPE,
) -> Tensor:
    all_heads = qkv.float().view(len(qkv), -1, kv.head_size)
    heads = [all_heads.shape[1] - 2 * kv.kv_heads, kv.kv_heads]
    query_key, value = all_heads.split_with_sizes([sum(heads), kv.kv_heads], dim=1)
    if positioning.pairs == "neighbours":
        query_key = sorted_into_halves(query_key)
    if norms is not None:
        weight = torch.cat([norms.query.expand(heads[0], -1), norms.key.expand(heads[1], -1)])
        query_key = rms_norm_reference(query_key, weight, norms.eps)
    if positioning.pairs:
        assert rotation is not None
        query_key = rotated_reference(query_key, rotation)
    query, key = query_key.split_with_sizes(heads, dim=1)
    if sharpening := positioning.sharpening:
        periods = (places.positions + 1) // sharpening.period
        query = query * (1 + sharpening.strength * periods.log1p())[:, None, None]

    slots = places.once_per_table(written_slots, kv)
    write_reference(key, slots, kv.keys, kv.key_scale, kv.key_token_scales)
    write_reference(value, slots, kv.values, kv.value_scale, kv.value_token_scales)
    return query.to(qkv.dtype)


@kernel()
def _norm(low: Block, high: Block, weight_ptr: Pointer, eps: Block, HALF: tl.constexpr) -> Block:
    dims = tl.arange(0, low.shape[1])[None, :]
    low_weight, high_weight = load_halves(weight_ptr + dims, dims < HALF, HALF)
    inverse = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / (2 * HALF) + eps)[:, None]
    return low * inverse * low_weight, high * inverse * high_weight


@kernel()
def store_halves(
    cache_ptr: Pointer,
    token_scales_ptr: Pointer,
    scale: Block,
    slots: Block,
    live: Block,
    low: Block,
    high: Block,
    HALF: tl.constexpr,
) -> None:
    if token_scales_ptr is not None:
        scale = fitting_scale(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), axis=1))[:, None]
        tl.store(token_scales_ptr + slots, scale, mask=live)
    if cache_ptr.dtype.element_ty.primitive_bitwidth == 8:
        low, high = saturate_to_fp8(low, scale, cache_ptr), saturate_to_fp8(high, scale, cache_ptr)
    dims = tl.arange(0, low.shape[1])[None, :]
    ptrs = cache_ptr + slots * (2 * HALF) + dims
    tl.store(ptrs, low, mask=live & (dims < HALF))
    tl.store(ptrs + HALF, high, mask=live & (dims < HALF))


@kernel("table_stride")
def _rope_cache_kernel(
    qkv_ptr: Pointer,
    rotation_ptr: Pointer,
    rows_ptr: Pointer,
    positions_ptr: Pointer,
    page_table_ptr: Pointer,
    query_ptr: Pointer,
    keys_ptr: Pointer,
    values_ptr: Pointer,
    key_token_scales_ptr: Pointer,
    value_token_scales_ptr: Pointer,
    query_norm_ptr: Pointer,
    key_norm_ptr: Pointer,
    table_stride: int,
    key_scale: float,
    value_scale: float,
    eps: float,
    PAIRS: tl.constexpr,
    SHARPENING: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    kv_heads = tl.arange(0, BLOCK_KV_HEADS)[:, None]
    is_query = (heads < HEADS) & (dims < HALF)

    # The step's layout was fixed before the first layer, so it needs no wait.
    row = tl.load(rows_ptr + token).to(tl.int64)
    position = tl.load(positions_ptr + token)
    page = tl.load(page_table_ptr + row * table_stride + position // PAGE_SIZE, mask=row >= 0)
    slots = (page.to(tl.int64) * KV_HEADS + kv_heads) * PAGE_SIZE + position % PAGE_SIZE
    live = (kv_heads < KV_HEADS) & (row >= 0)
    await_inputs(CHAINED)

    if PAIRS is not None:
        cos, sin = load_halves(rotation_ptr + token * (2 * HALF) + dims, dims < HALF, HALF)
    size: tl.constexpr = 2 * HALF
    source = qkv_ptr + token * ((HEADS + 2 * KV_HEADS) * size)
    keys, is_key = source + (HEADS + kv_heads) * size, kv_heads < KV_HEADS
    neighbours: tl.constexpr = PAIRS == "neighbours"
    q_low, q_high = load_pairs(source + heads * size, heads < HEADS, HALF, BLOCK_HALF, neighbours)
    k_low, k_high = load_pairs(keys, is_key, HALF, BLOCK_HALF, neighbours)
    v_low, v_high = load_halves(keys + KV_HEADS * size + dims, is_key & (dims < HALF), HALF)
    if query_norm_ptr is not None:
        q_low, q_high = _norm(q_low, q_high, query_norm_ptr, eps, HALF)
        k_low, k_high = _norm(k_low, k_high, key_norm_ptr, eps, HALF)
    if PAIRS is not None:
        q_low, q_high = q_low * cos - q_high * sin, q_high * cos + q_low * sin
        k_low, k_high = k_low * cos - k_high * sin, k_high * cos + k_low * sin
    if SHARPENING is not None:
        gain = 1 + SHARPENING[1] * tl.log(1.0 + (position + 1) // SHARPENING[0])
        q_low, q_high = q_low * gain, q_high * gain

    query_ptrs = query_ptr + (token * HEADS + heads) * size + dims
    tl.store(query_ptrs, q_low, mask=is_query)
    tl.store(query_ptrs + HALF, q_high, mask=is_query)
    store_halves(keys_ptr, key_token_scales_ptr, key_scale, slots, live, k_low, k_high, HALF)
    store_halves(values_ptr, value_token_scales_ptr, value_scale, slots, live, v_low, v_high, HALF)


def rope_and_cache(
    qkv: Tensor,
    rotation: Tensor | None,
    kv: PagedKV,
    places: TokenPlaces,
    norms: HeadNorms | None = None,
    positioning: Positioning = PLAIN_ROPE,
) -> Tensor:
    """Store keys and values; return queries [tokens, heads, head size].

    `qkv` is [tokens, (heads + 2 * kv heads) * head size]. `rotation` is float32
    [tokens, head size]: cosines, then sines. Without RoPE it may be None.
    """
    if not uses_triton(qkv):
        return rope_and_cache_reference(qkv, rotation, kv, places, norms, positioning)
    assert qkv.is_contiguous()
    assert positioning.pairs is None or (rotation is not None and rotation.is_contiguous())
    tokens, heads = len(qkv), qkv.shape[1] // kv.head_size - 2 * kv.kv_heads
    query = qkv.new_empty(tokens, heads, kv.head_size)
    launch(
        _rope_cache_kernel,
        (tokens,),
        qkv,
        rotation,
        places.rows,
        places.positions,
        kv.page_table,
        query,
        kernel_view(kv.keys),
        kernel_view(kv.values),
        kv.key_token_scales,
        kv.value_token_scales,
        norms.query if norms else None,
        norms.key if norms else None,
        kv.page_table.stride(0),
        kv.key_scale,
        kv.value_scale,
        norms.eps if norms else 0.0,
        PAIRS=positioning.pairs,
        SHARPENING=positioning.sharpening and tuple(positioning.sharpening),
        HEADS=heads,
        KV_HEADS=kv.kv_heads,
        HALF=kv.head_size // 2,
        PAGE_SIZE=kv.page_size,
        BLOCK_HEADS=next_power_of_2(heads),
        BLOCK_KV_HEADS=next_power_of_2(kv.kv_heads),
        BLOCK_HALF=next_power_of_2(kv.head_size // 2),
    )
    return query
