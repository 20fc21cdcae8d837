"""Each sequence's next token and position, which stay on the device from one step to the next."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.kernels.launch import Pointer, await_inputs, cdiv, kernel, launch, tl, uses_triton
from tokenmill.kernels.paged_kv import TokenPlaces

ON_DEVICE = -1  # stands for a token or position that the table will supply
_BLOCK = 256


def fill_in_reference(given: Tensor, table: Tensor, cells: Tensor) -> None:
    torch.where(given == ON_DEVICE, table[:, cells], given, out=given)


@kernel("given_stride", "table_stride", "count")
def _fill_in_kernel(
    given_ptr: Pointer,
    table_ptr: Pointer,
    cells_ptr: Pointer,
    given_stride: int,
    table_stride: int,
    count: int,
    ON_DEVICE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token, field = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    await_inputs(CHAINED)
    given_ptrs = given_ptr + field * given_stride + token
    cell = tl.load(cells_ptr + token, mask=token < count)
    lacks = tl.load(given_ptrs, mask=token < count, other=0) == ON_DEVICE
    tl.store(given_ptrs, tl.load(table_ptr + field * table_stride + cell, mask=lacks), mask=lacks)


def fill_in(given: Tensor, table: Tensor, cells: Tensor) -> None:
    """In int32 [2, tokens], each `ON_DEVICE` becomes what its cell of `table`, [2, n], holds."""
    if not uses_triton(given):
        fill_in_reference(given, table, cells)
        return
    sizes = given.stride(0), table.stride(0), len(cells)
    grid = cdiv(len(cells), _BLOCK), 2
    launch(_fill_in_kernel, grid, given, table, cells, *sizes, ON_DEVICE=ON_DEVICE, BLOCK=_BLOCK)


def advance_reference(table: Tensor, sampled_at: TokenPlaces, tokens: Tensor) -> None:
    real = sampled_at.rows >= 0
    following = torch.stack([tokens.clamp_min(0), sampled_at.positions + 1])
    table[:, sampled_at.rows[real]] = following[:, real]


@kernel("rows_ptr", "positions_ptr", "tokens_ptr", "table_stride", "count")
def _advance_kernel(
    table_ptr: Pointer,
    rows_ptr: Pointer,
    positions_ptr: Pointer,
    tokens_ptr: Pointer,
    table_stride: int,
    count: int,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    row = tl.load(rows_ptr + index, mask=index < count, other=-1)
    token = tl.load(tokens_ptr + index, mask=index < count)
    position = tl.load(positions_ptr + index, mask=index < count)
    tl.store(table_ptr + row, tl.maximum(token, 0), mask=row >= 0)
    tl.store(table_ptr + table_stride + row, position + 1, mask=row >= 0)


def advance(table: Tensor, sampled_at: TokenPlaces, tokens: Tensor) -> None:
    """Make the tokens their rows' next input. One that is negative, for an error, becomes 0."""
    if not uses_triton(table):
        advance_reference(table, sampled_at, tokens)
        return
    columns = [each.contiguous() for each in (sampled_at.rows, sampled_at.positions, tokens)]
    if count := len(tokens):
        grid = (cdiv(count, _BLOCK),)
        launch(_advance_kernel, grid, table, *columns, table.stride(0), count, BLOCK=_BLOCK)
