"""Attention over the paged cache, and what each layer asks of that cache."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tokenmill.config.window import Window
from tokenmill.errors import ModelError
from tokenmill.kernels.attention import paged_attention
from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.attention.work import AttentionWork
from tokenmill.kernels.fp8 import FP8, Activation
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces
from tokenmill.kernels.rope_cache import PLAIN_ROPE, HeadNorms, Positioning, rope_and_cache
from tokenmill.layers.batch import Batch
from tokenmill.layers.linear import Linear
from tokenmill.layers.split import can_share_heads, own_heads
from tokenmill.layers.weights import Weights
from tokenmill.parallel.ranks import Ranks
from tokenmill.quant.kv_scales import read_kv_scales


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    size: int

    @classmethod
    def from_config(cls, config: PreTrainedConfig) -> Self:
        query = config.num_attention_heads
        kv = config.num_key_value_heads or query
        size = getattr(config, "head_dim", None) or config.hidden_size // query
        return cls.checked(query, kv, size)

    @classmethod
    def checked(cls, query: int, kv: int, size: int) -> Self:
        if query % kv or size % 2 or size > 256:
            raise ModelError(
                f"{query} query heads on {kv} KV heads of size {size} are not supported: the "
                "second number must divide the first, and the size be even and at most 256"
            )
        return cls(query, kv, size)

    def can_be_shared(self, ranks: int) -> bool:
        suits_queries = can_share_heads(self.query, ranks)
        return suits_queries and can_share_heads(self.kv, ranks, can_repeat=True)

    def own(self, ranks: Ranks) -> Self:
        query, kv = (len(own_heads(ranks, count)) for count in (self.query, self.kv))
        return type(self)(query, kv, self.size)


@dataclass(frozen=True)
class CacheSpec:
    heads: Heads
    dtype: torch.dtype
    window: Window | None
    fixed_scales: tuple[float, float] | None  # of FP8 keys and values

    @property
    def has_token_scales(self) -> bool:
        """Without calibration no fixed scale is safe: some models' keys are far beyond 448."""
        return self.dtype == FP8 and self.fixed_scales is None

    @property
    def sizes(self) -> tuple[int, int]:
        """Of a key and of a value."""
        return self.heads.size, self.heads.size

    @property
    def scaled_by_token(self) -> tuple[bool, bool]:
        """Whether a key has a scale of its own, and whether a value has."""
        return self.has_token_scales, self.has_token_scales

    @property
    def bytes_per_token(self) -> int:
        per_head = sum(self.sizes) * self.dtype.itemsize + 4 * sum(self.scaled_by_token)
        return self.heads.kv * per_head

    @property
    def flops_per_pair(self) -> int:
        """Of a token and a position that it attends to."""
        return 4 * self.heads.query * self.heads.size


def _own_sinks(weights: Weights, heads: Heads, sinks: Tensor) -> Tensor:
    if sinks.shape != (heads.query,):
        raise ModelError(
            f"{heads.query} query heads need one attention sink each, but the sinks have the "
            f"shape {list(sinks.shape)}"
        )
    own = own_heads(weights.ranks, heads.query)
    # A slice may be misaligned, and Triton would compile another kernel for it.
    return sinks.detach()[own.start : own.stop].to(weights.reader.device, torch.float32, copy=True)


class PagedAttention(nn.Module):
    """Given all the heads, it attends with and caches those of this rank.

    `softcap` and `sinks`, one for each of all the query heads, are as in `Scoring`.
    """

    def __init__(
        self,
        weights: Weights,
        layer: int,
        heads: Heads,
        *,
        window: Window | None = None,
        norms: HeadNorms | None = None,
        positioning: Positioning = PLAIN_ROPE,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.layer = layer
        self.norms, self.positioning = norms, positioning
        if softcap is not None and not 0 < softcap < math.inf:
            raise ModelError(f"the soft cap on attention scores must be above 0, not {softcap}")
        self.scoring = Scoring(
            heads.size**-0.5 if scale is None else scale,
            softcap,
            None if sinks is None else _own_sinks(weights, heads, sinks),
        )
        scales = read_kv_scales(weights.reader, weights.quantization, weights.prefix, heads.kv)
        own = heads.own(weights.ranks)
        if weights.quantization.kv_cache == "fp8":
            self.cache_spec = CacheSpec(own, FP8, window, scales)
        else:
            self.cache_spec = CacheSpec(own, weights.reader.dtype, window, None)

    def forward(
        self, qkv: Tensor, rotation: Tensor | None, batch: Batch, *, feeds: Linear | None
    ) -> Activation:
        """Norm, rotate, cache and attend: [tokens, q + k + v] -> [tokens, heads * head size]."""
        assert isinstance(batch.work, AttentionWork)
        kv = batch.caches[self.layer]
        query = self.remember(qkv, rotation, kv, batch.places)
        wanted = None if feeds is None else feeds.wanted_input
        return paged_attention(query, kv, batch.places, batch.work, self.scoring, wanted)

    def remember(
        self, qkv: Tensor, rotation: Tensor | None, kv: PagedKV, places: TokenPlaces
    ) -> Tensor:
        """All but attend -> the queries."""
        return rope_and_cache(qkv, rotation, kv, places, self.norms, self.positioning)
