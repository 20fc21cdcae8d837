"""Inputs for experts in activation order, where each slot has its own order of columns."""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.launch import Pointer, await_inputs, kernel, launch, release_next, tl
from tokenmill.kernels.rows import RowSplit, row_place


@kernel()
def _reorder_inputs_kernel(
    x_ptr: Pointer,
    orders_ptr: Pointer,
    slots_ptr: Pointer,
    out_ptr: Pointer,
    PAIRS_PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    pair, cols = row_place(WIDTH, BLOCK)
    await_inputs(CHAINED)
    release_next(CHAINED)
    slot = tl.load(slots_ptr + pair).to(tl.int64)
    inside = (cols < WIDTH) & (slot >= 0)
    sources = tl.load(orders_ptr + slot * WIDTH + cols, mask=inside, other=0)
    x = tl.load(x_ptr + pair // PAIRS_PER_ROW * WIDTH + sources, mask=inside)
    tl.store(out_ptr + pair * WIDTH + cols, x, mask=inside)


def reorder_inputs(x: Tensor, orders: Tensor, slots: Tensor) -> Tensor:
    """[tokens or pairs, inputs] -> [pairs, inputs], each pair as `x[row, orders[slot]]`."""
    assert x.is_contiguous() and orders.is_contiguous()
    pairs, width = slots.numel(), x.shape[1]
    out = x.new_empty(pairs, width)
    split = RowSplit(width, block=512)
    launch(
        _reorder_inputs_kernel,
        split.grid(pairs),
        x,
        orders,
        slots,
        out,
        PAIRS_PER_ROW=pairs // len(x),
        WIDTH=width,
        BLOCK=split.block,
    )
    return out
