"""The one experts layer of every mixture-of-experts model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tokenmill.kernels.experts.combine import combine
from tokenmill.kernels.experts.groups import group_pairs
from tokenmill.kernels.experts.router import router_logits
from tokenmill.kernels.experts.routing import Routing, choose_experts
from tokenmill.layers.batch import Batch
from tokenmill.quant.experts.stacking import load_experts
from tokenmill.quant.loading import StoredLinear

MAX_TOKENS = 8192  # at a time, which bounds the scratch memory


@dataclass(frozen=True)
class StoredExpert:
    gate_up: StoredLinear
    down: StoredLinear


class Experts(nn.Module):
    """Weights are addressed by slot. Slot n holds expert n."""

    def __init__(self, router: Tensor, routing: Routing, experts: Sequence[StoredExpert]) -> None:
        super().__init__()
        self.router = router  # [experts, hidden]
        self.routing = routing
        self.num_slots = len(experts)
        device = router.device
        self.gate_up, self.gate_up_remark = load_experts([e.gate_up for e in experts], device)
        self.down, self.down_remark = load_experts([e.down for e in experts], device)

    def forward(self, x: Tensor, batch: Batch, shared: Tensor | None = None) -> Tensor:
        """[tokens, hidden] -> the weighted sum of each token's experts, plus `shared`."""
        rows = batch.places.rows
        if len(x) <= MAX_TOKENS:
            return self._mix(x, rows, shared)
        parts = [slice(start, start + MAX_TOKENS) for start in range(0, len(x), MAX_TOKENS)]
        return torch.cat(
            [self._mix(x[p], rows[p], None if shared is None else shared[p]) for p in parts]
        )

    def _mix(self, x: Tensor, rows: Tensor, shared: Tensor | None) -> Tensor:
        slots, weights = choose_experts(router_logits(x, self.router), self.routing, rows)
        groups = group_pairs(slots, self.num_slots)
        inner = self.gate_up.multiply_swiglu(x, groups, self.down.wanted_input)
        return combine(self.down.multiply(inner, groups), slots, weights, shared)
