"""The sites of experts."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations.moe import _default_apply_gate

from tokenmill.autodeploy.dense import unsplit
from tokenmill.autodeploy.sites import Site
from tokenmill.layers.batch import Batch
from tokenmill.layers.chosen_experts import ChosenExperts, Gating
from tokenmill.layers.stored_experts import find_experts
from tokenmill.layers.weights import Weights
from tokenmill.models.llama4 import llama4_mlp
from tokenmill.parallel.ranks import Ranks


@dataclass(frozen=True, eq=False)
class MixtureSite(Site):
    layer: int
    experts: int


@dataclass(frozen=True, eq=False)
class ExpertsSite(MixtureSite):
    """Hidden states, with the experts and weights that the model's own router gave them."""

    stock: Any  # the module, without weights
    choices: int = 1

    @staticmethod
    def suits(name: str, module: nn.Module) -> bool:
        return (
            name.endswith(".experts")
            and getattr(module, "has_gate", False)
            and hasattr(module, "gate_up_proj")
            and not getattr(module, "has_post_expert_norm", False)
        )

    def load(self, weights: Weights) -> nn.Module:
        stock, seating = self.stock, weights.seatings.get(self.layer)
        hidden, inner = stock.down_proj.shape[1:][:: -1 if stock.is_transposed else 1]
        gating = None if self._is_swiglu else self._read_gating(weights, hidden, inner)
        # Another gate may pair its inputs in any way, so it needs them all.
        is_whole = seating or gating or inner % weights.ranks.count
        own = unsplit(weights) if is_whole else weights
        block = own.at(self.name.removesuffix(".experts"))
        stored = find_experts(
            block, self.experts, hidden, inner, stacks_transposed=stock.is_transposed
        )
        experts = ChosenExperts(self.choices, stored, seating, gating, weights.reader.device)
        return Summed(experts, (weights if seating else own).ranks)

    @property
    def _is_swiglu(self) -> bool:
        stock = self.stock
        is_plain = type(stock)._apply_gate is _default_apply_gate and not stock.has_bias
        return is_plain and type(stock.act_fn).__name__ in ("SiLU", "SiLUActivation")

    def _read_gating(self, weights: Weights, hidden: int, inner: int) -> Gating:
        sizes = {"gate_up_proj_bias": 2 * inner, "down_proj_bias": hidden}
        place, names = weights.at(self.name), sizes if self.stock.has_bias else ()
        return Gating(
            self.stock._apply_gate, [place.read(n, self.experts, sizes[n]) for n in names]
        )


@dataclass(frozen=True, eq=False)
class Llama4MixtureSite(MixtureSite):
    """The whole block, as transformers' own multiplies every token by every expert."""

    config: PreTrainedConfig

    def load(self, weights: Weights) -> nn.Module:
        place = weights.at(self.name.rpartition(".")[0])
        return Summed(llama4_mlp(self.config)(self.layer, place), weights.ranks)


class Summed(nn.Module):
    def __init__(self, mixture: nn.Module, ranks: Ranks) -> None:
        super().__init__()
        self.mixture, self.ranks = mixture, ranks

    def forward(self, batch: Batch, x: Tensor, *routing: Tensor) -> Tensor:
        forward = self.mixture.mix if isinstance(self.mixture, ChosenExperts) else self.mixture
        return self.ranks.sum(forward(x.flatten(0, -2).contiguous(), batch, *routing)).view(x.shape)
