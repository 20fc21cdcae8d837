"""The head's equations. Its row t pairs the target's features at t with token t + 1."""

import torch
from torch import Tensor, nn

from tokenmill.checkpoint.reader import CheckpointReader
from tokenmill.errors import ModelError
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces
from tokenmill.layers.attention import CacheSpec, Heads
from tokenmill.layers.batch import Batch
from tokenmill.layers.linear import Linear
from tokenmill.layers.norm import RMSNorm
from tokenmill.layers.rope import Rope
from tokenmill.layers.vocabulary import Embedding, Head, load_embedding, load_head
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.eagle3.config import HeadConfig
from tokenmill.models.llama import MLP, Attention, Variant

_INTEGERS = (torch.int64, torch.int32)


class Fusion(nn.Module):
    """[tokens, taps * the target's hidden size] -> the features, [tokens, hidden]."""

    def __init__(self, config: HeadConfig, weights: Weights) -> None:
        super().__init__()
        taps, width, hidden = len(config.taps), config.target_hidden_size, config.layer.hidden_size
        eps = config.layer.rms_norm_eps
        self.input_norm = self.fc = None
        if config.norms_taps_together:
            self.input_norm = RMSNorm(weights.at("input_norm"), taps * width, eps)
        normed_taps = range(taps if config.norms_each_tap else 0)
        self.fc_norm = nn.ModuleList(
            RMSNorm(weights.at(f"fc_norm.{tap}"), width, eps) for tap in normed_taps
        )
        if taps * width != hidden or weights.reader.has_module("fc"):
            has_bias = weights.reader.has("fc.bias", expected=False)
            self.fc = Linear.load(weights, taps * width, {"fc": hidden}, bias=has_bias)

    def forward(self, streams: Tensor) -> Tensor:
        streams = _normed(self.input_norm, streams)
        if self.fc_norm:
            parts = zip(self.fc_norm, streams.chunk(len(self.fc_norm), dim=1), strict=True)
            streams = torch.cat([norm(part, None)[0] for norm, part in parts], dim=1)
        return streams if self.fc is None else self.fc.forward(streams)


class Eagle3Head(nn.Module):
    def __init__(self, config: HeadConfig, weights: Weights, target: CausalLM) -> None:
        super().__init__()
        layer, hidden, reader = config.layer, config.layer.hidden_size, weights.reader
        place = weights.at_first_of("midlayer", "layers.0")

        def norm(place: Weights) -> RMSNorm:
            return RMSNorm(place, hidden, layer.rms_norm_eps)

        def has(name: str) -> bool:
            return reader.has(place.name(name), expected=False)

        if not reader.has(hidden_norm := place.name("hidden_norm.weight"), expected=True):
            raise ModelError(
                f"it has no {hidden_norm}, so it is no EAGLE-3 head; those of EAGLE-1 or EAGLE-2 "
                "are not supported"
            )
        # Some configs keep their target's num_hidden_layers, so the tensors decide.
        if any(map(reader.has_module, ("layers.1", "midlayer.1"))):
            raise ModelError("it has several layers, but an EAGLE-3 head has one")
        variant = Variant(
            windows=[None],
            qkv_bias=has("self_attn.q_proj.bias"),
            output_bias=has("self_attn.o_proj.bias"),
            qk_norm=has("self_attn.q_norm.weight"),
            inputs=2 * hidden,
        )
        self.config, self.ranks = config, weights.ranks
        self.fusion = Fusion(config, weights)
        self.embed_tokens = _load_embedding(config, weights, target)
        self.rope = Rope(layer, Heads.from_config(layer).size, reader.device)
        self.input_layernorm = norm(place.at("input_layernorm")) if config.norms_embedding else None
        self.hidden_norm = norm(place.at("hidden_norm"))
        self.self_attn = Attention(layer, variant, 0, place.at("self_attn"))
        self.post_attention_layernorm = norm(place.at("post_attention_layernorm"))
        self.mlp = MLP(place.at("mlp"), hidden, config.inner_size, bias=has("mlp.up_proj.bias"))
        self.norm = norm(weights.at("norm")) if config.norms_last else None
        self.lm_head, self.target_ids = _load_output(config, weights, target)

    @property
    def cache_spec(self) -> CacheSpec:
        return self.self_attn.attend.cache_spec

    def remember(
        self,
        features: Tensor,
        tokens: Tensor,
        kv: PagedKV,
        places: TokenPlaces,
        shifts: Tensor | None,
    ) -> None:
        """Cache these rows. With one layer, their keys and values need no attention."""
        rotation = self.rope(places.positions if shifts is None else places.positions + shifts)
        qkv = self.self_attn.qkv_proj(self._inputs(features, tokens)[0])
        self.self_attn.attend.remember(qkv, rotation, kv, places)

    def forward(self, features: Tensor, tokens: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """-> the features for each next row, and logits over the draft vocabulary."""
        x, residual = self._inputs(features, tokens)
        x = self.ranks.sum(self.self_attn(x, self.rope(batch.positions), batch))
        normed, stream = self.post_attention_layernorm(x, residual, feeds=self.mlp.entry)
        x = self.ranks.sum(self.mlp(normed, batch))
        if self.norm is None:
            normed = stream = x + stream
        elif self.config.feeds_back_normed:
            normed = stream = self.norm(x, stream)[0]
        else:
            normed, stream = self.norm(x, stream, feeds=self.lm_head)
        return stream, self.lm_head(normed)

    def _inputs(self, features: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Of attention, and the residual that its result joins."""
        normed = _normed(self.hidden_norm, features)
        x = torch.cat([_normed(self.input_layernorm, self.embed_tokens(tokens)), normed], dim=1)
        return x, normed if self.config.norms_residual else features


def _normed(norm: RMSNorm | None, x: Tensor) -> Tensor:
    normed: Tensor = x if norm is None else norm(x, None)[0]
    return normed


def _load_embedding(config: HeadConfig, weights: Weights, target: CausalLM) -> Embedding:
    hidden, is_alike = config.layer.hidden_size, _has_targets_width(config)
    if not weights.reader.has("embed_tokens.weight", expected=not is_alike):
        if not is_alike:
            raise ModelError(
                f"it has no embed_tokens, and its hidden size of {hidden} rules out the target's"
            )
        return target.embed_tokens
    own = load_embedding(weights, config.layer.vocab_size, hidden)
    return target.embed_tokens if own.weight.equal(target.embed_tokens.weight) else own


def _load_output(config: HeadConfig, weights: Weights, target: CausalLM) -> tuple[Head, Tensor]:
    """The output layer, and the target's id for each of its rows."""
    reader, size, whole = weights.reader, config.draft_vocab_size, config.layer.vocab_size
    ids = torch.arange(size)
    reader.pass_over("t2d")
    if isinstance(reader, CheckpointReader) and (size < whole or reader.has("d2t", expected=False)):
        ids += reader.view("d2t", (size,), _INTEGERS)
        if len(outside := ids[(ids < 0) | (ids >= whole)]):
            raise ModelError(
                f"its d2t leads to token {int(outside[0])}, but the target has {whole}; "
                "d2t must hold offsets, not ids"
            )
    has_own = reader.has("lm_head.weight", expected=True) or reader.has_module("lm_head")
    if has_own or size < whole or not _has_targets_width(config):
        head = load_head(weights, size, config.layer.hidden_size)
    else:
        head = target.lm_head
    return head, ids.to(reader.device, torch.int32)


def _has_targets_width(config: HeadConfig) -> bool:
    return bool(config.layer.hidden_size == config.target_hidden_size)
