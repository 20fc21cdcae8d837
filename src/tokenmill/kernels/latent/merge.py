"""Merging the parts of split contexts, always in the same order.

A part is far wider than a head, so one program would take long over the many parts of a single
long context. Hence a kernel of its own, which spreads pairs and channels over the chip.
"""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.latent.shares import AbsorbedWork
from tokenmill.kernels.launch import (
    Pointer,
    await_inputs,
    hardware,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
)

PROGRAMS_PER_PROCESSOR = 8


@kernel()
def _merge_parts_kernel(
    parts_ptr: Pointer,
    logs_ptr: Pointer,
    out_ptr: Pointer,
    counts_ptr: Pointer,
    merges_ptr: Pointer,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    BANDS: tl.constexpr = (RANK + BLOCK_D - 1) // BLOCK_D
    units = tl.load(counts_ptr + 2) * (PAIRS * BANDS)
    await_inputs(CHAINED)
    release_next(CHAINED)

    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        merge_ptr, pair = merges_ptr + 4 * (unit // (PAIRS * BANDS)), unit // BANDS % PAIRS
        dims = unit % BANDS * BLOCK_D + tl.arange(0, BLOCK_D)
        token, count = tl.load(merge_ptr).to(tl.int64), tl.load(merge_ptr + 1)
        first, parts = tl.load(merge_ptr + 2).to(tl.int64), tl.load(merge_ptr + 3)
        if pair < count * HEADS:
            total = tl.zeros((BLOCK_D,), tl.float32)
            largest = tl.full((1,), -1e30, tl.float32)
            denominator = tl.zeros((1,), tl.float32)
            for start in range(0, parts, BLOCK_PARTS):
                members = start + tl.arange(0, BLOCK_PARTS)
                index = (first + members) * PAIRS + pair
                log = tl.load(logs_ptr + index, mask=members < parts, other=float("-inf"))
                inside = (members < parts)[:, None] & (dims < RANK)[None, :]
                part = tl.load(parts_ptr + index[:, None] * RANK + dims, mask=inside, other=0.0)
                new_largest = tl.maximum(largest, tl.max(log))
                weights, fade = tl.exp2(log - new_largest), tl.exp2(largest - new_largest)
                largest = new_largest
                denominator = denominator * fade + tl.sum(weights)
                total = total * fade + tl.sum(part * weights[:, None], axis=0)
            out_ptrs = out_ptr + (token * HEADS + pair) * RANK + dims
            tl.store(out_ptrs, total / denominator, mask=dims < RANK)


def merge_parts(parts: Tensor, logs: Tensor, work: AbsorbedWork, out: Tensor) -> None:
    """Float32 [parts, pairs, rank] and [parts, pairs] -> the rows that `work.merges` name."""
    tokens, heads, rank = out.shape
    # The fewer the contexts, the more parts each has.
    block_parts, channels = (32, 128) if tokens <= 16 else (8, 512)
    launch(
        _merge_parts_kernel,
        (PROGRAMS_PER_PROCESSOR * hardware(out.device).processors,),
        parts,
        logs,
        out,
        work.counts,
        work.merges,
        HEADS=heads,
        PAIRS=logs.shape[1],
        RANK=rank,
        BLOCK_PARTS=block_parts,
        BLOCK_D=min(channels, next_power_of_2(rank)),
        num_stages=1,
    )
