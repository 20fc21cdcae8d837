"""The inner loops of the grouped matmul: a tile of one slot's weights times a tile of pairs."""

from __future__ import annotations

from dataclasses import dataclass

from tokenmill.kernels.e4m3 import widen
from tokenmill.kernels.fp8_matmul.scales import load_scales
from tokenmill.kernels.launch import Block, Pointer, kernel, tl
from tokenmill.kernels.products import add_decoded_product


@dataclass(frozen=True)
class Form:
    """What a kernel knows of its operands as it compiles."""

    outputs: int
    inputs: int
    swiglu: bool
    pairs_per_row: int  # of the input
    block_rows: int  # these rows and columns of a weight share a scale
    block_columns: int
    scales_per_slot: int
    x_group: int  # the input's channels under one scale, or 0 for all
    x_scale_by_row: bool
    x_scale_by_slot: int
    widen: bool


@kernel()
def _weight_rows(part: Block, FORM: tl.constexpr, BLOCK_N: tl.constexpr) -> Block:
    """Past the end they repeat the last one, which spares the loads a mask."""
    OUTPUTS: tl.constexpr = FORM.outputs
    index = tl.arange(0, BLOCK_N)
    # Gate and up alternate in eights, as a thread holds the sums of rows r and r + 8.
    if FORM.swiglu:
        column = part * (BLOCK_N // 2) + index // 16 * 8 + index % 8
        row = tl.minimum(column, OUTPUTS // 2 - 1) + index // 8 % 2 * (OUTPUTS // 2)
    else:
        row = tl.minimum(part * BLOCK_N + index, OUTPUTS - 1)
    return row


@kernel()
def _scale_at(scales_ptr: Pointer, row: Block, column: Block, FORM: tl.constexpr) -> Block:
    return load_scales(scales_ptr, row, column, FORM.inputs, FORM.block_rows, FORM.block_columns)


@kernel()
def _block_scales(
    scales_ptr: Pointer, part: Block, column: Block, FORM: tl.constexpr, BLOCK_N: tl.constexpr
) -> Block:
    """The scales [BLOCK_N] of `_weight_rows` at a column, from as few loads as blocks allow."""
    HALF: tl.constexpr = FORM.outputs // 2
    if FORM.swiglu and FORM.block_rows % (BLOCK_N // 2) == 0 and HALF % FORM.block_rows == 0:
        gate = _scale_at(scales_ptr, part * (BLOCK_N // 2), column, FORM)
        up = _scale_at(scales_ptr, part * (BLOCK_N // 2) + HALF, column, FORM)
        scales = tl.where(tl.arange(0, BLOCK_N) & 8 == 0, gate, up)
    elif not FORM.swiglu and FORM.block_rows % BLOCK_N == 0:
        scales = _scale_at(scales_ptr, part * BLOCK_N, column, FORM).broadcast_to(BLOCK_N)
    else:
        scales = _scale_at(scales_ptr, _weight_rows(part, FORM, BLOCK_N), column, FORM)
    return scales


@kernel()
def sum_products(
    operands: Block,
    part: Block,
    x_row: Block,
    is_pair: Block,
    FORM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> Block:
    """Float32 [`_weight_rows`, pairs], with the scales that change along a row applied."""
    x_ptr, x_scales_ptr, x_rows, weight_ptr, scales_ptr = operands
    INPUTS: tl.constexpr = FORM.inputs
    BLOCK_M: tl.constexpr = x_row.shape[0]
    HAS_RUNS: tl.constexpr = FORM.block_columns < INPUTS or FORM.x_group > 0
    # A thread holds two rows of sums. If those are pairs, it needs only two of their scales.
    PAIRS_DOWN: tl.constexpr = HAS_RUNS and BLOCK_M >= 64 and FORM.x_group > 0
    depth = tl.arange(0, BLOCK_K)[None, :]
    weight_ptrs = weight_ptr + _weight_rows(part, FORM, BLOCK_N)[:, None] * INPUTS + depth
    x_ptrs = x_ptr + x_row[:, None] * INPUTS + depth

    total = tl.zeros((BLOCK_M, BLOCK_N) if PAIRS_DOWN else (BLOCK_N, BLOCK_M), tl.float32)
    for first in tl.range(0, INPUTS, BLOCK_K, num_stages=STAGES):
        if INPUTS % BLOCK_K == 0:
            weight = tl.load(weight_ptrs + first)
            x = tl.load(x_ptrs + first, mask=is_pair[:, None], other=0.0)
        else:
            inside = depth < INPUTS - first
            weight = tl.load(weight_ptrs + first, mask=inside, other=0.0)
            x = tl.load(x_ptrs + first, mask=is_pair[:, None] & inside, other=0.0)
        if FORM.widen:
            x = x.to(tl.float16)
        weight = widen(weight, x.dtype)
        if HAS_RUNS:
            scales = _block_scales(scales_ptr, part, first, FORM, BLOCK_N)
            x_scales = tl.full((BLOCK_M,), 1.0, tl.float32)
            if FORM.x_group > 0:
                x_scales = tl.load(x_scales_ptr + first // FORM.x_group * x_rows + x_row)
            if PAIRS_DOWN:
                total += tl.dot(x, weight.T) * (x_scales[:, None] * scales[None, :])
            else:
                product = tl.dot(weight, x.T, input_precision="ieee")
                total += product * (scales[:, None] * x_scales[None, :])
        elif weight_ptr.dtype.element_ty == x.dtype:
            total = tl.dot(weight, x.T, total, input_precision="ieee")
        else:
            total = add_decoded_product(total, weight, x.T)
    if PAIRS_DOWN:
        total = total.T
    if scales_ptr is not None and not HAS_RUNS:
        total *= _block_scales(scales_ptr, part, 0, FORM, BLOCK_N)[:, None]
    return total


@kernel()
def sum_boxes(
    operands: Block,
    boxes: Block,
    slot: Block,
    part: Block,
    x_row: Block,
    is_pair: Block,
    FORM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> Block:
    """As `sum_products`, with the weights fetched in boxes by Hopper's copy engine.

    Rows past the end are the next slot's, or zeros, and their sums are not stored.
    """
    x_ptr, _, _, _, scales_ptr = operands
    ROWS: tl.constexpr = boxes.block_shape[0]
    BLOCK_K: tl.constexpr = boxes.block_shape[1]
    BLOCK_M: tl.constexpr = x_row.shape[0]
    x_ptrs = x_ptr + x_row[:, None] * FORM.inputs + tl.arange(0, BLOCK_K)[None, :]
    row = slot.to(tl.int32) * FORM.outputs + part * ROWS

    total, up = tl.zeros((ROWS, BLOCK_M), tl.float32), tl.zeros((ROWS, BLOCK_M), tl.float32)
    for first in tl.range(0, FORM.inputs, BLOCK_K, num_stages=STAGES):
        x = tl.load(x_ptrs + first, mask=is_pair[:, None], other=0.0)
        total = tl.dot(boxes.load([row, first]), x.T, total)
        if FORM.swiglu:
            up = tl.dot(boxes.load([row + FORM.outputs // 2, first]), x.T, up)
    if FORM.swiglu:
        both = tl.join(total, up).reshape(ROWS // 8, 8, BLOCK_M, 2)
        total = both.permute(0, 3, 1, 2).reshape(BLOCK_N, BLOCK_M)
    if scales_ptr is not None:
        total *= _block_scales(scales_ptr, part, 0, FORM, BLOCK_N)[:, None]
    return total
