"""The grouped matmul of experts on Blackwell, with weights and activations both in NVFP4.

Each pair is quantized under its slot's input scale, straight into its tile. The matmul then finds
whole tiles, as a linear layer does. Rows that no pair fills are neither written nor stored from.
"""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.experts.groups import Groups, find_tile, pairs_at, tile_pairs
from tokenmill.kernels.fp4_matmul import choose_tile, sum_products
from tokenmill.kernels.fp4_operands import (
    QUANTIZED_ROWS,
    TILE_DEPTH,
    TILE_ROWS,
    empty_operand,
    store_quantized,
)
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
from tokenmill.kernels.swiglu import gated


@kernel()
def _first_row(order_ptr: Pointer, slot: Block, start: Block, BLOCK_M: tl.constexpr) -> Block:
    """Of a tile among the quantized inputs. Each slot leaves room for a partial one."""
    return (start if order_ptr is None else start // BLOCK_M + slot).to(tl.int64) * BLOCK_M


def _input_rows(groups: Groups, tile: int) -> int:
    """Beyond every tile of `_first_row`, however the pairs are routed."""
    tiles = groups.pairs if groups.order is None else groups.pairs // tile + groups.num_slots
    return tiles * tile


@kernel("pairs_per_row")
def _fp4_quantize_pairs_kernel(
    x_ptr: Pointer,
    input_scales_ptr: Pointer,
    codes_ptr: Pointer,
    scales_ptr: Pointer,
    pairs_per_row: int,
    width: int,
    slots_ptr: Pointer,
    order_ptr: Pointer,
    counts_ptr: Pointer,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = DEPTH // 16
    PARTS: tl.constexpr = BLOCK_M // ROWS
    await_inputs(CHAINED)
    release_next(CHAINED)
    slot, part, start, size = find_tile(slots_ptr, counts_ptr, SLOTS, BLOCK_SLOTS, BLOCK_M, PARTS)
    if part * ROWS >= size:
        return
    index = tl.arange(0, ROWS * BLOCKS)
    place, block = part * ROWS + index // BLOCKS, tl.program_id(1) * BLOCKS + index % BLOCKS
    x_row = (pairs_at(order_ptr, start, size, place) // pairs_per_row).to(tl.int64)
    x_ptrs = x_ptr + (x_row * width + block * 16)[:, None] + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptrs, mask=(block * 16 < width)[:, None], other=0.0).to(tl.float32)
    scale = tl.load(input_scales_ptr + slot)
    row = _first_row(order_ptr, slot, start, BLOCK_M) + place
    row_blocks = tl.num_programs(1) * BLOCKS
    store_quantized(x, scale, codes_ptr, scales_ptr, row, block, row_blocks, BLOCK_M == 128)


@kernel("depth_tiles")
def _fp4_grouped_kernel(
    x_ptr: Pointer,
    x_scales_ptr: Pointer,
    input_scales_ptr: Pointer,
    weight_ptr: Pointer,
    weight_scales_ptr: Pointer,
    row_scales_ptr: Pointer,
    out_ptr: Pointer,
    depth_tiles: int,
    slots_ptr: Pointer,
    order_ptr: Pointer,
    counts_ptr: Pointer,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    HALVES: tl.constexpr = 2 if SWIGLU else 1
    await_inputs(CHAINED)
    slot, part, start, size = find_tile(slots_ptr, counts_ptr, SLOTS, BLOCK_SLOTS, BLOCK_M, PARTS)
    if size == 0:
        return
    weight, x = (weight_ptr, weight_scales_ptr), (x_ptr, x_scales_ptr)
    x_row = _first_row(order_ptr, slot, start, BLOCK_M)
    column = part * BLOCK_N + tl.arange(0, BLOCK_N)
    input_scale = tl.load(input_scales_ptr + slot)
    halves: Block = ()
    for half in tl.static_range(HALVES):
        row = ((slot * HALVES + half) * PARTS + part) * BLOCK_N
        total = sum_products(weight, row, x, x_row, depth_tiles, BLOCK_M, BLOCK_N, BLOCK_K)
        scales = tl.load(row_scales_ptr + (slot * HALVES + half) * WIDTH + column, column < WIDTH)
        halves += (tl.trans(total) * (scales * input_scale)[None, :],)
    release_next(CHAINED)

    out = gated(halves[0], halves[1]) if SWIGLU else halves[0]
    pair = tile_pairs(order_ptr, start, size, BLOCK_M)
    inside = (tl.arange(0, BLOCK_M) < size)[:, None] & (column < WIDTH)[None, :]
    tl.store(out_ptr + pair[:, None] * WIDTH + column[None, :], out, mask=inside)


def grouped_fp4(
    x: Tensor,
    input_scales: Tensor,
    codes: Tensor,
    block_scales: Tensor,
    row_scales: Tensor,
    groups: Groups,
    swiglu: bool = False,
) -> Tensor:
    """`fp4_linear` of each pair by its slot, on [tokens or pairs, inputs] and stacked weights.

    For `swiglu`, gate and up must each be a multiple of `TILE_ROWS`.
    """
    assert x.is_contiguous() and codes.is_contiguous()
    width = row_scales.shape[1] // (2 if swiglu else 1)
    assert not swiglu or width % TILE_ROWS == 0
    tile, stages = choose_tile(groups.usual_size, hardware(x.device))
    tiles, depth_tiles = groups.most_tiles(tile), cdiv(x.shape[1], TILE_DEPTH)
    x_codes, x_scales = empty_operand(_input_rows(groups, tile), x.shape[1], x.device)
    launch(
        _fp4_quantize_pairs_kernel,
        (tiles * (tile // QUANTIZED_ROWS), depth_tiles),
        x,
        input_scales,
        x_codes,
        x_scales,
        groups.pairs // len(x),
        x.shape[1],
        **groups.arguments(),
        BLOCK_M=tile,
        ROWS=QUANTIZED_ROWS,
        DEPTH=TILE_DEPTH,
    )
    out = x.new_empty(groups.pairs, width)
    launch(
        _fp4_grouped_kernel,
        (tiles * cdiv(width, TILE_ROWS),),
        x_codes,
        x_scales,
        input_scales,
        codes,
        block_scales,
        row_scales,
        out,
        depth_tiles,
        **groups.arguments(),
        WIDTH=width,
        SWIGLU=swiglu,
        BLOCK_M=tile,
        BLOCK_N=TILE_ROWS,
        BLOCK_K=TILE_DEPTH,
        num_stages=stages,
        num_warps=8 if swiglu and tile == TILE_ROWS else 4,  # for the registers of two tiles
    )
    return out
