"""The k-th largest score of a row, found by one program without sorting."""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.launch import Block, Pointer, kernel, tl
from tokenmill.kernels.scores import load_scores


def kth_largest_reference(scores: Tensor, k: int) -> float:
    return float(scores.topk(min(k, len(scores)), sorted=False).values.min())


@kernel()
def kth_largest(
    row_ptr: Pointer, k: Block, VOCAB: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> Block:
    """Usually two passes over the row: one to guess, one to confirm. Never more than 41."""
    lanes = tl.arange(0, TILE)
    lane_best = tl.full([TILE], float("-inf"), tl.float32)
    for start in range(0, VOCAB, TILE):
        lane_best = tl.maximum(lane_best, load_scores(row_ptr, start + lanes, VOCAB, WIDTH))

    # The answer stays within [low, high]. It is `low` unless two of the best k share a lane.
    high = tl.max(lane_best)
    low = _kth_largest_in_registers(lane_best, k, high)
    passes = 0
    while (low < high) & (passes < 40):
        # A wrong guess is seldom off by more than a place or two: step up before bisecting.
        pivot = tl.where(passes < 4, low, _midpoint(low, high))
        count, next_above, next_below = _split_at(row_ptr, pivot, VOCAB, WIDTH, TILE)
        low = tl.where(count >= k, next_above, low)
        high = tl.where(count >= k, high, next_below)
        passes += 1
    return high


@kernel()
def _kth_largest_in_registers(values: Block, k: Block, high: Block) -> Block:
    """Minus infinity if there are fewer than k values."""
    low = tl.full([], float("-inf"), tl.float32)
    for _ in range(33):
        pivot = _midpoint(low, high)
        enough = tl.sum((values > pivot).to(tl.int32)) >= k
        low = tl.where(enough, pivot, low)
        high = tl.where(enough, high, pivot)
    return high


@kernel()
def _split_at(
    row_ptr: Pointer, pivot: Block, VOCAB: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tuple[Block, Block, Block]:
    """How many scores exceed `pivot`, the least of those, and the greatest of the others."""
    count = 0
    next_above = tl.full([], float("inf"), tl.float32)
    next_below = tl.full([], float("-inf"), tl.float32)
    for start in range(0, VOCAB, TILE):
        scores = load_scores(row_ptr, start + tl.arange(0, TILE), VOCAB, WIDTH)
        above = scores > pivot
        count += tl.sum(above.to(tl.int32))
        next_above = tl.minimum(next_above, tl.min(tl.where(above, scores, float("inf"))))
        next_below = tl.maximum(next_below, tl.max(tl.where(above, float("-inf"), scores)))
    return count, next_above, next_below


@kernel()
def _midpoint(low: Block, high: Block) -> Block:
    """Halfway by count of float32 values, rounded down, so 32 halvings settle any interval."""
    a = _flip_negatives(low.to(tl.int32, bitcast=True))
    b = _flip_negatives(high.to(tl.int32, bitcast=True))
    return _flip_negatives((a >> 1) + (b >> 1) + (a & b & 1)).to(tl.float32, bitcast=True)


@kernel()
def _flip_negatives(bits: Block) -> Block:
    """Between a float's bits and an integer that sorts as the float does, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
