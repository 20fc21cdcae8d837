"""Paged attention in PyTorch: the specification of both kernels, and the CPU path."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.attention.in_place import InPlaceLookup
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces

# Per batch of decodes. Gathered keys and values should stay in the processor's cache.
GATHERED_POSITIONS = 2048
IN_PLACE_POSITIONS = 16_384

Attend = Callable[[Tensor, PagedKV, float], Tensor]  # queries [tokens, heads, head size]


def paged_attention_reference(
    query: Tensor, kv: PagedKV, places: TokenPlaces, scale: float
) -> Tensor:
    """[tokens, heads, head size] -> float32 [tokens, heads * head size]."""
    query = query.float()
    out = query.new_zeros(query.shape)
    for tokens, attend in places.once_per_table(_plan, kv, query.shape[1] // kv.kv_heads):
        queries = query.index_select(0, tokens)
        out.index_copy_(0, tokens, attend(queries, kv, scale).reshape(queries.shape))
    return out.flatten(1)


def _attend_gathered(
    slots: Tensor, mask: Tensor, queries: Tensor, kv: PagedKV, scale: float
) -> Tensor:
    """slots [sequences, kv heads, keys]; mask [sequences, 1, new tokens, keys]."""
    keys = _gather(kv.keys, slots, kv.key_scale, kv.key_token_scales)
    values = _gather(kv.values, slots, kv.value_scale, kv.value_token_scales)
    by_head = queries.view(len(slots), -1, *queries.shape[1:]).transpose(1, 2)
    out = F.scaled_dot_product_attention(by_head, keys, values, mask, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)


def _gather(cache: Tensor, slots: Tensor, scale: float, token_scales: Tensor | None) -> Tensor:
    stored = F.embedding(slots, cache.flatten(0, 2)).float()
    if token_scales is not None:
        return stored * token_scales.view(-1, 1)[slots]
    return stored if scale == 1 else stored * scale


def _attend_in_place(lookup: InPlaceLookup, queries: Tensor, kv: PagedKV, scale: float) -> Tensor:
    keys, values = kv.keys.flatten(0, 2), kv.values.flatten(0, 2)
    return lookup.attend(queries.flatten(0, 1), keys, values, scale)


def _plan(kv: PagedKV, places: TokenPlaces, group: int) -> list[tuple[Tensor, Attend]]:
    """Batches of tokens, each with the way to attend for it."""
    in_place = kv.keys.is_cpu and kv.keys.dtype == torch.float32
    limit = IN_PLACE_POSITIONS if in_place else GATHERED_POSITIONS
    plan: list[tuple[Tensor, Attend]] = []
    for batch in _batches(places.rows.tolist(), places.positions.tolist(), limit):
        tokens = torch.tensor(batch, device=kv.keys.device)
        slots, visible = _visible_slots(kv, places.rows[tokens[:, :1]], places.positions[tokens])
        if in_place and tokens.shape[1] == 1:
            lookup = InPlaceLookup(slots, visible[:, 0], group, kv.keys.shape[:3].numel())
            plan.append((tokens.flatten(), partial(_attend_in_place, lookup)))
        else:
            mask = visible[:, None].float().log()  # 0 or minus infinity
            plan.append((tokens.flatten(), partial(_attend_gathered, slots, mask)))
    return plan


def _visible_slots(kv: PagedKV, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """[sequences, new tokens] -> slots [sequences, kv heads, keys], and which token sees which."""
    last = positions[:, -1:]
    firsts = kv.window.first_seen(positions) if kv.window else torch.zeros_like(positions)
    first = firsts[:, :1]
    key_positions = first + torch.arange(int((last - first).max()) + 1, device=positions.device)
    keys = key_positions[:, None, :]
    visible = (keys >= firsts[:, :, None]) & (keys <= positions[:, :, None])
    # A shorter sequence rereads its last slot: unwritten ones may hold NaN, which no mask hides.
    return kv.slots(rows, key_positions.minimum(last)), visible


def _batches(rows: list[int], positions: list[int], limit: int) -> Iterator[list[list[int]]]:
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
        count = max(1, limit // (positions[decodes[0][0]] + 1))
        yield decodes[:count]
        decodes = decodes[count:]
