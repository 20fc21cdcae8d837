"""Paged attention in PyTorch: the specification of both kernels, and the CPU path."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.attention.in_place import InPlaceLookup
from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces

# Per batch of decodes. Gathered keys and values should stay in the processor's cache.
GATHERED_POSITIONS = 2048
IN_PLACE_POSITIONS = 16_384
SCORES_AT_ONCE = 1 << 22  # where they must be written out

Attend = Callable[[Tensor, PagedKV, Scoring], Tensor]  # queries [tokens, heads, head size]


def paged_attention_reference(
    query: Tensor, kv: PagedKV, places: TokenPlaces, scoring: Scoring
) -> Tensor:
    """[tokens, heads, head size] -> float32 [tokens, heads * head size]."""
    query = query.float()
    out = query.new_zeros(query.shape)
    for tokens, attend in places.once_per_table(_plan, kv, query.shape[1] // kv.kv_heads):
        queries = query.index_select(0, tokens)
        out.index_copy_(0, tokens, attend(queries, kv, scoring).reshape(queries.shape))
    return out.flatten(1)


def _attend_gathered(
    slots: Tensor, mask: Tensor, queries: Tensor, kv: PagedKV, scoring: Scoring
) -> Tensor:
    """slots [sequences, kv heads, keys]; mask [sequences, 1, new tokens, keys]."""
    keys = _gather(kv.keys, slots, kv.key_scale, kv.key_token_scales)
    values = _gather(kv.values, slots, kv.value_scale, kv.value_token_scales)
    by_head = queries.view(len(slots), -1, *queries.shape[1:]).transpose(1, 2)
    if scoring.is_plain:
        return F.scaled_dot_product_attention(
            by_head, keys, values, mask, scale=scoring.scale, enable_gqa=True
        ).transpose(1, 2)
    tokens = max(1, SCORES_AT_ONCE // (by_head.shape[:2].numel() * keys.shape[2]))
    parts = zip(by_head.split(tokens, dim=2), mask.split(tokens, dim=2), strict=True)
    out = [_attend_by_scores(*part, keys, values, scoring) for part in parts]
    return torch.cat(out, dim=2).transpose(1, 2)


def _attend_by_scores(
    queries: Tensor, mask: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
) -> Tensor:
    """All [sequences, heads, tokens or keys, head size]. Torch's own has no cap and no sinks."""
    by_kv_head = queries.reshape(*keys.shape[:2], -1, queries.shape[3])
    scores = (by_kv_head * scoring.scale @ keys.mT).view(*queries.shape[:3], -1)
    weights = scoring.softmax(scoring.capped(scores) + mask)
    return (weights.reshape(*by_kv_head.shape[:3], -1) @ values).view(queries.shape)


def _gather(cache: Tensor, slots: Tensor, scale: float, token_scales: Tensor | None) -> Tensor:
    stored = F.embedding(slots, cache.flatten(0, 2)).float()
    if token_scales is not None:
        return stored * token_scales.view(-1, 1)[slots]
    return stored if scale == 1 else stored * scale


def _attend_in_place(
    lookup: InPlaceLookup, queries: Tensor, kv: PagedKV, scoring: Scoring
) -> Tensor:
    keys, values = kv.keys.flatten(0, 2), kv.values.flatten(0, 2)
    return lookup.attend(queries, keys, values, scoring)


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
