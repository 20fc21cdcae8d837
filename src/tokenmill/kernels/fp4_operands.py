"""NVFP4 weights and activations, laid out for Blackwell's tensor cores.

Both are padded with zeros to whole tiles, so the matmul loads without masks. Block scales are
swizzled: each 128 rows of 4 scales fill 512 bytes, in the order (row % 32, row // 32, scale).
The hardware copies those to its tensor memory as they are.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.kernels.fp4 import BLOCK, pad_to_tiles, without_negative_scales
from tokenmill.kernels.fp8 import FP8
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    release_next,
    tl,
)

TILE_ROWS = 128
TILE_DEPTH = 256  # values, so 128 bytes of codes
QUANTIZED_ROWS = 8  # by one program: a block of 16 for each thread


def tile_weight(codes: Tensor, block_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Row-major codes and block scales -> the same, padded and swizzled."""
    codes, block_scales = without_negative_scales(codes, block_scales)  # the cores know no sign
    scales = pad_to_tiles(block_scales.view(torch.uint8), TILE_ROWS, TILE_DEPTH // BLOCK)
    swizzled = scales.view(len(scales) // TILE_ROWS, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return pad_to_tiles(codes, TILE_ROWS, TILE_DEPTH // 2), swizzled.flatten().view(FP8)


@kernel()
def load_scales(
    scales_ptr: Pointer, step: Block, row_blocks: Block, ROWS: tl.constexpr, BLOCKS: tl.constexpr
) -> Block:
    """Tile number `step`, [ROWS, BLOCKS], along the rows that begin at `scales_ptr`."""
    if ROWS == 128:
        # Triton knows the swizzle by exactly these steps, and then moves no scale itself.
        runs = tl.load(scales_ptr + step * (ROWS * BLOCKS) + tl.arange(0, ROWS * BLOCKS)[None, :])
        scales = runs.reshape(1, BLOCKS // 4, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(ROWS, BLOCKS)
    else:
        blocks = step * BLOCKS + tl.arange(0, BLOCKS)
        scales = tl.load(scales_ptr + tl.arange(0, ROWS)[:, None] * row_blocks + blocks[None, :])
    return scales


@kernel()
def _round_to_fp4(x: Block) -> Block:
    """The code counts the midpoints that lie below; a tie goes to the even code."""
    size = tl.abs(x)
    code = tl.where(x < 0, 8, 0)
    code += (size > 0.25).to(tl.int32) + (size >= 0.75).to(tl.int32)
    code += (size > 1.25).to(tl.int32) + (size >= 1.75).to(tl.int32)
    code += (size > 2.5).to(tl.int32) + (size >= 3.5).to(tl.int32)
    return code + (size > 5.0).to(tl.int32)


@kernel()
def store_quantized(
    x: Block,
    global_scale: Block,
    codes_ptr: Pointer,
    scales_ptr: Pointer,
    row: Block,
    block: Block,
    row_blocks: Block,
    SWIZZLE: tl.constexpr,
) -> None:
    """Float32 [n, 16]: blocks whose places in the operand are `row` and `block`."""
    # Compared as integers, NaN is the largest: it spoils its token instead of passing for zero.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1).to(tl.float32, bitcast=True)
    # Triton's `/` is approximate, and 16-bit inputs often land on a tie.
    fitting = tl.div_rn(largest, 6.0 * global_scale)
    scales = tl.clamp(fitting, 2.0**-9, 448.0, tl.PropagateNan.ALL).to(tl.float8e4nv)
    codes = _round_to_fp4(tl.div_rn(x, (scales.to(tl.float32) * global_scale)[:, None]))

    place = row * row_blocks + block
    even, odd = tl.split(codes.reshape(x.shape[0], 8, 2))
    tl.store(codes_ptr + place[:, None] * 8 + tl.arange(0, 8)[None, :], even | odd << 4)
    if SWIZZLE:
        run = row // 128 * (row_blocks // 4) + block // 4
        place = run * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    tl.store(scales_ptr + place, scales)


@kernel("tokens")
def _fp4_quantize_kernel(
    x_ptr: Pointer,
    global_scale_ptr: Pointer,
    codes_ptr: Pointer,
    scales_ptr: Pointer,
    tokens: int,
    width: int,
    SWIZZLE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = DEPTH // 16
    row_blocks = tl.num_programs(1) * BLOCKS
    index = tl.arange(0, ROWS * BLOCKS)
    token = tl.program_id(0).to(tl.int64) * ROWS + index // BLOCKS
    block = tl.program_id(1) * BLOCKS + index % BLOCKS
    inside = (token < tokens) & (block * 16 < width)
    x_ptrs = x_ptr + (token * width + block * 16)[:, None] + tl.arange(0, 16)[None, :]
    await_inputs(CHAINED)
    release_next(CHAINED)
    x = tl.load(x_ptrs, mask=inside[:, None], other=0.0).to(tl.float32)
    global_scale = tl.load(global_scale_ptr)
    store_quantized(x, global_scale, codes_ptr, scales_ptr, token, block, row_blocks, SWIZZLE)


def empty_operand(rows: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Codes and block scales."""
    depth = cdiv(width, TILE_DEPTH) * TILE_DEPTH
    codes = torch.empty(rows, depth // 2, dtype=torch.uint8, device=device)
    return codes, codes.new_empty(rows * depth // BLOCK, dtype=FP8)


def quantize_fp4(x: Tensor, scale: Tensor, tile_rows: int) -> tuple[Tensor, Tensor]:
    """`quantize_fp4_reference`, bit for bit, in whole tiles.

    The scales of tiles with fewer than `TILE_ROWS` rows stay in row-major order.
    """
    tokens, width = x.shape
    rows = cdiv(tokens, tile_rows) * tile_rows
    codes, block_scales = empty_operand(rows, width, x.device)
    launch(
        _fp4_quantize_kernel,
        (rows // QUANTIZED_ROWS, cdiv(width, TILE_DEPTH)),
        x.contiguous(),
        scale,
        codes,
        block_scales,
        tokens,
        width,
        SWIZZLE=tile_rows == TILE_ROWS,
        ROWS=QUANTIZED_ROWS,
        DEPTH=TILE_DEPTH,
    )
    return codes, block_scales
