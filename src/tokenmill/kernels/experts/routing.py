"""From a router's logits to each token's experts and their weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tokenmill.kernels.experts.groups import NO_SLOT
from tokenmill.kernels.experts.seats import (
    NO_SEATS,
    Seats,
    count_load,
    find_seats,
    take_seats_reference,
)
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
    uses_triton,
)


@dataclass(frozen=True)
class Grouping:
    """A token may choose only among the experts of its best groups."""

    groups: int  # of consecutive experts
    kept: int
    ranked_by: Literal[1, 2]  # a group's rank is the sum of its best so many


@dataclass(frozen=True)
class Routing:
    choices: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # whether a token's weights sum to one, before `scale`
    scale: float = 1.0
    bias: Tensor | None = None  # float32 [experts]: sways the choice, but not the weights
    grouping: Grouping | None = None
    weighs_inputs: bool = False  # of the experts, and not their results

    @property
    def ranks_logits(self) -> bool:
        """They are in the scores' order, and still differ where a sigmoid has reached one."""
        return self.scoring == "sigmoid" and self.bias is None and self.grouping is None


def choose_experts_reference(
    logits: Tensor, routing: Routing, rows: Tensor
) -> tuple[Tensor, Tensor]:
    logits = logits.sum(dim=0)
    scores = logits.softmax(dim=1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = scores if routing.bias is None else scores + routing.bias
    if grouping := routing.grouping:
        grouped = merits.unflatten(1, (grouping.groups, -1))
        best = _best(grouped.topk(grouping.ranked_by).values.sum(dim=2), grouping.kept)
        is_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
        merits = grouped.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    experts = _best(logits if routing.ranks_logits else merits, routing.choices)
    weights = scores.gather(1, experts)
    if routing.normalize:
        weights /= weights.sum(dim=1, keepdim=True) + 1e-20
    return experts.int().masked_fill_(rows[:, None] < 0, NO_SLOT), weights * routing.scale


def _best(merits: Tensor, count: int) -> Tensor:
    """Of equals, the first."""
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count]


@kernel()
def ordered(merits: Block) -> Block:
    """Integers that compare as the floats do, and lie above `TAKEN` even for NaN."""
    bits = merits.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


TAKEN = tl and tl.constexpr(-(2**31))


@kernel()
def _first_best(keys: Block, index: Block) -> Block:
    return tl.min(tl.where(keys == tl.max(keys), index, 2**30))


@kernel()
def _in_best_groups(merits: Block, is_expert: Block, GROUPING: tl.constexpr) -> Block:
    """merits [groups, experts of a group] -> whether each group is kept."""
    merits = tl.where(is_expert, merits, float("-inf"))
    rank = tl.max(merits, axis=1)
    if GROUPING[2] == 2:
        is_best = merits == rank[:, None]
        second = tl.max(tl.where(is_best, float("-inf"), merits), axis=1)
        rank += tl.where(tl.sum(is_best.to(tl.int32), axis=1) > 1, rank, second)
    group = tl.arange(0, merits.shape[0])
    keys = tl.where(group < GROUPING[0], ordered(rank), TAKEN)
    is_tie_won = (keys[None, :] == keys[:, None]) & (group[None, :] < group[:, None])
    return tl.sum(((keys[None, :] > keys[:, None]) | is_tie_won).to(tl.int32), axis=1) < GROUPING[1]


@kernel("tokens", "first_turn", "first_slot", "kept_slots")
def _choose_experts_kernel(
    logits_ptr: Pointer,
    bias_ptr: Pointer,
    rows_ptr: Pointer,
    positions_ptr: Pointer,
    slots_ptr: Pointer,
    weights_ptr: Pointer,
    tokens: int,
    scale: float,
    copies_ptr: Pointer,
    load_ptr: Pointer,
    first_turn: int,
    first_slot: int,
    kept_slots: int,
    SEATS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    SPLITS: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    RANKS_LOGITS: tl.constexpr,
    GROUPING: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    SIZE: tl.constexpr = EXPERTS // GROUPING[0]
    member = tl.arange(0, BLOCK_SIZE)[None, :]
    expert = tl.arange(0, BLOCK_GROUPS)[:, None] * SIZE + member
    is_expert = (member < SIZE) & (expert < EXPERTS)
    row = tl.load(rows_ptr + token)
    slot = expert
    if SEATS is not None:
        turn = row + tl.load(positions_ptr + token) + first_turn
        slot = find_seats(copies_ptr, expert, is_expert, turn, SEATS)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + expert, mask=is_expert, other=0.0)
    await_inputs(CHAINED)
    release_next(CHAINED)

    logits = tl.zeros(expert.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        offsets = (split * tokens + token) * EXPERTS + expert
        logits += tl.load(logits_ptr + offsets, mask=is_expert, other=float("-inf"))
    if SOFTMAX:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logits)
    merits = logits if RANKS_LOGITS else scores + bias
    is_open = is_expert
    if GROUPING[0] > 1:
        is_open &= _in_best_groups(merits, is_expert, GROUPING)[:, None]

    keys = tl.where(is_open, ordered(merits), TAKEN)
    places = tl.full(expert.shape, -1, tl.int32)  # among the token's choices
    for place in tl.static_range(CHOICES):
        is_chosen = is_expert & (expert == _first_best(keys, expert))
        places, keys = tl.where(is_chosen, place, places), tl.where(is_chosen, TAKEN, keys)
    if NORMALIZE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0)) + 1e-20
    if SEATS is not None:
        count_load(load_ptr, expert, slot, (places >= 0) & (row >= 0), SEATS)
        slot -= first_slot
        slot = tl.where((slot >= 0) & (slot < kept_slots), slot, -1)
    pairs = token * CHOICES + places
    tl.store(slots_ptr + pairs, tl.where(row >= 0, slot, -1), mask=places >= 0)
    tl.store(weights_ptr + pairs, scores * scale, mask=places >= 0)


def choose_experts(
    logits: Tensor,
    routing: Routing,
    rows: Tensor,
    positions: Tensor | None = None,
    seats: Seats | None = None,
) -> tuple[Tensor, Tensor]:
    """Float32 [splits, tokens, experts], yet to be summed -> slots and weights [tokens, choices].

    Without `seats`, slot n holds expert n. Tokens whose row is negative are padding, which gets
    `NO_SLOT` and is not counted.
    """
    if not uses_triton(logits):
        slots, weights = choose_experts_reference(logits, routing, rows)
        if seats is not None and positions is not None:
            slots = take_seats_reference(slots, seats, rows, positions)
        return slots, weights
    splits, tokens, count = logits.shape
    grouping = routing.grouping or Grouping(1, 1, 1)
    weights = logits.new_empty(tokens, routing.choices)
    slots = torch.empty_like(weights, dtype=torch.int32)
    launch(
        _choose_experts_kernel,
        (tokens,),
        logits,
        routing.bias,
        rows,
        seats and positions,
        slots,
        weights,
        tokens,
        routing.scale,
        **seats.arguments() if seats else NO_SEATS,
        EXPERTS=count,
        CHOICES=routing.choices,
        SPLITS=splits,
        SOFTMAX=routing.scoring == "softmax",
        NORMALIZE=routing.normalize,
        RANKS_LOGITS=routing.ranks_logits,
        GROUPING=(grouping.groups, grouping.kept, grouping.ranked_by),
        BLOCK_GROUPS=next_power_of_2(grouping.groups),
        BLOCK_SIZE=next_power_of_2(count // grouping.groups),
        num_warps=1,  # whose reductions need no barrier
    )
    return slots, weights
