"""What happens to logits before temperature: bias, then penalties, then the min_tokens mask."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    release_next,
    tl,
    uses_triton,
)

ONLY_IN_PROMPT = -1
MAX_COUNT = 2**15 - 1


class Penalties(NamedTuple):
    """One entry for each row of device state."""

    counts: Tensor  # int16 [rows, width]: times generated, up to MAX_COUNT, or ONLY_IN_PROMPT
    enabled: Tensor  # int64; where 0, the row of `counts` is garbage and is never touched
    repetition: Tensor  # float32, as are the next two
    presence: Tensor
    frequency: Tensor


class TokenEdits(NamedTuple):
    """For each row of device state, a list of distinct tokens to bias. Stop tokens lead it."""

    ids: Tensor  # int32 [rows, capacity]
    biases: Tensor  # float32 [rows, capacity]
    length: Tensor  # int64, as are the next two
    num_stops: Tensor
    first_stop_position: Tensor  # logits of earlier positions have their stop tokens masked


def adjust_logits(
    logits: Tensor, rows: Tensor, positions: Tensor, penalties: Penalties, edits: TokenEdits
) -> Tensor:
    """[n, any width] -> a float32 copy, cut or padded to the width of `penalties.counts`."""
    if not uses_triton(logits):
        return adjust_logits_reference(logits, rows, positions, penalties, edits)
    assert logits.stride(1) == 1
    n, width = len(logits), penalties.counts.shape[1]
    out = logits.new_empty(n, width, dtype=torch.float32)
    shared = (logits, logits.stride(0), out, rows, *penalties)
    launch(
        _penalize_kernel,
        (n, cdiv(width, 2048)),
        *shared,
        LOGITS_WIDTH=logits.shape[1],
        WIDTH=width,
        BLOCK=2048,
    )
    capacity = edits.ids.shape[1]
    launch(
        _edit_kernel, (n,), *shared, positions, *edits, WIDTH=width, CAPACITY=capacity, BLOCK=256
    )
    return out


def adjust_logits_reference(
    logits: Tensor, rows: Tensor, positions: Tensor, penalties: Penalties, edits: TokenEdits
) -> Tensor:
    width = penalties.counts.shape[1]
    out = logits.new_full((len(logits), width), -torch.inf, dtype=torch.float32)
    out[:, : logits.shape[1]] = logits[:, :width]
    for scores, row, position in zip(out, rows.tolist(), positions.tolist(), strict=True):
        edited = edits.ids[row, : edits.length[row]]
        scores[edited] += edits.biases[row, : len(edited)]
        if penalties.enabled[row]:
            seen = penalties.counts[row].nonzero()[:, 0]
            counts = penalties.counts[row, seen].clamp(min=0)
            values, repetition = scores[seen], penalties.repetition[row]
            scores[seen] = (
                torch.where(values > 0, values / repetition, values * repetition)
                - penalties.frequency[row] * counts
                - penalties.presence[row] * (counts > 0)
            )
        if position < edits.first_stop_position[row]:
            scores[edited[: edits.num_stops[row]]] = -torch.inf
    return out


def count_tokens(tokens: Tensor, rows: Tensor, penalties: Penalties) -> None:
    """Record that each of the distinct `rows` has generated its token."""
    if not uses_triton(tokens):
        count_tokens_reference(tokens, rows, penalties)
        return
    launch(
        _count_kernel,
        (cdiv(len(tokens), 128),),
        tokens,
        rows,
        penalties.counts,
        penalties.enabled,
        len(tokens),
        WIDTH=penalties.counts.shape[1],
        MAX_COUNT=MAX_COUNT,
        BLOCK=128,  # one element for each thread: none may read a count that another has raised
        num_warps=4,
    )


def count_tokens_reference(tokens: Tensor, rows: Tensor, penalties: Penalties) -> None:
    enabled = (penalties.enabled[rows] != 0) & (tokens >= 0)
    cells = rows[enabled], tokens[enabled]
    penalties.counts[cells] = penalties.counts[cells].clamp(0, MAX_COUNT - 1) + 1


@kernel("rows_ptr")
def _penalize_kernel(
    logits_ptr: Pointer,
    row_stride: int,
    out_ptr: Pointer,
    rows_ptr: Pointer,
    counts_ptr: Pointer,
    enabled_ptr: Pointer,
    repetition_ptr: Pointer,
    presence_ptr: Pointer,
    frequency_ptr: Pointer,
    LOGITS_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    release_next(CHAINED)
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows_ptr + index).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + index * row_stride + ids, ids < LOGITS_WIDTH, float("-inf"))
    logits = logits.to(tl.float32)
    if tl.load(enabled_ptr + row) != 0:
        counts = tl.load(counts_ptr + row * WIDTH + ids, mask=ids < WIDTH, other=0)
        logits = _penalize(logits, counts, row, repetition_ptr, presence_ptr, frequency_ptr)
    tl.store(out_ptr + index * WIDTH + ids, logits, mask=ids < WIDTH)


@kernel("rows_ptr", "positions_ptr")
def _edit_kernel(
    logits_ptr: Pointer,
    row_stride: int,
    out_ptr: Pointer,
    rows_ptr: Pointer,
    counts_ptr: Pointer,
    enabled_ptr: Pointer,
    repetition_ptr: Pointer,
    presence_ptr: Pointer,
    frequency_ptr: Pointer,
    positions_ptr: Pointer,
    ids_ptr: Pointer,
    biases_ptr: Pointer,
    length_ptr: Pointer,
    num_stops_ptr: Pointer,
    first_stop_position_ptr: Pointer,
    WIDTH: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Redo the edited tokens from their raw logits, since the bias comes before the penalties."""
    await_inputs(CHAINED)
    release_next(CHAINED)
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows_ptr + index).to(tl.int64)
    length = tl.load(length_ptr + row).to(tl.int32)
    too_early = tl.load(positions_ptr + index) < tl.load(first_stop_position_ptr + row)
    num_masked = tl.where(too_early, tl.load(num_stops_ptr + row), 0)
    for start in range(0, length, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        used = slots < length
        ids = tl.load(ids_ptr + row * CAPACITY + slots, mask=used, other=0)
        logits = tl.load(logits_ptr + index * row_stride + ids).to(tl.float32)
        logits += tl.load(biases_ptr + row * CAPACITY + slots, mask=used, other=0.0)
        if tl.load(enabled_ptr + row) != 0:
            counts = tl.load(counts_ptr + row * WIDTH + ids)
            logits = _penalize(logits, counts, row, repetition_ptr, presence_ptr, frequency_ptr)
        logits = tl.where(slots < num_masked, float("-inf"), logits)
        tl.store(out_ptr + index * WIDTH + ids, logits, mask=used)


@kernel()
def _penalize(
    logits: Block,
    counts: Block,
    row: Block,
    repetition_ptr: Pointer,
    presence_ptr: Pointer,
    frequency_ptr: Pointer,
) -> Block:
    repetition = tl.load(repetition_ptr + row)
    scaled = logits * tl.where(logits > 0, 1 / repetition, repetition)
    charge = tl.load(frequency_ptr + row) * counts.to(tl.float32) + tl.load(presence_ptr + row)
    return tl.where(counts == 0, logits, scaled - tl.where(counts > 0, charge, 0.0))


@kernel("tokens_ptr", "rows_ptr", "n")
def _count_kernel(
    tokens_ptr: Pointer,
    rows_ptr: Pointer,
    counts_ptr: Pointer,
    enabled_ptr: Pointer,
    n: int,
    WIDTH: tl.constexpr,
    MAX_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(rows_ptr + indices, mask=indices < n, other=0).to(tl.int64)
    tokens = tl.load(tokens_ptr + indices, mask=indices < n, other=-1)
    enabled = (tl.load(enabled_ptr + rows) != 0) & (tokens >= 0)
    cells = counts_ptr + rows * WIDTH + tokens
    counts = tl.load(cells, mask=enabled, other=0).to(tl.int32)
    tl.store(cells, tl.minimum(tl.maximum(counts, 0) + 1, MAX_COUNT).to(tl.int16), mask=enabled)
