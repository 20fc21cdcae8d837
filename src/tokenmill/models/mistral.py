"""Mistral: Llama with a sliding window."""

from transformers import PreTrainedConfig

from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.llama import Llama, Variant, layer_windows


def build_mistral(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    return Llama(config, Variant(layer_windows(config)), weights)
