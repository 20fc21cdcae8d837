"""The grouped matmul of experts on 4-bit weights: the linear layers' loops, on gathered rows."""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.experts.groups import Groups, find_tile, pairs_at, tile_pairs
from tokenmill.kernels.four_bit import few_tokens, many_tokens
from tokenmill.kernels.four_bit.epilogue import load_row_terms, own_row_tiles, store_outputs
from tokenmill.kernels.four_bit.grouped_plans import FewPairs, choose_plan
from tokenmill.kernels.four_bit.tiles import ROWS, TiledWeight
from tokenmill.kernels.fp8 import Activation
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    cdiv,
    hardware,
    kernel,
    launch,
    release_next,
    tl,
)
from tokenmill.kernels.swiglu import swiglu


@kernel()
def _slot_rows(
    slot: Block,
    part: Block,
    ROW_TILES: tl.constexpr,
    REPEATS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SWIGLU: tl.constexpr,
) -> Block:
    """The part's row tiles, counted through the whole stack, each REPEATS times in a row."""
    index = tl.arange(0, ROW_TILES * REPEATS) // REPEATS
    return slot * ((OUTPUTS + 15) // 16) + own_row_tiles(part, index, ROW_TILES, OUTPUTS, SWIGLU)


# Triton gives loads of one shape one layout. Counts known to be aligned would be loaded several to
# a thread, and so would as many scales, each of which belongs to the thread that has its words.
@kernel("counts_ptr")
def _four_bit_few_pairs_kernel(
    x_ptr: Pointer,
    out_ptr: Pointer,
    words_ptr: Pointer,
    scales_ptr: Pointer,
    zeros_ptr: Pointer,
    row_scales_ptr: Pointer,
    slots_ptr: Pointer,
    order_ptr: Pointer,
    counts_ptr: Pointer,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    SWIGLU: tl.constexpr,
    PARTS: tl.constexpr,
    ROW_TILES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    WARPS: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    slot, part, start, size = find_tile(slots_ptr, counts_ptr, SLOTS, BLOCK_SLOTS, BLOCK_M, PARTS)
    if size == 0:
        return
    weight = words_ptr, scales_ptr, zeros_ptr
    rows = _slot_rows(slot, part, ROW_TILES, WARPS, OUTPUTS, SWIGLU)
    queue = few_tokens.start_queue(weight, rows, INPUTS, GROUP, WARPS, AHEAD)
    if row_scales_ptr is not None:
        row_scales_ptr += slot * OUTPUTS
    terms = load_row_terms(part, row_scales_ptr, None, ROW_TILES, OUTPUTS, SWIGLU)

    place = few_tokens.input_tokens(BLOCK_M, WARPS)
    # One by one: a gather would have a layout of its own, which each step's inputs would then
    # have to leave through shared memory.
    x_row = tl.zeros(place.shape, tl.int32)
    for each in tl.static_range(BLOCK_M):
        x_row = tl.where(place == each, pairs_at(order_ptr, start, size, each), x_row)
    inputs = x_ptr, (x_row // PAIRS_PER_ROW).to(tl.int64), place < size
    pair, place = tile_pairs(order_ptr, start, size, BLOCK_M), tl.arange(0, BLOCK_M)
    sums = few_tokens.sum_products(
        queue, weight, rows, inputs, INPUTS, GROUP, BLOCK_M, WARPS, CHAINED
    )
    store_outputs(part, tl.sum(sums, 0), terms, out_ptr, None, place, size, pair, OUTPUTS, SWIGLU)


@kernel()
def _four_bit_many_pairs_kernel(
    x_ptr: Pointer,
    out_ptr: Pointer,
    words_ptr: Pointer,
    scales_ptr: Pointer,
    zeros_ptr: Pointer,
    row_scales_ptr: Pointer,
    slots_ptr: Pointer,
    order_ptr: Pointer,
    counts_ptr: Pointer,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    SWIGLU: tl.constexpr,
    PARTS: tl.constexpr,
    ROW_TILES: tl.constexpr,
    SIZES: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A tile takes the smallest of SIZES that holds it. They descend, and end in 0."""
    await_inputs(CHAINED)
    slot, part, start, size = find_tile(slots_ptr, counts_ptr, SLOTS, BLOCK_SLOTS, SIZES[0], PARTS)
    weight = words_ptr, scales_ptr, zeros_ptr
    rows = _slot_rows(slot, part, ROW_TILES, COLUMN_TILES, OUTPUTS, SWIGLU)
    if row_scales_ptr is not None:
        row_scales_ptr += slot * OUTPUTS
    for index in tl.static_range(len(SIZES) - 1):
        if (size <= SIZES[index]) & (size > SIZES[index + 1]):
            pair = tile_pairs(order_ptr, start, size, SIZES[index])
            place = tl.arange(0, SIZES[index])
            x_row = (pair.to(tl.int32) // PAIRS_PER_ROW).to(tl.int64)
            inputs = x_ptr, x_row[:, None], place[:, None] < size
            total = many_tokens.sum_products(
                weight, rows, inputs, 0, INPUTS, GROUP, COLUMN_TILES, 1
            )
            release_next(CHAINED)
            terms = load_row_terms(part, row_scales_ptr, None, ROW_TILES, OUTPUTS, SWIGLU)
            store_outputs(part, total, terms, out_ptr, None, place, size, pair, OUTPUTS, SWIGLU)


def grouped_four_bit(x: Tensor, stack: TiledWeight, groups: Groups) -> Tensor:
    """[tokens or pairs, inputs] -> [pairs, outputs], each pair by the weight in its slot."""
    return _multiply(x, stack, groups, swiglu=False)


def grouped_four_bit_swiglu(x: Tensor, stack: TiledWeight, groups: Groups) -> Activation:
    """`swiglu(grouped_four_bit(x))`, the gate's rows first."""
    if stack.shape[0] // 2 % ROWS:  # one tile holds the gate's last rows and the first of up
        return swiglu(grouped_four_bit(x, stack, groups))
    return _multiply(x, stack, groups, swiglu=True)


def _multiply(x: Tensor, stack: TiledWeight, groups: Groups, swiglu: bool) -> Tensor:
    assert x.is_contiguous() and stack.words.is_contiguous()
    outputs = stack.shape[0]
    out = x.new_empty(groups.pairs, outputs // 2 if swiglu else outputs)
    plan = choose_plan(groups, stack, x.dtype, swiglu, hardware(x.device))
    parts = cdiv(outputs, ROWS * plan.row_tiles)
    grid = (groups.most_tiles(plan.pairs) * parts,)
    shared = stack.arguments() | groups.arguments()
    shared |= {
        "PAIRS_PER_ROW": groups.pairs // len(x),
        "SWIGLU": swiglu,
        "PARTS": parts,
        "ROW_TILES": plan.row_tiles,
        "num_warps": plan.warps,
    }
    if isinstance(plan, FewPairs):
        launch(
            _four_bit_few_pairs_kernel,
            grid,
            x,
            out,
            **shared,
            BLOCK_M=plan.pairs,
            WARPS=plan.warps,
            AHEAD=min(plan.ahead, cdiv(stack.words.shape[2], plan.warps)),
            maxnreg=plan.registers,
        )
    else:
        launch(
            _four_bit_many_pairs_kernel,
            grid,
            x,
            out,
            **shared,
            SIZES=(plan.pairs, *plan.shorter, 0),
            COLUMN_TILES=plan.column_tiles,
            num_stages=plan.stages,
        )
    return out
