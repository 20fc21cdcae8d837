"""The bytes and operations that a model cannot avoid, from which its speed limit follows."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import torch

from tokenmill.config.window import Window
from tokenmill.kernels.fp8 import FP8
from tokenmill.layers.experts import Experts
from tokenmill.layers.latent_attention import LatentAttention
from tokenmill.layers.linear import Linear
from tokenmill.models.base import CausalLM
from tokenmill.quant.formats.separate import parts_of


def format_name(dtype: torch.dtype) -> str:
    return "fp8" if dtype == FP8 else str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class ModelCost:
    """Of the language model alone."""

    weight_bytes: int  # read in every step; of the experts, those that a single token chooses
    layer_flops: dict[str, int]  # per token, by the format of the operands
    head_flops: int  # per sampled token, in the model's dtype
    kv_bytes_per_token: int  # in all layers
    attention_flops: int  # per pair of query and key, in all layers
    windows: list[Window | None]  # by layer
    idle_expert_bytes: int = 0  # of the experts that a single token leaves out
    idle_share: float = 0.0  # the fraction of the experts that those are

    def with_even_routing(self, tokens: int) -> Self:
        """What a step of so many tokens reads on average, if they choose experts independently.

        That is no bound: tokens that are alike choose the same experts.
        """
        more = round(self.idle_expert_bytes * (1 - self.idle_share ** (tokens - 1)))
        return replace(self, weight_bytes=self.weight_bytes + more)

    @classmethod
    def of(cls, model: CausalLM) -> Self:
        dtype = model.embed_tokens.weight.dtype
        tower = set(model.vision.modules()) if model.vision else set()
        linears = [m for m in model.modules() if isinstance(m, Linear) and m not in tower]
        layer_flops: Counter[str] = Counter()
        for linear in linears:
            for part in () if linear is model.lm_head else parts_of(linear.weight):
                operands = format_name(FP8 if part.wanted_input else dtype)
                layer_flops[operands] += 2 * math.prod(part.shape)
        chosen_bytes, idle_bytes, idle_share = 0, 0, 0.0
        for experts in (each for each in model.modules() if isinstance(each, Experts)):
            choices, slots = experts.routing.choices / experts.ranks.count, experts.num_slots
            layer_flops[format_name(dtype)] += 2 * experts.router.numel()
            for weights in (experts.gate_up, experts.down):
                operands = format_name(FP8 if weights.wanted_input else dtype)
                layer_flops[operands] += round(2 * choices * math.prod(weights.shape))
            each_expert = (experts.gate_up.nbytes + experts.down.nbytes) // slots
            chosen_bytes += experts.router.nbytes + round(choices * each_expert)
            idle_bytes += round((slots - choices) * each_expert)
            idle_share = 1 - choices / slots
        for up in (each.up for each in model.modules() if isinstance(each, LatentAttention)):
            layer_flops[format_name(dtype)] += 2 * up.numel()
            chosen_bytes += up.nbytes
        specs = model.cache_specs
        return cls(
            weight_bytes=sum(linear.weight.nbytes for linear in linears) + chosen_bytes,
            layer_flops=dict(layer_flops),
            head_flops=2 * math.prod(model.lm_head.weight.shape),
            kv_bytes_per_token=sum(spec.bytes_per_token for spec in specs),
            attention_flops=sum(spec.flops_per_pair for spec in specs),
            windows=[spec.window for spec in specs],
            idle_expert_bytes=idle_bytes,
            idle_share=idle_share,
        )
