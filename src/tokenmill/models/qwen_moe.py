"""Qwen2 and Qwen3 with experts. Qwen2 also has one that all tokens share, under a gate."""

import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from tokenmill.errors import ModelError
from tokenmill.kernels.experts.routing import Routing
from tokenmill.kernels.fp8 import Activation
from tokenmill.layers.batch import Batch
from tokenmill.layers.stored_experts import read_router
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.llama import (
    MLP,
    Block,
    BuildBlock,
    Llama,
    Variant,
    dense_mlp,
    layer_windows,
    llama_attention,
)
from tokenmill.models.moe import Mixture, SparseMLP
from tokenmill.models.qwen import qwen3_variant


class GatedSharedExpert(MLP):
    def __init__(self, block: Weights, mixture: Mixture) -> None:
        super().__init__(block.at(mixture.shared_block), mixture.hidden, mixture.shared_inner)
        self.gate = read_router(block.at("shared_expert_gate"), 1, mixture.hidden)

    def forward(self, x: Activation, batch: Batch) -> Tensor:
        assert isinstance(x, Tensor)
        return super().forward(x, batch) * F.linear(x, self.gate).sigmoid()


def qwen_mixture(config: PreTrainedConfig) -> Mixture:
    if (step := config.decoder_sparse_step) < 1:
        raise ModelError(f"decoder_sparse_step is {step}, but must be at least 1")
    layers = set(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    is_qwen2 = config.model_type == "qwen2_moe"
    return Mixture(
        layers=sorted(layers) if config.num_experts else [],
        hidden=config.hidden_size,
        experts=config.num_experts,
        inner=config.moe_intermediate_size,
        choices=config.num_experts_per_tok,
        shared_inner=config.shared_expert_intermediate_size if is_qwen2 else 0,
        shared_block="shared_expert",
    )


def build_qwen2_moe(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    variant = Variant(layer_windows(config), qkv_bias=config.qkv_bias)
    return Llama(config, weights, llama_attention(config, variant), _mlp(config))


def build_qwen3_moe(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    return Llama(config, weights, llama_attention(config, qwen3_variant(config)), _mlp(config))


def _mlp(config: PreTrainedConfig) -> BuildBlock:
    mixture = qwen_mixture(config)
    routing = Routing(mixture.choices, normalize=config.norm_topk_prob)

    def sparse(layer: int, place: Weights) -> Block:
        block = place.at("mlp")
        shared = GatedSharedExpert(block, mixture) if mixture.shared_inner else None
        return SparseMLP(layer, block, mixture, routing, shared)

    return mixture.mlp(sparse, dense_mlp(config))
