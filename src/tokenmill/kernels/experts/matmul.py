"""A grouped matmul on plain or FP8 weights, which gathers its own rows.

Weights take the tensor cores' tall side. Pairs can then fill a tile of any size from 16 up, so a
group's last few do not cost as much as a full tile.
"""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.e4m3 import kernel_view, widen
from tokenmill.kernels.experts.groups import Groups, find_tile, tile_pairs
from tokenmill.kernels.experts.tiles import choose_tiles
from tokenmill.kernels.fp8 import (
    Activation,
    Fp8Input,
    Fp8Tensor,
    empty_activation,
    needs_widening,
    store_scaled,
    values_of,
)
from tokenmill.kernels.fp8_matmul.scales import WeightScales, input_group, load_scales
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
def _weight_rows(
    part: Block, OUTPUTS: tl.constexpr, SWIGLU: tl.constexpr, BLOCK_N: tl.constexpr
) -> Block:
    """Past the end they repeat the last one, which spares the loads a mask."""
    index = tl.arange(0, BLOCK_N)
    if SWIGLU:  # gate and up alternate in eights, as a thread holds the sums of rows r and r + 8
        column = part * (BLOCK_N // 2) + index // 16 * 8 + index % 8
        row = tl.minimum(column, OUTPUTS // 2 - 1) + index // 8 % 2 * (OUTPUTS // 2)
    else:
        row = tl.minimum(part * BLOCK_N + index, OUTPUTS - 1)
    return row


@kernel()
def _multiply_tile(
    pointers: Block,
    tile: Block,
    x_rows: Block,
    SHAPE: tl.constexpr,
    SCALING: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    x_ptr, x_scales_ptr, weight_ptr, scales_ptr, out_ptr, out_scales_ptr, order_ptr = pointers
    slot, part, start, size = tile
    OUTPUTS: tl.constexpr = SHAPE[0]
    INPUTS: tl.constexpr = SHAPE[1]
    ROWS: tl.constexpr = SCALING[0]
    COLUMNS: tl.constexpr = SCALING[1]
    X_SCALES: tl.constexpr = SCALING[2]
    GROUP: tl.constexpr = SCALING[3]
    pair = tile_pairs(order_ptr, start, size, BLOCK_M)
    x_row = (pair.to(tl.int32) // SHAPE[2]).to(tl.int64)
    row = _weight_rows(part, OUTPUTS, SWIGLU, BLOCK_N)[:, None]
    depth = tl.arange(0, BLOCK_K)
    weight_ptrs = weight_ptr + (slot * OUTPUTS + row) * INPUTS + depth[None, :]
    x_ptrs = x_ptr + x_row[None, :] * INPUTS + depth[:, None]
    is_pair = (tl.arange(0, BLOCK_M) < size)[None, :]
    if scales_ptr is not None:
        scales_ptr += slot * ((OUTPUTS + ROWS - 1) // ROWS * ((INPUTS + COLUMNS - 1) // COLUMNS))

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for first in tl.range(0, INPUTS, BLOCK_K, num_stages=STAGES):
        if INPUTS % BLOCK_K == 0:
            weight = tl.load(weight_ptrs + first)
            x = tl.load(x_ptrs + first, mask=is_pair, other=0.0)
        else:
            inside = depth < INPUTS - first
            weight = tl.load(weight_ptrs + first, mask=inside[None, :], other=0.0)
            x = tl.load(x_ptrs + first, mask=is_pair & inside[:, None], other=0.0)
        if SCALING[4]:
            x = x.to(tl.float16)
        weight = widen(weight, x.dtype)
        if COLUMNS < INPUTS or GROUP:
            scales = load_scales(scales_ptr, row, first, INPUTS, ROWS, COLUMNS)
            if GROUP:
                scales *= tl.load(x_scales_ptr + first // GROUP * x_rows + x_row)[None, :]
            total += tl.dot(weight, x, input_precision="ieee") * scales
        else:
            total = tl.dot(weight, x, total, input_precision="ieee")
    release_next(CHAINED)  # any earlier, and waiting programs crowd out working ones

    if scales_ptr is not None and not (COLUMNS < INPUTS or GROUP):
        total *= tl.load(scales_ptr + row // ROWS)
    if X_SCALES == "one":
        total *= tl.load(x_scales_ptr)
    elif X_SCALES == "by slot":
        total *= tl.load(x_scales_ptr + slot)
    elif X_SCALES == "by row":
        total *= tl.load(x_scales_ptr + x_row)[None, :]
    if SWIGLU:
        gate, up = total.reshape(BLOCK_N // 16, 2, 8, BLOCK_M).permute(0, 2, 3, 1).split()
        total = gated(gate, up).reshape(BLOCK_N // 2, BLOCK_M)
    if out_scales_ptr is not None:
        out_scales_ptr += slot
    WIDTH: tl.constexpr = OUTPUTS // 2 if SWIGLU else OUTPUTS
    column = part * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    out_ptrs = out_ptr + pair[None, :] * WIDTH + column
    store_scaled(out_ptrs, total, is_pair & (column < WIDTH), out_scales_ptr)


@kernel("x_rows")
def _grouped_matmul_kernel(
    x_ptr: Pointer,
    x_scales_ptr: Pointer,
    weight_ptr: Pointer,
    scales_ptr: Pointer,
    out_ptr: Pointer,
    out_scales_ptr: Pointer,
    x_rows: int,
    slots_ptr: Pointer,
    order_ptr: Pointer,
    counts_ptr: Pointer,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    SHAPE: tl.constexpr,
    SCALING: tl.constexpr,
    SWIGLU: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    pointers = x_ptr, x_scales_ptr, weight_ptr, scales_ptr, out_ptr, out_scales_ptr, order_ptr
    await_inputs(CHAINED)
    PARTS: tl.constexpr = (SHAPE[0] + BLOCK_N - 1) // BLOCK_N
    tile = find_tile(slots_ptr, counts_ptr, SLOTS, BLOCK_SLOTS, SIZES[0], PARTS)
    for index in tl.static_range(len(SIZES) - 1):
        if (tile[3] <= SIZES[index]) & (tile[3] > SIZES[index + 1]):
            _multiply_tile(
                pointers, tile, x_rows, SHAPE, SCALING, SWIGLU,
                SIZES[index], BLOCK_N, BLOCK_K, STAGES, CHAINED,
            )  # fmt: skip


def grouped_matmul(
    x: Activation,
    weight: Tensor,
    scales: WeightScales | None,
    groups: Groups,
    *,
    swiglu: bool = False,
    wanted: Fp8Input | None = None,
) -> Activation:
    """[tokens or pairs, inputs] x [slots, outputs, inputs] -> [pairs, outputs], then SwiGLU.

    The weight's scales have an axis of slots too. A fixed scale is [slots], or for `x` also [1].
    """
    values, (_, outputs, inputs) = values_of(x), weight.shape
    assert values.is_contiguous() and weight.is_contiguous()
    assert wanted is None or wanted.scale is not None  # no program sees enough to fit a scale
    width = outputs // 2 if swiglu else outputs
    result, out, out_scales = empty_activation(groups.pairs, width, wanted, x.dtype, weight.device)
    run = scales and scales.run_length(input_group(x))
    input_bytes = 2 if needs_widening(x) else values.itemsize
    tiles = choose_tiles(groups, weight, input_bytes, run, hardware(weight.device))
    x_scales, x_scaling = _input_scales(x)
    launch(
        _grouped_matmul_kernel,
        (groups.most_tiles(tiles.pairs[0]) * cdiv(outputs, tiles.outputs),),
        values,
        x_scales,
        kernel_view(weight, values.dtype),
        scales and scales.grid,
        out,
        out_scales,
        len(values),
        **groups.arguments(),
        SHAPE=(outputs, inputs, groups.pairs // len(values)),
        SCALING=(
            *(scales.block if scales else (outputs, inputs)),
            x_scaling,
            input_group(x) or 0,
            needs_widening(x),
        ),
        SWIGLU=swiglu,
        SIZES=(*tiles.pairs, 0),
        BLOCK_N=tiles.outputs,
        BLOCK_K=tiles.inputs,
        STAGES=tiles.stages,
        num_warps=tiles.warps,
    )
    return result


def _input_scales(x: Activation) -> tuple[Tensor | None, str]:
    if not isinstance(x, Fp8Tensor):
        return None, "none"
    if x.group:
        return x.scale.T.contiguous(), "by group"
    return x.scale, "by row" if x.per_token else "by slot" if len(x.scale) > 1 else "one"
