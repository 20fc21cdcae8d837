"""Llama 2 and 3, and the blocks that its close relatives share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedConfig

from tokenmill.config.window import Window
from tokenmill.errors import ModelError
from tokenmill.kernels.fp8 import Activation
from tokenmill.kernels.rope_cache import PLAIN_ROPE, HeadNorms, Positioning
from tokenmill.layers.attention import Heads, PagedAttention
from tokenmill.layers.batch import NORMED, Batch
from tokenmill.layers.linear import Linear, load_mlp
from tokenmill.layers.norm import RMSNorm
from tokenmill.layers.rope import Rope
from tokenmill.layers.split import by_heads
from tokenmill.layers.vocabulary import load_vocabulary
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM


@dataclass(frozen=True)
class Variant:
    """Where a family's attention departs from plain Llama's."""

    windows: Sequence[Window | None]  # by layer
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    scale: float | None = None  # of the scores; by default, one over the root of the head size
    inputs: int | None = None  # by default, the hidden size


class Block(nn.Module, ABC):
    """Half of a decoder layer, [tokens, hidden] -> this rank's share of [tokens, hidden].

    Attention has `forward(x, rotation, batch)`, and an MLP has `forward(x, batch)`.
    """

    @property
    @abstractmethod
    def entry(self) -> Linear | None:
        """What the norm before this block `feeds`. With None, the block's input is plain."""


class Attention(Block):
    def __init__(
        self,
        config: PreTrainedConfig,
        variant: Variant,
        layer: int,
        weights: Weights,
        norms: HeadNorms | None = None,  # unless the variant has stored ones
        positioning: Positioning = PLAIN_ROPE,
    ) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, Heads.from_config(config)
        query, kv = (by_heads(weights.ranks, n, heads.size) for n in (heads.query, heads.kv))
        parts = {"q_proj": query, "k_proj": kv, "v_proj": kv}
        if variant.qk_norm:
            norms = HeadNorms(
                query=weights.read("q_norm.weight", heads.size),
                key=weights.read("k_norm.weight", heads.size),
                eps=config.rms_norm_eps,
            )
        self.qkv_proj = Linear.load(weights, variant.inputs or hidden, parts, bias=variant.qkv_bias)
        self.attend = PagedAttention(
            weights,
            layer,
            heads,
            window=variant.windows[layer],
            norms=norms,
            positioning=positioning,
            scale=variant.scale,
        )
        self.o_proj = Linear.load_last(
            weights, query.total, "o_proj", hidden, bias=variant.output_bias
        )

    @property
    def entry(self) -> Linear:
        return self.qkv_proj

    def forward(self, x: Activation, rotation: Tensor, batch: Batch) -> Tensor:
        attended = self.attend.forward(self.qkv_proj(x), rotation, batch, feeds=self.o_proj)
        return self.o_proj.forward(attended)


class MLP(Block):
    def __init__(self, weights: Weights, hidden: int, inner: int, *, bias: bool = False) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = load_mlp(weights, hidden, inner, bias=bias)

    @property
    def entry(self) -> Linear:
        return self.gate_up_proj

    def forward(self, x: Activation, batch: Batch) -> Tensor:
        return self.down_proj.forward(self.gate_up_proj.swiglu(x, feeds=self.down_proj))


# From a layer's number and its place in the checkpoint, such as `model.layers.3`.
BuildBlock = Callable[[int, Weights], Block]


class DecoderLayer(nn.Module):
    def __init__(
        self, config: PreTrainedConfig, layer: int, weights: Weights, attention: Block, mlp: Block
    ) -> None:
        super().__init__()
        self.layer = layer
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(weights.at("input_layernorm"), hidden, eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(weights.at("post_attention_layernorm"), hidden, eps)
        self.mlp = mlp
        self.ranks = weights.ranks

    def forward(
        self, x: Tensor, residual: Tensor | None, rotation: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Each block's output joins the residual stream in the norm that follows it."""
        normed, stream = self.input_layernorm(x, residual, feeds=self.self_attn.entry)
        batch.taps.offer(self.layer, stream)
        x = self.ranks.sum(self.self_attn(normed, rotation, batch))
        normed, stream = self.post_attention_layernorm(x, stream, feeds=self.mlp.entry)
        return self.ranks.sum(self.mlp(normed, batch)), stream


class Llama(CausalLM):
    def __init__(
        self,
        config: PreTrainedConfig,
        weights: Weights,
        attention: BuildBlock,
        mlp: BuildBlock,
        *,
        rope_size: int | None = None,  # by default, that of a head
    ) -> None:
        super().__init__()
        body, hidden = weights.at(weights.body), config.hidden_size
        self.embed_tokens, self.lm_head = load_vocabulary(
            weights, config.vocab_size, hidden, tied=config.tie_word_embeddings
        )
        self.rope = Rope(config, rope_size or Heads.from_config(config).size, weights.reader.device)
        places = [body.at(f"layers.{layer}") for layer in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(
            DecoderLayer(config, layer, place, attention(layer, place), mlp(layer, place))
            for layer, place in enumerate(places)
        )
        self.norm = RMSNorm(body.at("norm"), hidden, config.rms_norm_eps)

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        rotation = self.rope(batch.positions)
        x, residual = embeddings, None
        for layer in self.layers:
            x, residual = layer(x, residual, rotation, batch)
        hidden, stream = self.norm(x, residual)
        assert isinstance(hidden, Tensor)
        batch.taps.offer(len(self.layers), stream)
        batch.taps.offer(NORMED, hidden)
        return hidden


def llama_attention(config: PreTrainedConfig, variant: Variant) -> BuildBlock:
    return lambda layer, weights: Attention(config, variant, layer, weights.at("self_attn"))


def dense_mlp(config: PreTrainedConfig, *, bias: bool = False) -> BuildBlock:
    hidden, inner = config.hidden_size, config.intermediate_size
    return lambda _, weights: MLP(weights.at("mlp"), hidden, inner, bias=bias)


def build_llama(config: PreTrainedConfig, weights: Weights) -> CausalLM:
    bias = config.attention_bias
    variant = Variant([None] * config.num_hidden_layers, qkv_bias=bias, output_bias=bias)
    mlp = dense_mlp(config, bias=config.mlp_bias)
    return Llama(config, weights, llama_attention(config, variant), mlp)


def layer_windows(config: PreTrainedConfig) -> list[Window | None]:
    """For the families with a sliding window: on every layer, unless the config lists them."""
    window = config.sliding_window
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if "sliding_attention" in kinds and window is not None and window < 1:
        raise ModelError(f"sliding_window is {window}: it must be positive, or null for none")
    return [Window(window) if window and kind == "sliding_attention" else None for kind in kinds]
