"""Paged attention in PyTorch: the specification of both kernels, and the CPU path."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces

GATHERED_POSITIONS = 2048  # per batch of decodes: its keys and values stay in the processor's cache


class _Lookup(NamedTuple):
    """What a few sequences, with equally many new tokens each, attend to."""

    tokens: Tensor  # [sequences * new tokens]
    slots: Tensor  # [sequences, kv heads, keys]
    mask: Tensor  # [sequences, 1, new tokens, keys]: 0 or minus infinity


def paged_attention_reference(
    query: Tensor, kv: PagedKV, places: TokenPlaces, scale: float
) -> Tensor:
    """[tokens, heads, head size] -> float32 [tokens, heads * head size]."""
    grouped = query.float().view(len(query), kv.kv_heads, -1, kv.head_size)
    out = grouped.new_zeros(grouped.shape)
    for tokens, slots, mask in places.once_per_table(_plan_lookups, kv):
        keys = _gather(kv.keys, slots, kv.key_scale, kv.key_token_scales)
        values = _gather(kv.values, slots, kv.value_scale, kv.value_token_scales)
        queries = grouped.index_select(0, tokens)
        if len(tokens) == len(
            slots
        ):  # decodes: a group's heads stand in for tokens, and share reads
            attended = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        else:
            heads = queries.flatten(1, 2).transpose(0, 1)[None]
            attended = F.scaled_dot_product_attention(
                heads, keys, values, mask, scale=scale, enable_gqa=True
            )[0].transpose(0, 1)
        out.index_copy_(0, tokens, attended.reshape(queries.shape))
    return out.flatten(1)


def _gather(cache: Tensor, slots: Tensor, scale: float, token_scales: Tensor | None) -> Tensor:
    stored = F.embedding(slots, cache.flatten(0, 2)).float()
    if token_scales is not None:
        return stored * token_scales.view(-1, 1)[slots]
    return stored if scale == 1 else stored * scale


def _plan_lookups(kv: PagedKV, places: TokenPlaces) -> list[_Lookup]:
    batches = _batches(places.rows.tolist(), places.positions.tolist())
    return [_lookup(places.rows.new_tensor(batch).long(), kv, places) for batch in batches]


def _lookup(tokens: Tensor, kv: PagedKV, places: TokenPlaces) -> _Lookup:
    positions = places.positions[tokens]
    last = positions[:, -1:]
    first = (positions[:, :1] - kv.window + 1).clamp_min(0) if kv.window else torch.zeros_like(last)
    key_positions = first + torch.arange(int((last - first).max()) + 1, device=tokens.device)
    distance = positions[:, None, :, None] - key_positions[:, None, None, :]
    visible = (distance >= 0) & (distance < kv.window) if kv.window else distance >= 0
    # A shorter sequence rereads its last slot: unwritten ones may hold NaN, which no mask hides.
    slots = kv.slots(places.rows[tokens[:, :1]], key_positions.minimum(last))
    return _Lookup(tokens.flatten(), slots, torch.where(visible, 0.0, -torch.inf))


def _batches(rows: list[int], positions: list[int]) -> Iterator[list[list[int]]]:
    """Token indices, [sequences][tokens]: each chunk alone, decodes of like length together."""
    decodes = []
    for row, run in groupby(range(len(rows)), key=rows.__getitem__):
        tokens = list(run)
        if row < 0:
            continue
        if len(tokens) == 1:
            decodes.append(tokens)
        else:
            yield [tokens]
    decodes.sort(key=lambda tokens: -positions[tokens[0]])
    while decodes:
        count = max(1, GATHERED_POSITIONS // (positions[decodes[0][0]] + 1))
        yield decodes[:count]
        decodes = decodes[count:]
