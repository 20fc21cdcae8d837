"""Temperature, top-k, top-p and min-p sampling, without a sort.

A draw is two races (see `noise`): among blocks of the vocabulary by their mass, then among the
tokens of the winning block. That takes few random numbers, and unlike a walk along the cumulative
distribution it seldom changes its winner when another batch shape rounds the logits differently.

Top-k and min-p set a lowest score. Top-p rejects: a drawn token stands if the mass strictly above
it is short of `top_p`; otherwise the next draw is among the tokens above it.

Tokens with equal scores share their fate at every cut. Greedy rows take the lowest id of a tie.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.launch import (
    Block,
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
from tokenmill.kernels.noise import exponential_noise, exponential_noise_reference
from tokenmill.kernels.scores import load_scores, to_scores
from tokenmill.kernels.top_k import kth_largest, kth_largest_reference

BLOCK = 1024  # changing it changes what every seed draws
# Top-p takes about 1 + ln(1 / kept mass) attempts, 13 at worst. Past the limit a row is greedy.
MAX_ATTEMPTS = 64


class SamplingState(NamedTuple):
    """One entry for each row of device state."""

    temperature: Tensor  # float32; 0 is greedy
    top_p: Tensor  # float32, above 0; 1 is off
    min_p: Tensor  # float32; 0 is off
    top_k: Tensor  # int64; 0 is off
    seed: Tensor  # int64


def sample_tokens(
    logits: Tensor, rows: Tensor, positions: Tensor, state: SamplingState, vocab_size: int
) -> Tensor:
    """[n, width] -> int32 ids below `vocab_size`, [n]. Logits i obey entry `rows[i]` of `state`.

    A row with no usable logit, as when the model has overflowed, gives -1.
    """
    if not uses_triton(logits):
        return sample_tokens_reference(logits, rows, positions, state, vocab_size)
    assert logits.stride(1) == 1
    n, width = logits.shape
    blocks = cdiv(vocab_size, BLOCK)
    maxima, masses = (logits.new_empty(n, blocks, dtype=torch.float32) for _ in range(2))
    tokens = logits.new_empty(n, dtype=torch.int32)
    shared = (logits, logits.stride(0), maxima, masses, rows)
    sizes = {"VOCAB": vocab_size, "WIDTH": width, "BLOCK": BLOCK, "BLOCKS": blocks}
    launch(_survey_kernel, (n, cdiv(blocks, 4)), *shared, state.temperature, **sizes, GROUP=4)
    launch(
        _choose_kernel,
        (n,),
        *shared,
        positions,
        tokens,
        *state,
        **sizes,
        GROUP=16,
        GROUPS=next_power_of_2(cdiv(blocks, 16)),
        MAX_ATTEMPTS=MAX_ATTEMPTS,
        num_warps=16,
    )
    return tokens


def sample_tokens_reference(
    logits: Tensor, rows: Tensor, positions: Tensor, state: SamplingState, vocab_size: int
) -> Tensor:
    settings = zip(*(column[rows].tolist() for column in state), strict=True)
    tokens = [
        _choose_reference(to_scores(row[:vocab_size]), position, *setting)
        for row, position, setting in zip(logits, positions.tolist(), settings, strict=True)
    ]
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _choose_reference(
    scores: Tensor,
    position: int,
    temperature: float,
    top_p: float,
    min_p: float,
    top_k: int,
    seed: int,
) -> int:
    def race(weights: Tensor, draw: int, first: int) -> int:
        noise = exponential_noise_reference(
            seed, position, draw, range(first, first + len(weights))
        )
        return first + int((weights.cpu() / noise).argmax())

    if scores.max() <= -1e30:
        return -1
    if temperature > 0:
        weights = ((scores - scores.max()) / temperature).exp_()
        if top_k > 0:
            weights *= scores >= kth_largest_reference(scores, top_k)
        budget = top_p * weights.sum()
        if min_p > 0:
            weights *= scores >= scores.max() + temperature * math.log(min_p)
        for attempt in range(MAX_ATTEMPTS):
            masses = F.pad(weights, (0, -len(weights) % BLOCK)).view(-1, BLOCK).sum(dim=1)
            first = race(masses, 2 * attempt, 0) * BLOCK
            token = race(weights[first : first + BLOCK], 2 * attempt + 1, first)
            if top_p == 1:
                return token
            weights *= scores > scores[token]
            if weights.sum() < budget:
                return token
    return int(scores.argmax())


@kernel("rows_ptr")
def _survey_kernel(
    logits_ptr: Pointer,
    row_stride: int,
    maxima_ptr: Pointer,
    masses_ptr: Pointer,
    rows_ptr: Pointer,
    temperature_ptr: Pointer,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each block's best score, and its mass relative to that score."""
    await_inputs(CHAINED)
    release_next(CHAINED)
    index = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    temperature = tl.load(temperature_ptr + tl.load(rows_ptr + index))
    scores = load_scores(logits_ptr + index * row_stride, ids, VOCAB, WIDTH)
    maxima = tl.max(scores, axis=1)
    tl.store(maxima_ptr + index * BLOCKS + blocks, maxima, mask=blocks < BLOCKS)
    if temperature > 0:
        masses = tl.sum(_weight(scores, maxima[:, None], temperature), axis=1)
        tl.store(masses_ptr + index * BLOCKS + blocks, masses, mask=blocks < BLOCKS)


@kernel("rows_ptr", "positions_ptr")
def _choose_kernel(
    logits_ptr: Pointer,
    row_stride: int,
    maxima_ptr: Pointer,
    masses_ptr: Pointer,
    rows_ptr: Pointer,
    positions_ptr: Pointer,
    tokens_ptr: Pointer,
    temperature_ptr: Pointer,
    top_p_ptr: Pointer,
    min_p_ptr: Pointer,
    top_k_ptr: Pointer,
    seed_ptr: Pointer,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    MAX_ATTEMPTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each row. Without filters it reads a single block of logits."""
    await_inputs(CHAINED)
    index = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + index * row_stride
    row = tl.load(rows_ptr + index)
    temperature = tl.load(temperature_ptr + row)
    blocks = tl.arange(0, GROUPS)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    maxima = tl.load(maxima_ptr + index * BLOCKS + blocks, blocks < BLOCKS, other=float("-inf"))

    token = -1
    if temperature > 0:
        top_p = tl.load(top_p_ptr + row)
        min_p = tl.load(min_p_ptr + row)
        top_k = tl.load(top_k_ptr + row)
        seed = tl.load(seed_ptr + row)
        position = tl.load(positions_ptr + index)
        best = tl.max(maxima)
        masses = tl.load(masses_ptr + index * BLOCKS + blocks, blocks < BLOCKS, other=0.0)
        masses *= _weight(maxima, best, temperature)

        # In the running are the scores from `cut` up that exceed the last one `rejected`.
        cut = tl.full([], float("-inf"), tl.float32)
        rejected = cut
        if top_k > 0:
            cut = kth_largest(row_ptr, top_k, VOCAB, WIDTH, GROUP * BLOCK)
            masses = _weigh(row_ptr, blocks, best, temperature, cut, rejected, VOCAB, WIDTH, BLOCK)
        budget = top_p * tl.sum(masses)
        if min_p > 0:
            cut = tl.maximum(cut, best + temperature * tl.log(min_p))
            masses = _weigh(row_ptr, blocks, best, temperature, cut, rejected, VOCAB, WIDTH, BLOCK)

        draw = 0
        while (token < 0) & (draw < 2 * MAX_ATTEMPTS):
            first = _argmax(masses / exponential_noise(seed, position, draw, blocks)) * BLOCK
            ids = first + tl.arange(0, BLOCK)
            scores = load_scores(row_ptr, ids, VOCAB, WIDTH)
            running = (scores >= cut) & (scores > rejected)
            weights = tl.where(running, _weight(scores, best, temperature), 0.0)
            token = first + _argmax(weights / exponential_noise(seed, position, draw + 1, ids))
            if top_p < 1:
                rejected = load_scores(row_ptr, token, VOCAB, WIDTH)
                # A likely token needs no pass: all the others together are within the budget.
                if tl.sum(masses) - _weight(rejected, best, temperature) >= budget:
                    masses = _weigh(
                        row_ptr, blocks, best, temperature, cut, rejected, VOCAB, WIDTH, BLOCK
                    )
                    token = tl.where(tl.sum(masses) < budget, token, -1)
            draw += 2

    if token < 0:
        token = _argmax(maxima) * BLOCK
        token += _argmax(load_scores(row_ptr, token + tl.arange(0, BLOCK), VOCAB, WIDTH))
    tl.store(tokens_ptr + index, tl.where(tl.max(maxima) > -1e30, token, -1))


@kernel()
def _weigh(
    row_ptr: Pointer,
    blocks: Block,
    best: Block,
    temperature: Block,
    cut: Block,
    rejected: Block,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Block:
    """One pass over the row: the mass still in the running in each of `blocks`."""
    GROUP: tl.constexpr = blocks.shape[1]
    tile = tl.arange(0, GROUP)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    masses = tl.zeros(blocks.shape, tl.float32)
    for start in range(0, VOCAB, GROUP * BLOCK):
        scores = load_scores(row_ptr, start + tile, VOCAB, WIDTH)
        running = (scores >= cut) & (scores > rejected)
        sums = tl.sum(tl.where(running, _weight(scores, best, temperature), 0.0), axis=1)
        masses = tl.where(blocks // GROUP == start // (GROUP * BLOCK), sums[None, :], masses)
    return masses


@kernel()
def _weight(scores: Block, best: Block, temperature: Block) -> Block:
    return tl.exp2((scores - best) * (1.4426950408889634 / temperature))  # the constant is log2(e)


@kernel()
def _argmax(values: Block) -> Block:
    return tl.argmax(tl.reshape(values, [values.numel]), axis=0, tie_break_left=True)
