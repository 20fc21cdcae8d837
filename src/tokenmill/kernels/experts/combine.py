"""The weighted sum of each token's experts, in the order of its choices."""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.launch import (
    Pointer,
    await_inputs,
    kernel,
    launch,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.rows import RowSplit, row_place


def combine_reference(
    results: Tensor, slots: Tensor, weights: Tensor | None, shared: Tensor | None = None
) -> Tensor:
    terms: Tensor = results.unflatten(0, slots.shape).float()
    if weights is not None:
        terms = terms * weights[..., None]
    total = terms.masked_fill(slots[..., None] < 0, 0).sum(dim=1)
    return (total if shared is None else total + shared).to(results.dtype)


@kernel()
def _combine_kernel(
    results_ptr: Pointer,
    slots_ptr: Pointer,
    weights_ptr: Pointer,
    shared_ptr: Pointer,
    out_ptr: Pointer,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPARSE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token, cols = row_place(WIDTH, BLOCK)
    inside = cols < WIDTH
    await_inputs(CHAINED)
    release_next(CHAINED)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        has_slot = tl.load(slots_ptr + pair) >= 0
        is_read = inside & has_slot if SPARSE else inside
        term = tl.load(results_ptr + pair * WIDTH + cols, mask=is_read)
        weight = 1.0 if weights_ptr is None else tl.load(weights_ptr + pair)
        total += tl.where(has_slot, term.to(tl.float32) * weight, 0.0)
    if shared_ptr is not None:
        total += tl.load(shared_ptr + token * WIDTH + cols, mask=inside)
    tl.store(out_ptr + token * WIDTH + cols, total, mask=inside)


def combine(
    results: Tensor,
    slots: Tensor,
    weights: Tensor | None,
    shared: Tensor | None = None,
    *,
    sparse: bool = False,
) -> Tensor:
    """[pairs, width] -> [tokens, width], plus `shared`. Pairs without a slot add nothing.

    `sparse` says that there are many, so that it pays to wait for a slot before reading its row.
    """
    if not uses_triton(results):
        return combine_reference(results, slots, weights, shared)
    assert results.is_contiguous() and (shared is None or shared.is_contiguous())
    (tokens, choices), width = slots.shape, results.shape[1]
    out = results.new_empty(tokens, width)
    split = RowSplit(width, block=1024)
    launch(
        _combine_kernel,
        split.grid(tokens),
        results,
        slots,
        weights,
        shared,
        out,
        CHOICES=choices,
        WIDTH=width,
        BLOCK=split.block,
        SPARSE=sparse,
    )
    return out
