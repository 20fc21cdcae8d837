"""Llama 2 and 3, and the blocks that its close relatives share."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedConfig

from tokenmill.errors import ModelError
from tokenmill.kernels.fp8 import Activation
from tokenmill.kernels.rope_cache import HeadNorms
from tokenmill.layers.attention import Heads, PagedAttention
from tokenmill.layers.batch import Batch
from tokenmill.layers.linear import Linear
from tokenmill.layers.norm import RMSNorm
from tokenmill.layers.rope import Rope
from tokenmill.layers.vocabulary import load_vocabulary
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM


@dataclass(frozen=True)
class Variant:
    """Where a family departs from plain Llama."""

    windows: Sequence[int | None]  # by layer
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


class Attention(nn.Module):
    def __init__(
        self, config: PreTrainedConfig, variant: Variant, layer: int, weights: Weights
    ) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, Heads.from_config(config)
        query, kv = heads.query * heads.size, heads.kv * heads.size
        parts = {"q_proj": query, "k_proj": kv, "v_proj": kv}
        norms = None
        if variant.qk_norm:
            norms = HeadNorms(
                query=weights.read("q_norm.weight", heads.size),
                key=weights.read("k_norm.weight", heads.size),
                eps=config.rms_norm_eps,
            )
        self.qkv_proj = Linear.load(weights, hidden, parts, bias=variant.qkv_bias)
        self.attend = PagedAttention(
            weights, layer, heads, window=variant.windows[layer], norms=norms
        )
        self.o_proj = Linear.load(weights, query, {"o_proj": hidden}, bias=variant.output_bias)

    def forward(self, x: Activation, rotation: Tensor, batch: Batch) -> Tensor:
        attended = self.attend.forward(self.qkv_proj(x), rotation, batch, feeds=self.o_proj)
        return self.o_proj.forward(attended)


class MLP(nn.Module):
    def __init__(self, config: PreTrainedConfig, variant: Variant, weights: Weights) -> None:
        super().__init__()
        hidden, inner, bias = config.hidden_size, config.intermediate_size, variant.mlp_bias
        parts = {"gate_proj": inner, "up_proj": inner}
        self.gate_up_proj = Linear.load(weights, hidden, parts, bias=bias)
        self.down_proj = Linear.load(weights, inner, {"down_proj": hidden}, bias=bias)

    def forward(self, x: Activation) -> Tensor:
        return self.down_proj.forward(self.gate_up_proj.swiglu(x, feeds=self.down_proj))


class DecoderLayer(nn.Module):
    def __init__(
        self, config: PreTrainedConfig, variant: Variant, layer: int, weights: Weights
    ) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(weights.at("input_layernorm"), hidden, eps)
        self.self_attn = Attention(config, variant, layer, weights.at("self_attn"))
        self.post_attention_layernorm = RMSNorm(weights.at("post_attention_layernorm"), hidden, eps)
        self.mlp = MLP(config, variant, weights.at("mlp"))

    def forward(
        self, x: Tensor, residual: Tensor | None, rotation: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Each block's output joins the residual stream in the norm that follows it."""
        normed, stream = self.input_layernorm(x, residual, feeds=self.self_attn.qkv_proj)
        x = self.self_attn(normed, rotation, batch)
        normed, stream = self.post_attention_layernorm(x, stream, feeds=self.mlp.gate_up_proj)
        return self.mlp(normed), stream


class Llama(CausalLM):
    def __init__(self, config: PreTrainedConfig, variant: Variant, weights: Weights) -> None:
        super().__init__()
        body, hidden = weights.at("model"), config.hidden_size
        self.embed_tokens, self.lm_head = load_vocabulary(
            weights, config.vocab_size, hidden, tied=config.tie_word_embeddings
        )
        self.rope = Rope(config, Heads.from_config(config).size, weights.reader.device)
        self.layers = nn.ModuleList(
            DecoderLayer(config, variant, layer, body.at(f"layers.{layer}"))
            for layer in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(body.at("norm"), hidden, config.rms_norm_eps)

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        rotation = self.rope(batch.positions)
        x, residual = embeddings, None
        for layer in self.layers:
            x, residual = layer(x, residual, rotation, batch)
        hidden: Tensor = self.norm(x, residual)[0]
        return hidden


def build_llama(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    variant = Variant(
        windows=[None] * config.num_hidden_layers,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
    return Llama(config, variant, weights)


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """For the families with a sliding window: on every layer, unless the config lists them."""
    window = config.sliding_window
    if window is not None and window < 1:
        raise ModelError(f"sliding_window is {window}: it must be positive, or null for none")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]
