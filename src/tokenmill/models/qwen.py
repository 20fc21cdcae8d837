"""Qwen2 and 2.5 add biases to Llama's queries, keys and values; Qwen3 norms queries and keys."""

from transformers import PreTrainedConfig

from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.llama import Llama, Variant, dense_mlp, layer_windows, llama_attention


def build_qwen2(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    variant = Variant(layer_windows(config), qkv_bias=True)
    return Llama(config, weights, llama_attention(config, variant), dense_mlp(config))


def qwen3_variant(config: PreTrainedConfig) -> Variant:
    bias = config.attention_bias
    return Variant(layer_windows(config), qkv_bias=bias, output_bias=bias, qk_norm=True)


def build_qwen3(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    return Llama(config, weights, llama_attention(config, qwen3_variant(config)), dense_mlp(config))
