"""Paged attention in PyTorch: the specification of both kernels, and the CPU path."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces

GATHERED_POSITIONS = 2048  # per batch of decodes: its keys and values stay in the processor's cache


def paged_attention_reference(
    query: Tensor, kv: PagedKV, places: TokenPlaces, scale: float
) -> Tensor:
    """[tokens, heads, head size] -> float32 [tokens, heads * head size]."""
    out = query.new_zeros(query.shape, dtype=torch.float32)
    for batch in _batches(places.rows.tolist(), places.positions.tolist()):
        tokens = torch.tensor(batch, device=query.device)
        rows, positions = places.rows[tokens[:, :1]], places.positions[tokens]
        out[tokens] = _attend(query[tokens].float(), kv, rows, positions, scale)
    return out.flatten(1)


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


def _attend(query: Tensor, kv: PagedKV, rows: Tensor, positions: Tensor, scale: float) -> Tensor:
    """query [sequences, tokens, heads, head size], rows [sequences, 1], positions [..., tokens]."""
    last = positions[:, -1:]
    first = (positions[:, :1] - kv.window + 1).clamp_min(0) if kv.window else torch.zeros_like(last)
    key_positions = first + torch.arange(int((last - first).max()) + 1, device=query.device)
    distance = positions[:, :, None] - key_positions[:, None, :]
    visible = (distance >= 0) & (distance < kv.window) if kv.window else distance >= 0
    # A shorter sequence rereads its last slot: unwritten ones may hold NaN, which no mask hides.
    slots = kv.slots(rows, key_positions.minimum(last))
    keys = _gather(kv.keys, slots, kv.key_token_scales)
    values = _gather(kv.values, slots, kv.value_token_scales)
    out = F.scaled_dot_product_attention(
        query.transpose(1, 2),
        keys,
        values,
        attn_mask=visible[:, None],
        scale=scale * kv.key_scale,
        enable_gqa=True,
    )
    return out.transpose(1, 2) * kv.value_scale


def _gather(cache: Tensor, slots: Tensor, token_scales: Tensor | None) -> Tensor:
    stored = cache.flatten(0, 2).index_select(0, slots.flatten()).unflatten(0, slots.shape).float()
    return stored if token_scales is None else stored * token_scales.view(-1, 1)[slots]
