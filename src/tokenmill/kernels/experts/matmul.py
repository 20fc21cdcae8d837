"""A grouped matmul on plain or FP8 weights, which gathers its own rows.

Weights take the tensor cores' tall side. Pairs can then fill a tile of any size from 16 up, so a
group's last few do not cost as much as a full tile.
"""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.e4m3 import kernel_view
from tokenmill.kernels.experts.groups import Groups, find_tile, tile_pairs
from tokenmill.kernels.experts.loops import Form, sum_boxes, sum_products
from tokenmill.kernels.experts.tiles import choose_tiles
from tokenmill.kernels.fp8 import (
    Activation,
    Fp8Input,
    Fp8Tensor,
    empty_activation,
    if_fixed,
    load_scale,
    needs_widening,
    store_scaled,
    values_of,
)
from tokenmill.kernels.fp8_matmul.scales import WeightScales, input_group
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    TensorDescriptor,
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
def _store_tile(
    total: Block,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    part: Block,
    pair: Block,
    is_pair: Block,
    FORM: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = total.shape[0]
    BLOCK_M: tl.constexpr = total.shape[1]
    if FORM.swiglu:
        gate, up = total.reshape(BLOCK_N // 16, 2, 8, BLOCK_M).permute(0, 2, 3, 1).split()
        total = gated(gate, up).reshape(BLOCK_N // 2, BLOCK_M)
    WIDTH: tl.constexpr = FORM.outputs // 2 if FORM.swiglu else FORM.outputs
    column = part * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    out_ptrs = out_ptr + pair[None, :] * WIDTH + column
    store_scaled(out_ptrs, total, is_pair[None, :] & (column < WIDTH), load_scale(out_scale_ptr))


@kernel("x_rows")
def _grouped_matmul_kernel(
    x_ptr: Pointer,
    x_scales_ptr: Pointer,
    weight_ptr: Pointer,
    boxes: Block,
    scales_ptr: Pointer,
    out_ptr: Pointer,
    out_scales_ptr: Pointer,
    x_rows: int,
    slots_ptr: Pointer,
    order_ptr: Pointer,
    counts_ptr: Pointer,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    FORM: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    PARTS: tl.constexpr = (FORM.outputs + BLOCK_N - 1) // BLOCK_N
    slot, part, start, size = find_tile(slots_ptr, counts_ptr, SLOTS, BLOCK_SLOTS, SIZES[0], PARTS)
    weight_ptr += slot * FORM.outputs * FORM.inputs
    if scales_ptr is not None:
        scales_ptr += slot * FORM.scales_per_slot
    if out_scales_ptr is not None:
        out_scales_ptr += slot
    operands = x_ptr, x_scales_ptr, x_rows, weight_ptr, scales_ptr

    for index in tl.static_range(len(SIZES) - 1):
        if (size <= SIZES[index]) & (size > SIZES[index + 1]):
            pair = tile_pairs(order_ptr, start, size, SIZES[index])
            is_pair = tl.arange(0, SIZES[index]) < size
            x_row = (pair.to(tl.int32) // FORM.pairs_per_row).to(tl.int64)
            if boxes is None:
                total = sum_products(operands, part, x_row, is_pair, FORM, BLOCK_N, BLOCK_K, STAGES)
            else:
                total = sum_boxes(
                    operands, boxes, slot, part, x_row, is_pair, FORM, BLOCK_N, STAGES
                )
            release_next(CHAINED)  # any earlier, and waiting programs crowd out working ones
            if FORM.x_scale_by_row:
                total *= tl.load(x_scales_ptr + x_row)[None, :]
            elif x_scales_ptr is not None and FORM.x_group == 0:
                total *= tl.load(x_scales_ptr + slot * FORM.x_scale_by_slot)
            _store_tile(total, out_ptr, out_scales_ptr, part, pair, is_pair, FORM)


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
    The result is left plain if `wanted` has none.
    """
    values, outputs = values_of(x), weight.shape[1]
    assert values.is_contiguous() and weight.is_contiguous()
    wanted = if_fixed(wanted)
    width = outputs // 2 if swiglu else outputs
    result, out, out_scales = empty_activation(groups.pairs, width, wanted, x.dtype, weight.device)
    run = scales.run_length(input_group(x)) if scales else None
    input_bytes = 2 if needs_widening(x) else values.itemsize
    tiles = choose_tiles(groups, weight, input_bytes, run, hardware(weight.device))
    box = [tiles.outputs // 2 if swiglu else tiles.outputs, tiles.inputs]
    launch(
        _grouped_matmul_kernel,
        (groups.most_tiles(tiles.pairs[0]) * cdiv(outputs, tiles.outputs),),
        values,
        _scales_of(x),
        kernel_view(weight, values.dtype),
        TensorDescriptor.from_tensor(weight.flatten(0, 1), box) if tiles.in_boxes else None,
        scales and scales.grid,
        out,
        out_scales,
        len(values),
        **groups.arguments(),
        FORM=_form_of(x, weight, scales, groups, swiglu),
        SIZES=(*tiles.pairs, 0),
        BLOCK_N=tiles.outputs,
        BLOCK_K=tiles.inputs,
        STAGES=tiles.stages,
        num_warps=tiles.warps,
    )
    return result


def _scales_of(x: Activation) -> Tensor | None:
    if not isinstance(x, Fp8Tensor):
        return None
    return x.scale.T.contiguous() if x.group else x.scale


def _form_of(
    x: Activation, weight: Tensor, scales: WeightScales | None, groups: Groups, swiglu: bool
) -> Form:
    _, outputs, inputs = weight.shape
    block_rows, block_columns = scales.block if scales else (outputs, inputs)
    is_ungrouped = isinstance(x, Fp8Tensor) and not x.group
    x_scale_shape = x.scale.shape if isinstance(x, Fp8Tensor) else ()
    return Form(
        outputs=outputs,
        inputs=inputs,
        swiglu=swiglu,
        pairs_per_row=groups.pairs // len(values_of(x)),
        block_rows=block_rows,
        block_columns=block_columns,
        scales_per_slot=cdiv(outputs, block_rows) * cdiv(inputs, block_columns),
        x_group=input_group(x) or 0,
        x_scale_by_row=is_ungrouped and len(x_scale_shape) == 2,
        x_scale_by_slot=int(x_scale_shape == (groups.num_slots,)),
        widen=needs_widening(x),
    )
