"""The bytes and operations that a model cannot avoid, from which its speed limit follows."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Self

import torch

from tokenmill.kernels.fp8 import FP8
from tokenmill.layers.linear import Linear
from tokenmill.models.base import CausalLM
from tokenmill.quant.formats.separate import parts_of


def format_name(dtype: torch.dtype) -> str:
    return "fp8" if dtype == FP8 else str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class ModelCost:
    weight_bytes: int  # read in every step
    layer_flops: dict[str, int]  # per token, by the format of the operands
    head_flops: int  # per sampled token, in the model's dtype
    kv_bytes_per_token: int  # in all layers
    attention_flops: int  # per pair of query and key, in all layers
    window: int | None  # set only if every layer has it

    @classmethod
    def of(cls, model: CausalLM) -> Self:
        dtype = model.embed_tokens.weight.dtype
        linears = [each for each in model.modules() if isinstance(each, Linear)]
        layer_flops: Counter[str] = Counter()
        for linear in linears:
            for part in () if linear is model.lm_head else parts_of(linear.weight):
                operands = format_name(FP8 if part.wanted_input else dtype)
                layer_flops[operands] += 2 * math.prod(part.shape)
        specs = model.cache_specs
        windows = {spec.window for spec in specs}
        return cls(
            weight_bytes=sum(linear.weight.nbytes for linear in linears),
            layer_flops=dict(layer_flops),
            head_flops=2 * math.prod(model.lm_head.weight.shape),
            kv_bytes_per_token=sum(spec.bytes_per_token for spec in specs),
            attention_flops=sum(4 * spec.heads.query * spec.heads.size for spec in specs),
            window=windows.pop() if len(windows) == 1 else None,
        )
