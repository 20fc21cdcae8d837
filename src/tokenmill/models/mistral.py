"""Mistral: Llama with a sliding window."""

from transformers import PreTrainedConfig

from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.llama import Llama, Variant, dense_mlp, layer_windows, llama_attention


def build_mistral(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    variant = Variant(layer_windows(config))
    return Llama(config, weights, llama_attention(config, variant), dense_mlp(config))
