"""The experts layer for a model that does its own routing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.balance.seating import Seating
from tokenmill.kernels.experts.combine import combine
from tokenmill.kernels.experts.groups import NO_SLOT, group_pairs
from tokenmill.kernels.experts.parcels import Routed
from tokenmill.kernels.experts.routing import Routing
from tokenmill.kernels.experts.seats import take_seats_reference
from tokenmill.layers.batch import Batch
from tokenmill.layers.exchange import MAX_TOKENS
from tokenmill.layers.experts import Experts, StoredExpert


@dataclass(frozen=True)
class Gating:
    """In place of SwiGLU."""

    apply: Callable[[Tensor], Tensor]  # [pairs, 2 * inner] -> [pairs, inner]
    biases: list[Tensor]  # none, or those of both projections: [experts, outputs]


class ChosenExperts(Experts):
    def __init__(
        self,
        choices: int,
        experts: Sequence[StoredExpert],
        seating: Seating | None,
        gating: Gating | None,
        device: torch.device,
    ) -> None:
        super().__init__(torch.empty(0, device=device), Routing(choices), experts, seating)
        kept = seating.slots[seating.own].tolist() if seating else slice(None)
        self._gate = gating.apply if gating else None
        self._biases = [each[kept] for each in gating.biases] if gating else []

    def in_slot(self, slot: int) -> list[Tensor]:
        return super().in_slot(slot) + [each[slot] for each in self._biases]

    def mix(self, x: Tensor, batch: Batch, experts: Tensor, weights: Tensor) -> Tensor:
        """As `forward`, given each token's experts and their weights, [tokens, choices]."""
        rows, positions = batch.places.rows, batch.places.positions
        slots = experts.int().masked_fill(rows[:, None] < 0, NO_SLOT).contiguous()
        if self._seats is not None:
            slots = take_seats_reference(slots, self._seats, rows, positions)
        routed = Routed(x, slots, weights.float().contiguous())
        if self._exchange is not None:
            return self._exchange(routed, rows, self._multiply, None)
        parts = zip(*(each.split(MAX_TOKENS) for each in routed), strict=True)
        results = [self._multiply(Routed(*part)) for part in parts]
        return results[0] if len(results) == 1 else torch.cat(results)

    def _multiply(self, routed: Routed, shared: Tensor | None = None) -> Tensor:
        if self._gate is None:
            return super()._multiply(routed, shared)
        x, slots, weights = routed
        groups = group_pairs(slots, self.num_slots, self.ranks.count)
        inner = self._gate(self._with_bias(self.gate_up.multiply(x, groups), 0, slots))
        results = self._with_bias(self.down.multiply(inner.contiguous(), groups), 1, slots)
        return combine(results, slots, weights, shared, sparse=self.ranks.count > 1)

    def _with_bias(self, pairs: Tensor, projection: int, slots: Tensor) -> Tensor:
        return pairs + self._biases[projection][slots.flatten()] if self._biases else pairs
