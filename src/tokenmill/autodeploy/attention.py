"""The sites of attention, and the functions through which transformers reaches them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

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
from tokenmill.autodeploy.sites import Site, Switchboard
from tokenmill.config.window import Window
from tokenmill.errors import ModelError
from tokenmill.kernels.fp8 import Activation
from tokenmill.kernels.rope_cache import PLAIN_ROPE, HeadNorms, Positioning
from tokenmill.layers.attention import Heads, PagedAttention
from tokenmill.layers.batch import Batch
from tokenmill.layers.linear import side_by_side
from tokenmill.layers.split import by_heads
from tokenmill.layers.weights import Weights

IMPLEMENTATION = "tokenmill"
_NO_ROPE = Positioning(None)
# Arguments that models pass along, and that change nothing about attention.
_IDLE = ("dropout", "position_ids", "cache_position", "use_cache", "is_causal", "return_dict")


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
        heads, ranks = self.heads, weights.ranks.count
        is_uneven = heads.query % ranks or (heads.kv % ranks and ranks % heads.kv)
        return unsplit(weights) if is_uneven else weights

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


class _NotATensorError(ModelError, AttributeError):
    pass


@dataclass(frozen=True)
class _Mask:
    """Stands for a mask. The model hands each layer its own, so no config need be understood."""

    window: Window | None

    def _refuse(self, *_: object) -> NoReturn:
        raise _NotATensorError("it uses its attention mask outside the attention interface")

    __add__ = __radd__ = __getitem__ = __invert__ = __getattr__ = _refuse


def _make_mask(config: PreTrainedConfig, local_size: int | None = None, **given: Any) -> _Mask:
    if given.get("use_vmap"):
        raise ModelError("it adds a pattern of its own to the attention mask")
    is_chunked = getattr(config, "attention_chunk_size", None) == local_size
    return _Mask(Window(local_size, slides=not is_chunked) if local_size else None)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Each [1, heads, tokens, size] -> [1, tokens, heads, size]."""
    _check_plain(module, attention_mask, others)
    name, board = module.tokenmill_site
    assert isinstance(board, Switchboard)
    value_size = value.shape[3]
    heads = Heads.checked(query.shape[1], key.shape[1], max(key.shape[3], value_size))
    if isinstance(attention_mask, _Mask):
        window = attention_mask.window
    else:
        window = Window(sliding_window) if sliding_window else None
    scale = float(key.shape[3] ** -0.5 if scaling is None else scaling)
    layer, board.attention_calls = board.attention_calls, board.attention_calls + 1
    site = AttentionSite(name, layer, heads, scale, window, softcap, s_aux)
    parts = [_padded(each, heads.size).transpose(1, 2).flatten(2) for each in (query, key, value)]
    attended = board.call(site, parts, heads.query * heads.size, key=layer).to(value.dtype)
    attended = attended.unflatten(2, (heads.query, heads.size))
    return attended if value_size == heads.size else attended[..., :value_size].contiguous(), None


def _check_plain(module: nn.Module, mask: object, others: dict[str, Any]) -> None:
    if not getattr(module, "is_causal", True) or others.get("is_causal") is False:
        raise ModelError("its attention is not causal")
    if mask is not None and not isinstance(mask, _Mask):
        raise ModelError("it makes an attention mask of its own")
    for name, value in others.items():
        is_idle = name in _IDLE or name.startswith("output_") or value is None or value is False
        if not is_idle:
            raise ModelError(f"its attention takes the unknown argument {name}")


def _padded(heads: Tensor, size: int) -> Tensor:
    """A cache has keys and values of one size."""
    return heads if heads.shape[3] == size else F.pad(heads, (0, size - heads.shape[3]))


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)
