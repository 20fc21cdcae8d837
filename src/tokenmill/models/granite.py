"""Granite 3, dense or with experts: Llama with four multipliers.

None is folded into a weight, which may be quantized or tied, and none adds a kernel to a layer.
"""

import math
from copy import copy

from torch import Tensor
from transformers import PreTrainedConfig

from tokenmill.errors import ModelError
from tokenmill.kernels.experts.routing import Routing
from tokenmill.kernels.fp8 import Activation
from tokenmill.layers.batch import Batch
from tokenmill.layers.vocabulary import Head
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.llama import Block, BuildBlock, Llama, Variant, dense_mlp, llama_attention
from tokenmill.models.mistral import mixtral_mixture
from tokenmill.models.moe import SparseMLP

_MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


class DividedHead(Head):
    def __init__(self, head: Head, divisor: float) -> None:
        super().__init__(head, head.ranks, head.vocab_size)
        self.divisor = divisor

    def forward(self, x: Activation) -> Tensor:
        return super().forward(x).div_(self.divisor)


class Granite(Llama):
    """Granite adds r times each block's output to the residual stream. Here the stream is held
    divided by r instead. Only norms read it, and norm(r s, eps) = norm(s, eps / r^2)."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, mlp: BuildBlock) -> None:
        bias = config.attention_bias
        variant = Variant(
            [None] * config.num_hidden_layers,
            qkv_bias=bias,
            output_bias=bias,
            scale=config.attention_multiplier,
        )
        divided = copy(config)
        divided.rms_norm_eps = config.rms_norm_eps / config.residual_multiplier**2
        super().__init__(divided, weights, llama_attention(config, variant), mlp)
        self.embedding_gain = config.embedding_multiplier / config.residual_multiplier
        self.residual_multiplier = config.residual_multiplier
        self.lm_head = DividedHead(self.lm_head, config.logits_scaling)

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        batch.taps.scale = self.residual_multiplier
        return super().forward(embeddings * self.embedding_gain, batch)


def check_multipliers(config: PreTrainedConfig) -> None:
    for name in _MULTIPLIERS:
        if not 0 < (getattr(config, name) or 0) < math.inf:
            raise ModelError(f"{name} is {getattr(config, name)}, but must be a positive number")


def build_granite(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    return Granite(config, weights, dense_mlp(config, bias=config.mlp_bias))


def build_granite_moe(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    mixture = mixtral_mixture(config)

    def mlp(layer: int, place: Weights) -> Block:
        block = place.at("block_sparse_moe")
        router = block.at_first_of("router.layer", "router")
        return SparseMLP(layer, block, mixture, Routing(mixture.choices), router=router)

    return Granite(config, weights, mlp)
