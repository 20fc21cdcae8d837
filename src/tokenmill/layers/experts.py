"""The one experts layer of every mixture-of-experts model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from tokenmill.balance.seating import Seating
from tokenmill.kernels.experts.combine import combine
from tokenmill.kernels.experts.groups import group_pairs
from tokenmill.kernels.experts.parcels import Routed
from tokenmill.kernels.experts.router import router_logits
from tokenmill.kernels.experts.routing import Routing, choose_experts
from tokenmill.layers.batch import Batch
from tokenmill.layers.exchange import MAX_TOKENS, Exchange
from tokenmill.parallel.ranks import ALONE
from tokenmill.quant.experts.stacking import Loaded, load_experts
from tokenmill.quant.loading import StoredLinear

Part = Literal["gate_up", "down"]


@dataclass(frozen=True)
class StoredExpert:
    gate_up: StoredLinear
    down: StoredLinear


class Experts(nn.Module):
    """Weights are addressed by slot. Without a seating, slot n holds expert n, or this rank's
    part of it. With one, this rank has some of the slots, and whole experts in them."""

    def __init__(
        self,
        router: Tensor,
        routing: Routing,
        experts: Sequence[StoredExpert],
        seating: Seating | None = None,
    ) -> None:
        super().__init__()
        self.router = router  # [experts, hidden]
        self.routing = routing
        self.ranks = seating.ranks if seating else ALONE
        self._seats = seating.seats if seating else None
        if seating:
            experts = _keep(experts, seating.slots[seating.own].tolist())
        self.num_slots = len(experts)
        exchanges = seating is not None and seating.exchanges
        self._exchange = Exchange(self.ranks, self.num_slots) if exchanges else None
        self._may_move = seating is not None and seating.may_change
        self.gate_up, self.gate_up_remark = self._load("gate_up", experts)
        self.down, self.down_remark = self._load("down", experts)

    def adds_shared(self, tokens: int) -> bool:
        """Whether a step of so many tokens takes the shared expert along, and needs no `shared`."""
        return False

    def in_slot(self, slot: int) -> list[Tensor]:
        return self.gate_up.in_slot(slot) + self.down.in_slot(slot)

    def forward(self, x: Tensor, batch: Batch, shared: Tensor | None = None) -> Tensor:
        """[tokens, hidden] -> the weighted sum of each token's experts, plus `shared`.

        Where ranks have the same tokens, it is this rank's share of that sum.
        """
        rows, positions = batch.places.rows, batch.places.positions
        if self._exchange is not None:
            return self._exchange(self._route(x, rows, positions), rows, self._multiply, shared)
        if len(x) <= MAX_TOKENS:
            return self._multiply(self._route(x, rows, positions), shared)
        results = []
        for start in range(0, len(x), MAX_TOKENS):
            part = slice(start, start + MAX_TOKENS)
            routed = self._route(x[part], rows[part], positions[part])
            results.append(self._multiply(routed, None if shared is None else shared[part]))
        return torch.cat(results)

    def _load(self, part: Part, experts: Sequence[StoredExpert]) -> Loaded:
        stored = [getattr(each, part) for each in experts]
        return load_experts(stored, self.router.device, self.ranks, self._may_move)

    def _route(self, x: Tensor, rows: Tensor, positions: Tensor) -> Routed:
        logits = router_logits(x, self.router)
        return Routed(x, *choose_experts(logits, self.routing, rows, positions, self._seats))

    def _multiply(self, routed: Routed, shared: Tensor | None = None) -> Tensor:
        x, slots, weights = routed
        groups = group_pairs(slots, self.num_slots, self.ranks.count)
        if self.routing.weighs_inputs:
            by_pair = x.new_empty(*slots.shape, x.shape[1])
            x = torch.mul(x[:, None], weights[..., None], out=by_pair).flatten(0, 1)
        inner = self.gate_up.multiply_swiglu(x, groups, self.down.wanted_input)
        results = self.down.multiply(inner, groups)
        of_results = None if self.routing.weighs_inputs else weights
        return combine(results, slots, of_results, shared, sparse=self.ranks.count > 1)


def _keep(experts: Sequence[StoredExpert], kept: list[int]) -> list[StoredExpert]:
    """Other ranks read the rest."""
    for other in set(range(len(experts))) - set(kept):
        experts[other].gate_up.pass_over()
        experts[other].down.pass_over()
    return [experts[each] for each in kept]
