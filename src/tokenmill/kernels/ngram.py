"""Drafting by looking a sequence's last tokens up in its own history."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.config.speculation import MOST_DRAFTS
from tokenmill.kernels.launch import (
    Pointer,
    await_inputs,
    kernel,
    launch,
    next_power_of_2,
    tl,
    uses_triton,
)

OVERWRITTEN = MOST_DRAFTS + 1  # of a ring's oldest entries, by tokens that were then rejected


def continue_matches(
    history: Tensor, rows: Tensor, positions: Tensor, depth: int, longest: int
) -> Tensor:
    """Int32 [n, depth]: what followed the latest of the longest matches of each row's end.

    `history` is int32 [rows, a power of two], and holds position p at p modulo its width.
    `positions` are those of the last tokens. A continuation that reaches them starts again,
    so without any match the last token is repeated. A row of -1 gives anything.
    """
    if not uses_triton(history):
        return continue_matches_reference(history, rows, positions, depth, longest)
    drafts = history.new_empty(len(rows), depth)
    width = history.shape[1]
    launch(
        _match_kernel,
        (len(rows),),
        history,
        rows,
        positions,
        drafts,
        depth,
        WIDTH=width,
        REACH=width - 1 - OVERWRITTEN,
        LONGEST=longest,
        BLOCK=min(width, 2048),
        BLOCK_DEPTH=next_power_of_2(MOST_DRAFTS),
        num_warps=8,
    )
    return drafts


def continue_matches_reference(
    history: Tensor, rows: Tensor, positions: Tensor, depth: int, longest: int
) -> Tensor:
    width = history.shape[1]
    drafts = history.new_empty(len(rows), depth)
    for out, row, last in zip(drafts, rows.tolist(), positions.tolist(), strict=True):
        oldest = max(last - (width - 1 - OVERWRITTEN), 0)
        tokens = history[row, torch.arange(oldest, last + 1) % width]
        ends, period = torch.arange(len(tokens) - 1, device=history.device), 1
        for back in range(min(longest, len(ends))):
            ends = ends[(ends >= back) & (tokens[ends - back] == tokens[-1 - back])]
            if not len(ends):
                break
            period = len(tokens) - 1 - int(ends[-1])
        out.copy_(tokens[-period:][torch.arange(depth) % period])
    return drafts


@kernel("rows_ptr", "positions_ptr", "depth")
def _match_kernel(
    history_ptr: Pointer,
    rows_ptr: Pointer,
    positions_ptr: Pointer,
    drafts_ptr: Pointer,
    depth: int,
    WIDTH: tl.constexpr,
    REACH: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    index = tl.program_id(0)
    ring_ptr = history_ptr + tl.maximum(tl.load(rows_ptr + index), 0).to(tl.int64) * WIDTH
    last = tl.load(positions_ptr + index)
    oldest = tl.maximum(last - REACH, 0)

    # A match scores by its length, and then by being near the end.
    best = tl.zeros([BLOCK], tl.int32)
    for start in range(oldest, last, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        matches = ends < last
        lengths = tl.zeros([BLOCK], tl.int32)
        for back in tl.static_range(LONGEST):
            wanted = tl.load(ring_ptr + ((last - back) & (WIDTH - 1)))
            found = tl.load(ring_ptr + ((ends - back) & (WIDTH - 1)))
            matches &= (ends - back >= oldest) & (found == wanted)
            lengths += matches.to(tl.int32)
        best = tl.maximum(best, tl.where(lengths > 0, lengths * WIDTH + ends - oldest, 0))
    score = tl.max(best)
    period = tl.where(score > 0, last - oldest - score % WIDTH, 1)

    places = tl.arange(0, BLOCK_DEPTH)
    drafts = tl.load(ring_ptr + ((last - period + 1 + places % period) & (WIDTH - 1)))
    tl.store(drafts_ptr + index * depth + places, drafts, mask=places < depth)
