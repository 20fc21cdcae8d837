"""Log-probabilities of given tokens and of the likeliest ones, in one read of the logits."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.kernels.launch import (
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.scores import load_scores, to_scores

BLOCK = 4096


def top_logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Score one token for each row of `logits` [n, width], and list the `count` likeliest.

    Returns int32 ids and float32 log-probabilities, both [n, 1 + count] with the given token first,
    and that token's int32 rank, from 1. Equal logits rank by id. Impossible tokens get about -1e30.
    """
    n, width = logits.shape
    count = min(count, width)
    if not uses_triton(logits):
        return top_logprobs_reference(logits, tokens, count)
    assert logits.stride(1) == 1
    blocks = cdiv(width, BLOCK)
    maxima, masses = (logits.new_empty(n, blocks, dtype=torch.float32) for _ in range(2))
    ahead = logits.new_empty(n, blocks, dtype=torch.int32)
    ids = logits.new_empty(n, 1 + count, dtype=torch.int32)
    logprobs = logits.new_empty(n, 1 + count, dtype=torch.float32)
    ranks = logits.new_empty(n, dtype=torch.int32)
    shared = (logits, logits.stride(0), tokens.int().contiguous(), maxima, masses, ahead)
    sizes = {"WIDTH": width, "BLOCK": BLOCK, "BLOCKS": blocks}
    launch(_survey_kernel, (n, blocks), *shared, **sizes)
    outputs = (ids, logprobs, ranks)
    launch(_list_kernel, (n,), *shared, *outputs, count, **sizes, LANES=next_power_of_2(blocks))
    return outputs


def top_logprobs_reference(
    logits: Tensor, tokens: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    ids = logits.new_empty(len(logits), 1 + count, dtype=torch.int32)
    logprobs = torch.empty_like(ids, dtype=torch.float32)
    ranks = torch.empty_like(tokens, dtype=torch.int32)
    ids[:, 0] = tokens
    for index, token in enumerate(tokens.tolist()):
        scores = to_scores(logits[index])
        if count:
            # topk alone orders ties as it likes.
            leaders = (scores >= scores.topk(count).values[-1]).nonzero()[:, 0]
            ids[index, 1:] = leaders[scores[leaders].argsort(descending=True, stable=True)[:count]]
        logprobs[index] = scores.log_softmax(dim=0)[ids[index]]
        own = scores[token]
        ranks[index] = 1 + (scores[:token] >= own).sum() + (scores[token:] > own).sum()
    return ids, logprobs, ranks


@kernel("tokens_ptr")
def _survey_kernel(
    logits_ptr: Pointer,
    row_stride: int,
    tokens_ptr: Pointer,
    maxima_ptr: Pointer,
    masses_ptr: Pointer,
    ahead_ptr: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A block's best score, its mass relative to that, and how many in it outrank the token."""
    await_inputs(CHAINED)
    release_next(CHAINED)
    index = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + index * row_stride
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores = load_scores(row_ptr, ids, WIDTH, WIDTH)
    token = tl.load(tokens_ptr + index)
    own = load_scores(row_ptr, token, WIDTH, WIDTH)
    best = tl.max(scores)
    ahead = (scores > own) | ((scores == own) & (ids < token))
    cell = index * BLOCKS + tl.program_id(1)
    tl.store(maxima_ptr + cell, best)
    tl.store(masses_ptr + cell, tl.sum(tl.exp(scores - best)))
    tl.store(ahead_ptr + cell, tl.sum(ahead.to(tl.int32)))


@kernel("tokens_ptr", "count")
def _list_kernel(
    logits_ptr: Pointer,
    row_stride: int,
    tokens_ptr: Pointer,
    maxima_ptr: Pointer,
    masses_ptr: Pointer,
    ahead_ptr: Pointer,
    ids_ptr: Pointer,
    logprobs_ptr: Pointer,
    ranks_ptr: Pointer,
    count: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    index = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + index * row_stride
    blocks = tl.arange(0, LANES)
    cells, inside = index * BLOCKS + blocks, blocks < BLOCKS
    maxima = tl.load(maxima_ptr + cells, mask=inside, other=float("-inf"))
    best = tl.max(maxima)
    masses = tl.load(masses_ptr + cells, mask=inside, other=0.0) * tl.exp(maxima - best)
    log_total = tl.log(tl.sum(masses))

    token = tl.load(tokens_ptr + index)
    first = index * (1 + count)
    tl.store(ids_ptr + first, token)
    tl.store(logprobs_ptr + first, load_scores(row_ptr, token, WIDTH, WIDTH) - best - log_total)
    tl.store(ranks_ptr + index, 1 + tl.sum(tl.load(ahead_ptr + cells, mask=inside, other=0)))

    # `maxima` holds each block's best score not yet listed, so a place costs one block's read.
    last_score = tl.full([], float("inf"), tl.float32)
    last_id = -1
    for place in range(1, 1 + count):
        block = tl.argmax(maxima, axis=0)
        ids = block * BLOCK + tl.arange(0, BLOCK)
        scores = load_scores(row_ptr, ids, WIDTH, WIDTH)
        unlisted = (scores < last_score) | ((scores == last_score) & (ids > last_id))
        scores = tl.where(unlisted, scores, float("-inf"))
        last_score, offset = tl.max(scores, axis=0, return_indices=True)
        last_id = block * BLOCK + offset
        tl.store(ids_ptr + first + place, last_id)
        tl.store(logprobs_ptr + first + place, last_score - best - log_total)
        runner_up = tl.max(tl.where(ids == last_id, float("-inf"), scores))
        maxima = tl.where(blocks == block, runner_up, maxima)
