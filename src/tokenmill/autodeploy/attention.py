"""The sites of attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tokenmill.autodeploy.dense import (
    Columns,
    Entered,
    LinearSite,
    NormSite,
    flat,
    load_stacked,
    shaped_like,
    unsplit,
)
from tokenmill.autodeploy.sites import Site
from tokenmill.config.window import Window
from tokenmill.kernels.fp8 import Activation
from tokenmill.kernels.rope_cache import PLAIN_ROPE, HeadNorms, Positioning
from tokenmill.layers.attention import Heads, PagedAttention
from tokenmill.layers.batch import Batch
from tokenmill.layers.linear import side_by_side
from tokenmill.layers.split import by_heads
from tokenmill.layers.weights import Weights

_NO_ROPE = Positioning(None)


@dataclass(frozen=True, eq=False)
class AttentionSite(Site):
    """Queries, keys and values, each [1, tokens, heads * size], that have their positions."""

    layer: int  # of the cache
    heads: Heads
    scale: float | None
    window: Window | None
    softcap: float | None
    sinks: Tensor | None

    def load(self, weights: Weights) -> nn.Module:
        return Attend(self, self.splitting(weights))

    def splitting(self, weights: Weights) -> Weights:
        """Heads that cannot be shared evenly stay whole on every rank."""
        return weights if self.heads.can_be_shared(weights.ranks.count) else unsplit(weights)

    def own_columns(self, weights: Weights) -> list[slice]:
        counts = self.heads.query, self.heads.kv, self.heads.kv
        runs = [by_heads(weights.ranks, count, self.heads.size).own for count in counts]
        return [run for run in runs if isinstance(run, slice)]

    def paged(
        self, weights: Weights, positioning: Positioning, norms: HeadNorms | None = None
    ) -> PagedAttention:
        return PagedAttention(
            weights.at(self.name),
            self.layer,
            self.heads,
            window=self.window,
            norms=norms,
            positioning=positioning,
            scale=self.scale,
            softcap=self.softcap,
            sinks=self.sinks,
        )


class Attend(nn.Module):
    """Each rank attends with its own heads, and all get the whole result."""

    def __init__(self, site: AttentionSite, weights: Weights) -> None:
        super().__init__()
        self.ranks, self._dtype = weights.ranks, weights.reader.dtype
        self._own, self.attend = site.own_columns(weights), site.paged(weights, _NO_ROPE)

    def forward(self, batch: Batch, *parts: Tensor) -> Tensor:
        own = [part[0, :, run] for part, run in zip(parts, self._own, strict=True)]
        qkv = torch.cat(own, dim=1).to(self._dtype)
        attended = self.attend.forward(qkv, None, batch, feeds=None)
        assert isinstance(attended, Tensor)
        return (attended if self.ranks.count == 1 else side_by_side(self.ranks, attended))[None]


@dataclass(frozen=True, eq=False)
class AttentionBlockSite(Site):
    """From the hidden states, and a rotation if it `rotates`, through both projections."""

    parts: Sequence[Columns]  # of queries, keys and values
    norms: tuple[NormSite, NormSite] | None
    rotates: bool
    attention: AttentionSite
    last: LinearSite

    def load(self, weights: Weights) -> nn.Module:
        return AttentionBlock(self, self.attention.splitting(weights))


class AttentionBlock(Entered):
    def __init__(self, site: AttentionBlockSite, weights: Weights) -> None:
        super().__init__()
        self.ranks, norms = weights.ranks, None
        own = zip(site.parts, site.attention.own_columns(weights), strict=True)
        self.entry = load_stacked(weights, [part.part(run) for part, run in own])
        if site.norms:
            query, key = (norm.read_weight(weights) for norm in site.norms)
            norms = HeadNorms(query, key, site.norms[0].eps)
        self.attend = site.attention.paged(weights, PLAIN_ROPE if site.rotates else _NO_ROPE, norms)
        self.last = site.last.load_last(weights)

    def forward(self, batch: Batch, x: Activation, rotation: Tensor | None = None) -> Tensor:
        attended = self.attend.forward(self.entry(flat(x)), rotation, batch, feeds=self.last)
        return shaped_like(x, self.ranks.sum(self.last.forward(attended)))
