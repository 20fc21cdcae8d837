"""Attention for one new token per sequence. Long contexts are split, and merged in one launch."""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.attention.softmax import (
    MAX_PROGRAMS,
    Tiles,
    add_sinks,
    attend_range,
    begin_softmax,
    end_softmax,
    find_slots,
    first_seen,
    shared_arguments,
)
from tokenmill.kernels.attention.work import LONE_TOKENS, AttentionWork
from tokenmill.kernels.fp8 import load_scale, store_scaled
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    kernel,
    launch,
    next_power_of_2,
    prefetch,
    release_next,
    tl,
)
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces


def choose_tiles(query: Tensor, kv: PagedKV) -> Tiles:
    if query.itemsize == 4 or kv.head_size > 128:
        return Tiles(keys=32, stages=2, warps=4)
    tokens, is_fp8 = len(query), kv.keys.itemsize == 1
    # Several warps share an item, for latency.
    if is_fp8 and tokens <= LONE_TOKENS:
        return Tiles(keys=256, stages=1, warps=8)
    if is_fp8 and tokens <= 4:
        return Tiles(keys=128, stages=1, warps=4)
    if not is_fp8 and tokens <= 256:
        return Tiles(keys=64, stages=3, warps=4)
    # A single warp never waits at a barrier. FP8 tiles are small, and want several in flight.
    if is_fp8:
        return Tiles(16, stages=7, warps=1) if tokens <= 64 else Tiles(32, stages=5, warps=1)
    return Tiles(keys=32, stages=3, warps=1)


@kernel()
def _merge_splits(
    partials_ptr: Pointer,
    weights_ptr: Pointer,
    first_item: Block,
    splits: Block,
    heads: Block,
    is_head: Block,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> Block:
    """For a column of heads. Always in the order of the splits, whichever finished last."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    total = tl.zeros((heads.shape[0], BLOCK_D), tl.float32)
    largest = tl.full(heads.shape, -1e30, tl.float32)
    denominator = tl.zeros(heads.shape, tl.float32)
    for start in range(0, splits, 4):
        for step in tl.static_range(4):  # unrolled, so that the loads overlap
            index = (first_item + start + step) * HEADS + heads
            inside = is_head & (start + step < splits)
            # Other processors wrote these, so the loads must pass this one's cache.
            log = tl.load(weights_ptr + index, mask=inside, other=-1e30, cache_modifier=".cg")
            partial = tl.load(
                partials_ptr + index * HEAD_SIZE + dims,
                mask=inside & (dims < HEAD_SIZE),
                other=0.0,
                cache_modifier=".cg",
            )
            new_largest = tl.maximum(largest, log)
            weight, fade = tl.exp2(log - new_largest), tl.exp2(largest - new_largest)
            largest = new_largest
            denominator = denominator * fade + weight
            total = total * fade + partial * weight
    return total / denominator


@kernel("table_stride")
def _decode_attention_kernel(
    query_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    counts_ptr: Pointer,
    items_ptr: Pointer,
    partials_ptr: Pointer,
    partial_weights_ptr: Pointer,
    arrivals_ptr: Pointer,
    rows_ptr: Pointer,
    positions_ptr: Pointer,
    page_table_ptr: Pointer,
    keys_ptr: Pointer,
    values_ptr: Pointer,
    key_token_scales_ptr: Pointer,
    value_token_scales_ptr: Pointer,
    sinks_ptr: Pointer,
    table_stride: int,
    score_scale: float,
    value_scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PREFETCHES: tl.constexpr,
    PAIRED: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head = tl.program_id(0)
    dims = tl.arange(0, BLOCK_D)[None, :]
    heads = kv_head * GROUP + tl.arange(0, BLOCK_M)
    is_head = tl.arange(0, BLOCK_M) < GROUP
    inside = is_head[:, None] & (dims < HEAD_SIZE)
    out_scale = load_scale(out_scale_ptr)
    release_next(CHAINED)

    for item in range(tl.program_id(1), tl.load(counts_ptr), tl.num_programs(1)):
        # The step's layout was fixed before the first layer, so it needs no wait.
        token = tl.load(items_ptr + 3 * item).to(tl.int64)
        split = tl.load(items_ptr + 3 * item + 1)
        splits = tl.load(items_ptr + 3 * item + 2)
        pages_ptr = page_table_ptr + tl.load(rows_ptr + token).to(tl.int64) * table_stride
        length = tl.load(positions_ptr + token) + 1
        first = 0 if WINDOW is None else first_seen(length - 1, WINDOW)
        span = tl.cdiv(length - first, splits * BLOCK_N) * BLOCK_N
        start = first + split * span
        stop = tl.minimum(start + span, length)
        if PREFETCHES:
            ahead = start + tl.arange(0, 256)
            lines = find_slots(pages_ptr, ahead, ahead < stop, KV_HEADS, PAGE_SIZE) * HEAD_SIZE
            LINE: tl.constexpr = 1024 // keys_ptr.dtype.element_ty.primitive_bitwidth
            for dim in tl.static_range(0, HEAD_SIZE, LINE):
                prefetch(keys_ptr + lines + dim, CHAINED)
                prefetch(values_ptr + lines + dim, CHAINED)
        await_inputs(CHAINED)

        offsets = (token * HEADS + heads[:, None]) * HEAD_SIZE + dims
        query, state = begin_softmax(tl.load(query_ptr + offsets, mask=inside, other=0.0), keys_ptr)
        state = attend_range(
            state, query, None, start, stop,
            pages_ptr, keys_ptr, values_ptr, key_token_scales_ptr, value_token_scales_ptr,
            score_scale, KV_HEADS, HEAD_SIZE, PAGE_SIZE, WINDOW, SOFTCAP, BLOCK_N,
            MASKED=True, PAIRED=PAIRED,
        )  # fmt: skip
        if sinks_ptr is not None:  # in the first split alone, so that the merge counts them once
            state = add_sinks(state, tl.load(sinks_ptr + heads, is_head & (split == 0), -1e30))
        out, log_denominator = end_softmax(state, value_scale, value_token_scales_ptr)

        if splits == 1:
            store_scaled(out_ptr + offsets, out, inside, out_scale)
        else:
            index = item * HEADS + heads
            tl.store(partials_ptr + index[:, None] * HEAD_SIZE + dims, out, mask=inside)
            tl.store(partial_weights_ptr + index, log_denominator, mask=is_head)
            tl.debug_barrier()  # every thread has stored before one announces it
            arrived_ptr = arrivals_ptr + (item - split) * KV_HEADS + kv_head
            if tl.atomic_add(arrived_ptr, 1, sem="acq_rel") == splits - 1:
                tl.store(arrived_ptr, 0)
                member = tl.arange(0, BLOCK_GROUP)[:, None]
                group, in_group = kv_head * GROUP + member, member < GROUP
                merged = _merge_splits(
                    partials_ptr, partial_weights_ptr, item - split, splits,
                    group, in_group, HEADS, HEAD_SIZE, BLOCK_D,
                )  # fmt: skip
                merged_ptrs = out_ptr + (token * HEADS + group) * HEAD_SIZE + dims
                store_scaled(merged_ptrs, merged, in_group & (dims < HEAD_SIZE), out_scale)
    if tl.program_id(1) == 0:  # even with no work, this kernel must not end before the last one
        await_inputs(CHAINED)


def decode_attention(
    query: Tensor,
    kv: PagedKV,
    places: TokenPlaces,
    work: AttentionWork,
    scoring: Scoring,
    out: Tensor,
    out_scale: Tensor | None,
) -> None:
    """Write the rows of `out` that `work.decode_items` name."""
    block_group = next_power_of_2(query.shape[1] // kv.kv_heads)
    launch(
        _decode_attention_kernel,
        (kv.kv_heads, min(len(work.decode_items), MAX_PROGRAMS)),
        query,
        out,
        out_scale,
        work.counts,
        work.decode_items,
        work.partials,
        work.partial_weights,
        work.arrivals,
        BLOCK_GROUP=block_group,
        BLOCK_M=max(8, block_group),  # tensor cores take 16 rows, but half can stay unread
        PAIRED=kv.values.itemsize == 1 and kv.head_size >= 32,
        PREFETCHES=len(query) <= LONE_TOKENS,
        **shared_arguments(query, kv, places, scoring),
        **choose_tiles(query, kv).arguments(kv.head_size),
    )
