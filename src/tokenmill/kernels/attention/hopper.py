"""Prefill attention in Gluon, for tiles of 128 pairs and heads of size 128.

One program stays on each processor. A warp group of it gathers keys and values from their pages,
and widens them if they are FP8. Two more take 64 pairs each, so that the tensor cores work for one
while the other is at its softmax.
"""

from __future__ import annotations

from tokenmill.kernels.attention.softmax import add_sinks, capped, end_softmax, first_seen
from tokenmill.kernels.fp8 import load_scale, store_scaled
from tokenmill.kernels.gluon import gl, gluon_kernel, hopper
from tokenmill.kernels.gluon_tiles import (
    allocate,
    await_filled,
    await_freed,
    columns,
    make_signals,
    publish,
    rows,
    signal,
    stage_of,
    to_float16,
)
from tokenmill.kernels.launch import Block, Pointer, await_inputs, release_next, tl


@gluon_kernel()
def _item(turn: Block) -> Block:
    """Items come longest first, so programs take them in one direction and then in the other."""
    programs, own = gl.num_programs(0), gl.program_id(0)
    return turn * programs + gl.where(turn % 2 == 0, own, programs - 1 - own)


@gluon_kernel()
def _read_item(layout: Block, turn: Block, KV_HEADS: tl.constexpr, WINDOW: tl.constexpr) -> Block:
    """Its KV head and first token, and positions: its first key, its first query, and its end."""
    tiles_ptr, positions_ptr = layout
    tile = _item(turn) // KV_HEADS
    token, count = gl.load(tiles_ptr + 2 * tile), gl.load(tiles_ptr + 2 * tile + 1)
    position = gl.load(positions_ptr + token)
    first = 0 if WINDOW is None else first_seen(position, WINDOW)
    return _item(turn) % KV_HEADS, token.to(gl.int64), first, position, position + count


@gluon_kernel()
def _gather(
    layout: Block,
    turns: Block,
    ring: Block,
    token_scales: Block,
    cache: Block,
    key_token_scales_ptr: Pointer,
    value_token_scales_ptr: Pointer,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    keys, values, filled, freed = ring
    rows_ptr, page_table_ptr, table_stride, keys_ptr, values_ptr = cache
    WIDENS: tl.constexpr = keys_ptr.dtype.element_ty != keys.dtype
    COPIES: tl.constexpr = (
        gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])
        if WIDENS
        else gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    )
    step = 0
    for turn in range(turns):
        kv_head, token, first, _, stop = _read_item(layout, turn, KV_HEADS, WINDOW)
        pages_ptr = page_table_ptr + gl.load(rows_ptr + token).to(gl.int64) * table_stride
        for start in range(first // 128 * 128, stop, 128):
            # In place of a slot that may hold anything, a live one is read. Its weight will be 0.
            positions = gl.minimum(gl.maximum(start + rows(COPIES, 128), first), stop - 1)
            positions = positions.to(gl.uint32)
            pages = gl.load(pages_ptr + positions // PAGE_SIZE).to(gl.int64)
            slots = (pages * KV_HEADS + kv_head) * PAGE_SIZE + positions % PAGE_SIZE
            offsets = slots[:, None] * 128 + columns(128, COPIES)
            await_inputs(CHAINED)
            if WIDENS:
                codes = gl.load(keys_ptr + offsets), gl.load(values_ptr + offsets)
                await_freed(freed, step)
                stage_of(keys, step).store(codes[0].to(keys.dtype))
                stage_of(values, step).store(codes[1].to(keys.dtype))
            else:
                await_freed(freed, step)
                copies = stage_of(keys, step), stage_of(values, step)
                hopper.async_copy.async_copy_global_to_shared(copies[0], keys_ptr + offsets)
                hopper.async_copy.async_copy_global_to_shared(copies[1], values_ptr + offsets)
                hopper.async_copy.commit_group()
                hopper.async_copy.wait_group(0)
            if key_token_scales_ptr is not None:
                # 448 times a scale is its token's largest value, which float16 holds well.
                peaks = gl.minimum(448.0 * gl.load(value_token_scales_ptr + slots), 65504.0)
                stage_of(token_scales, 2 * step).store(gl.load(key_token_scales_ptr + slots))
                stage_of(token_scales, 2 * step + 1).store(peaks)
            hopper.fence_async_shared()
            signal(filled, step)
            step += 1


@gluon_kernel()
def _pairs(
    token: Block,
    kv_head: Block,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PART: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> Block:
    """For each of a warp group's pairs: its token within the tile, its head, and its offsets."""
    pair = 64 * PART + rows(LAYOUT)
    ahead, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    index = (token + ahead) * (KV_HEADS * GROUP) + head
    return ahead, head, index[:, None] * 128 + columns(128, LAYOUT)


@gluon_kernel()
def _attend(
    layout: Block,
    turns: Block,
    ring: Block,
    token_scales: Block,
    queries: Block,
    ends: Block,
    out_scale_ptr: Pointer,
    sinks_ptr: Pointer,
    value_token_scales_ptr: Pointer,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PART: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    keys, values, filled, freed = ring
    query_ptr, out_ptr, score_scale, value_scale = ends
    LOADS: tl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    BY_KEY: tl.constexpr = gl.SliceLayout(0, SUMS)
    nothing, out_scale = gl.zeros([64, 128], gl.float32, SUMS), load_scale(out_scale_ptr)
    to_exponent = score_scale if SOFTCAP is None else SOFTCAP
    step = 0
    for turn in range(turns):
        kv_head, token, first, position, stop = _read_item(layout, turn, KV_HEADS, WINDOW)
        await_inputs(CHAINED)
        loaded, _, sources = _pairs(token, kv_head, KV_HEADS, GROUP, PART, LOADS)
        query = gl.load(query_ptr + sources, mask=(position + loaded < stop)[:, None], other=0.0)
        queries.store(query if query.dtype == queries.dtype else to_float16(query))
        publish()

        ahead, head, offsets = _pairs(token, kv_head, KV_HEADS, GROUP, PART, SUMS)
        own = (position + ahead)[:, None]
        seen_by_all = 0 if WINDOW is None else first_seen(stop - 1, WINDOW)
        total, largest = nothing, gl.full([64], -1e30, gl.float32, gl.SliceLayout(1, SUMS))
        denominator = gl.zeros_like(largest)
        for start in range(first // 128 * 128, stop, 128):
            await_filled(filled, step)
            tile = stage_of(keys, step).permute((1, 0))
            running = hopper.warpgroup_mma(queries, tile, nothing, use_acc=False, is_async=True)
            scores = hopper.warpgroup_mma_wait(0, deps=[running])
            if value_token_scales_ptr is not None:
                scores *= stage_of(token_scales, 2 * step).load(BY_KEY)[None, :]
            if SOFTCAP is not None:
                scores = capped(scores, score_scale)
            if (start + 127 > position) | (start < seen_by_all):
                key_positions = start + columns(128, SUMS)
                visible = key_positions <= own
                if WINDOW is not None:
                    visible &= key_positions >= first_seen(own, WINDOW)
                scores = gl.where(visible, scores, float("-inf"))

            new_largest = gl.maximum(largest, gl.max(scores, axis=1) * to_exponent)
            weights = gl.exp2(scores * to_exponent - new_largest[:, None])
            fade, largest = gl.exp2(largest - new_largest), new_largest
            denominator = denominator * fade + gl.sum(weights, axis=1)
            if value_token_scales_ptr is not None:
                weights *= stage_of(token_scales, 2 * step + 1).load(BY_KEY)[None, :]
            left = gl.convert_layout(weights.to(keys.dtype), gl.DotOperandLayout(0, SUMS, 2))
            tile = stage_of(values, step)
            running = hopper.warpgroup_mma(left, tile, nothing, use_acc=False, is_async=True)
            product, left = hopper.warpgroup_mma_wait(0, deps=[running, left])
            signal(freed, step)
            total = gl.fma(total, fade[:, None], product)  # in the tensor cores it would drift low
            step += 1

        state = total, largest, denominator
        if sinks_ptr is not None:
            state = add_sinks(state, gl.load(sinks_ptr + head))
        out, _ = end_softmax(state, value_scale, value_token_scales_ptr)
        store_scaled(out_ptr + offsets, out, own < stop, out_scale)


@gluon_kernel("table_stride")
def _hopper_prefill_kernel(
    query_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    counts_ptr: Pointer,
    tiles_ptr: Pointer,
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
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    cached: tl.constexpr = keys_ptr.dtype.element_ty
    dtype: tl.constexpr = gl.float16 if cached.primitive_bitwidth == 8 else cached
    STAGES: tl.constexpr = 3 if key_token_scales_ptr is None else 2
    ring = (
        allocate(dtype, STAGES, 128, 128),
        allocate(dtype, STAGES, 128, 128),
        make_signals(STAGES, 1),
        make_signals(STAGES, 2),
    )
    token_scales = gl.allocate_shared_memory(
        gl.float32,
        [1 if key_token_scales_ptr is None else 2 * STAGES, 128],
        gl.SwizzledSharedLayout(1, 1, 1, [0]),
    )
    first, second = allocate(dtype, 1, 64, 128).index(0), allocate(dtype, 1, 64, 128).index(0)
    release_next(CHAINED)

    items = gl.load(counts_ptr + 1) * KV_HEADS
    turns = items // gl.num_programs(0)
    turns += (_item(turns) < items).to(gl.int32)
    layout, ends = (tiles_ptr, positions_ptr), (query_ptr, out_ptr, score_scale, value_scale)
    cache = rows_ptr, page_table_ptr, table_stride, keys_ptr, values_ptr
    gl.warp_specialize(
        [
            (_attend, (
                layout, turns, ring, token_scales, first, ends, out_scale_ptr, sinks_ptr,
                value_token_scales_ptr, KV_HEADS, GROUP, WINDOW, SOFTCAP, gl.constexpr(0), CHAINED,
            )),
            (_attend, (
                layout, turns, ring, token_scales, second, ends, out_scale_ptr, sinks_ptr,
                value_token_scales_ptr, KV_HEADS, GROUP, WINDOW, SOFTCAP, gl.constexpr(1), CHAINED,
            )),
            (_gather, (
                layout, turns, ring, token_scales, cache, key_token_scales_ptr,
                value_token_scales_ptr, KV_HEADS, PAGE_SIZE, WINDOW, CHAINED,
            )),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[208, 88],
    )  # fmt: skip
    if gl.program_id(0) == 0:  # even with no work, this kernel must not end before the last one
        await_inputs(CHAINED)
