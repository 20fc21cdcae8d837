"""Qwen2 and 2.5 add biases to Llama's queries, keys and values; Qwen3 norms queries and keys."""

from transformers import PreTrainedConfig

from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.llama import Llama, Variant, layer_windows


def build_qwen2(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    return Llama(config, Variant(layer_windows(config), qkv_bias=True), weights)


def build_qwen3(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    bias = config.attention_bias
    variant = Variant(layer_windows(config), qkv_bias=bias, output_bias=bias, qk_norm=True)
    return Llama(config, variant, weights)
