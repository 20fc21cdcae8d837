"""Llama 4: layers with RoPE attend within chunks, and those without it to everything."""

import math

import torch
from transformers import PreTrainedConfig

from tokenmill.config.window import Window
from tokenmill.errors import ModelError
from tokenmill.kernels.experts.routing import Routing
from tokenmill.kernels.rope_cache import HeadNorms, Positioning, Sharpening
from tokenmill.layers.attention import Heads
from tokenmill.layers.rope import Rope
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.llama import MLP, Attention, Block, BuildBlock, Llama, Variant
from tokenmill.models.moe import Mixture, SparseMLP


def llama4_mixture(config: PreTrainedConfig) -> Mixture:
    return Mixture(
        layers=sorted(set(config.moe_layers) & set(range(config.num_hidden_layers))),
        hidden=config.hidden_size,
        experts=config.num_local_experts,
        inner=config.intermediate_size,
        choices=config.num_experts_per_tok,
        shared_inner=config.intermediate_size,
        dense_inner=config.intermediate_size_mlp,
        block="feed_forward",
        shared_block="shared_expert",
        stacks_transposed=True,
    )


def check_llama4(config: PreTrainedConfig) -> None:
    if (listed := len(config.no_rope_layers)) < config.num_hidden_layers:
        raise ModelError(f"no_rope_layers lists {listed} of {config.num_hidden_layers} layers")
    if unknown := set(config.layer_types) - {"chunked_attention", "full_attention"}:
        raise ModelError(f"layer_types has {min(unknown)!r}, which Llama 4 does not")
    for key in ("attention_chunk_size", "floor_scale", "intermediate_size_mlp"):
        if (size := getattr(config, key)) is not None and size < 1:
            raise ModelError(f"{key} is {size}, but must be 1 or more")
    if not math.isfinite(config.attn_scale):
        raise ModelError(f"attn_scale is {config.attn_scale}, but must be finite")


def build_llama4(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    return Llama(config, weights, _attention(config, weights.reader.device), llama4_mlp(config))


def _attention(config: PreTrainedConfig, device: torch.device) -> BuildBlock:
    size, bias = config.attention_chunk_size, config.attention_bias
    chunks = None if size is None else Window(size, slides=False)
    windows = [chunks if kind == "chunked_attention" else None for kind in config.layer_types]
    variant = Variant(windows, qkv_bias=bias, output_bias=bias)
    norms = _unit_norms(config, device) if config.use_qk_norm else None
    sharpening = Sharpening(config.floor_scale, config.attn_scale)
    with_rope = Positioning("neighbours")
    without = Positioning(None, sharpening if config.attn_temperature_tuning else None)

    def attention(layer: int, place: Weights) -> Block:
        has_rope = config.no_rope_layers[layer]  # despite the name
        own = (norms, with_rope) if has_rope else (None, without)
        return Attention(config, variant, layer, place.at("self_attn"), *own)

    return attention


def _unit_norms(config: PreTrainedConfig, device: torch.device) -> HeadNorms:
    """Weightless norms after RoPE, as norms before it: RoPE changes a length only by its gain."""
    size = Heads.from_config(config).size
    gain = Rope(config, size, device).gain
    weight = torch.full((size,), 1 / gain, dtype=torch.float32, device=device)
    return HeadNorms(weight, weight, config.rms_norm_eps / gain**2)


def llama4_mlp(config: PreTrainedConfig) -> BuildBlock:
    mixture = llama4_mixture(config)
    routing = Routing(mixture.choices, "sigmoid", normalize=False, weighs_inputs=True)

    def sparse(layer: int, place: Weights) -> Block:
        block = place.at(mixture.block)
        shared = MLP(block.at(mixture.shared_block), mixture.hidden, mixture.shared_inner)
        return SparseMLP(layer, block, mixture, routing, shared, router=block.at("router"))

    def dense(_: int, place: Weights) -> Block:
        return MLP(place.at(mixture.block), mixture.hidden, config.intermediate_size_mlp)

    return mixture.mlp(sparse, dense)
