"""The experts layer where a token has one expert, with a shorter way for a few tokens."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tokenmill.kernels.experts.combine import combine
from tokenmill.kernels.experts.router import router_logits
from tokenmill.kernels.experts.top_one import MOST_TOKENS, TOP_ONE, route_top_one
from tokenmill.layers.batch import Batch
from tokenmill.layers.experts import Experts, Part, StoredExpert
from tokenmill.layers.linear import Linear
from tokenmill.quant.experts.base import ExpertWeights
from tokenmill.quant.experts.stacking import Loaded, load_behind, remark_on


class TopOneExperts(Experts):
    """Five launches. A shared expert in the others' format is one more slot of the same matmuls."""

    def __init__(
        self, router: Tensor, experts: Sequence[StoredExpert], shared: Mapping[Part, Linear]
    ) -> None:
        self._shared = shared
        self._with_shared: list[ExpertWeights] = []
        super().__init__(router, TOP_ONE, experts)

    def adds_shared(self, tokens: int) -> bool:
        return tokens <= MOST_TOKENS and len(self._with_shared) == 2

    def forward(self, x: Tensor, batch: Batch, shared: Tensor | None = None) -> Tensor:
        if len(x) > MOST_TOKENS:
            return super().forward(x, batch, shared)
        adds_shared = self.adds_shared(len(x))
        gate_up, down = self._with_shared if adds_shared else (self.gate_up, self.down)
        logits, rows = router_logits(x, self.router), batch.places.rows
        inputs, groups = route_top_one(logits, x, rows, gate_up.wanted_input, shared=adds_shared)
        inner = gate_up.multiply_swiglu(inputs, groups, down.wanted_input)
        return combine(down.multiply(inner, groups), groups.slots, None, shared)

    def _load(self, part: Part, experts: Sequence[StoredExpert]) -> Loaded:
        stored, shared = [getattr(each, part) for each in experts], self._shared[part]
        if (stack := load_behind(shared.weight, stored, self.router.device)) is None:
            return super()._load(part, experts)
        self._with_shared.append(stack.whole)
        shared.weight = stack.shared
        torch.cuda.empty_cache()  # or smaller weights would split up its old memory
        return stack.routed, remark_on(stored)
