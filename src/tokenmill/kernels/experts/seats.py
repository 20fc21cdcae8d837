"""From the experts that a token chose to the slots that hold them, counting the load on the way."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenmill.kernels.experts.groups import NO_SLOT
from tokenmill.kernels.launch import Block, Pointer, kernel, tl

STRIPES = 16  # of counters, so that a large step's tokens do not queue for the same ones


@dataclass(frozen=True)
class Seats:
    """An expert's copies take turns, by a token's row and position.

    So ranks that hold the same tokens agree, and even a lone sequence reaches all copies.
    """

    copies: Tensor  # int32 [1 + most copies, experts]: how many there are, then the slot of each
    load: Tensor  # int32 [STRIPES, ranks, experts]: pairs, by the rank that they went to
    slots_per_rank: int
    kept: range  # these slots are numbered from 0, and the others become NO_SLOT
    first_turn: int = 0

    def form(self) -> tuple[int, int, int]:
        """What `find_seats` and `count_load` are compiled for."""
        return self.load.shape[2], self.load.shape[1], self.slots_per_rank

    def arguments(self) -> dict[str, Any]:
        return {
            "copies_ptr": self.copies,
            "load_ptr": self.load,
            "first_turn": self.first_turn,
            "first_slot": self.kept.start,
            "kept_slots": len(self.kept),
            "SEATS": self.form(),
        }


NO_SEATS = dict.fromkeys(("copies_ptr", "load_ptr", "SEATS")) | dict.fromkeys(
    ("first_turn", "first_slot", "kept_slots"), 0
)
_STRIPES = tl and tl.constexpr(STRIPES)


def take_seats_reference(experts: Tensor, seats: Seats, rows: Tensor, positions: Tensor) -> Tensor:
    is_pair, experts = experts != NO_SLOT, experts.clamp_min(0).long()
    turns = (rows + positions + seats.first_turn)[:, None] % seats.copies[0, experts]
    slots = seats.copies[1 + turns, experts]
    counters = slots // seats.slots_per_rank * seats.load.shape[2] + experts
    seats.load.view(-1).index_add_(0, counters.flatten(), is_pair.flatten().int())
    is_kept = is_pair & (slots >= seats.kept.start) & (slots < seats.kept.stop)
    return torch.where(is_kept, slots - seats.kept.start, NO_SLOT)


@kernel()
def find_seats(
    copies_ptr: Pointer, expert: Block, is_expert: Block, turn: Block, SEATS: tl.constexpr
) -> Block:
    """The slot of every expert, which can be fetched before a token's choices are known."""
    count = tl.load(copies_ptr + expert, mask=is_expert, other=1)
    row = 1 + tl.maximum(turn, 0) % count
    return tl.load(copies_ptr + row * SEATS[0] + expert, mask=is_expert, other=0)


@kernel()
def count_load(
    load_ptr: Pointer, expert: Block, slot: Block, is_pair: Block, SEATS: tl.constexpr
) -> None:
    row = tl.program_id(0) % _STRIPES * SEATS[1] + slot // SEATS[2]
    tl.atomic_add(load_ptr + row * SEATS[0] + expert, 1, mask=is_pair, sem="relaxed")
