"""Attention on the latents themselves, for decodes and short chunks.

With the keys' projection absorbed into the queries, all heads share one key, the latent and the
rotated key side by side, and one value, the latent again.
"""

from __future__ import annotations

import math
from itertools import groupby

import torch
from torch import Tensor

from tokenmill.kernels.cache_tiles import load_pieces, load_slots
from tokenmill.kernels.e4m3 import kernel_view, to_float16, widen
from tokenmill.kernels.latent.hopper.short import _short_attention_kernel
from tokenmill.kernels.latent.hopper.tall import _tall_attention_kernel
from tokenmill.kernels.latent.merge import merge_parts
from tokenmill.kernels.latent.parts import PART_KEYS, PART_TOKENS, attend_part, read_cache
from tokenmill.kernels.latent.shares import AbsorbedWork, read_item
from tokenmill.kernels.latent.widths import block_for
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces


def absorbed_attention_reference(
    query: Tensor, rotated: Tensor, kv: PagedKV, places: TokenPlaces, scale: float
) -> Tensor:
    out = torch.zeros_like(query)
    for tokens, row, position in places.once_per_table(_runs, kv, len(query)):
        absorbed, turned = (each[tokens].float().transpose(0, 1) for each in (query, rotated))
        length, part = position + tokens.stop - tokens.start, None
        for start in range(0, length, PART_KEYS):
            latents, keys = read_cache(kv, row, start, min(start + PART_KEYS, length))
            scores = absorbed @ latents.T + turned @ keys.T
            part = attend_part(scores, latents, position - start, scale).merge(part)
        assert part is not None
        out[tokens] = part.out.transpose(0, 1)
    return out


def _runs(_: PagedKV, places: TokenPlaces, count: int) -> list[tuple[slice, int, int]]:
    """Of the first `count` tokens: neighbours of one sequence, its row, and where they begin."""
    rows, positions = places.rows[:count].tolist(), places.positions[:count].tolist()
    runs = []
    for (row, _block), run in groupby(range(count), lambda t: (rows[t], t // PART_TOKENS)):
        tokens = list(run)
        if row >= 0:
            runs.append((slice(tokens[0], tokens[-1] + 1), row, positions[tokens[0]]))
    return runs


@kernel()
def _attend_latents(
    query: Block,
    rotated: Block,
    positions: Block,
    start: Block,
    stop: Block,
    pages_ptr: Pointer,
    latents_ptr: Pointer,
    keys_ptr: Pointer,
    key_scales_ptr: Pointer,
    score_scale: Block,
    latent_scale: Block,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> Block:
    """Each pair's attention to those of keys start..stop that are not past its position.

    Returns float32 [pairs, rank] and log2 of the denominators [pairs]: zero and very low for a
    pair that sees no key. `start` is a multiple of BLOCK_N, and no other slot is loaded.
    """
    BLOCK_RANK: tl.constexpr = query.shape[1]
    PAIRED: tl.constexpr = latents_ptr.dtype.element_ty.primitive_bitwidth == 8
    if PAIRED:
        if query.dtype == tl.bfloat16:
            query, rotated = to_float16(query), to_float16(rotated)
        query = query.reshape(query.shape[0], BLOCK_RANK // 2, 2).split()
        totals: Block = (tl.zeros(query[0].shape, tl.float32), tl.zeros(query[1].shape, tl.float32))
    else:
        query, totals = (query,), (tl.zeros(query.shape, tl.float32),)
    largest = tl.full(positions.shape, -1e30, tl.float32)
    denominators = tl.zeros((positions.shape[0], BLOCK_N), tl.float32)
    last_seen = tl.minimum(positions, stop - 1)[:, None]
    for tile in tl.range(start // BLOCK_N, tl.cdiv(stop, BLOCK_N), num_stages=STAGES):
        key_positions = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        live = key_positions < stop
        if PAGE_SIZE % BLOCK_N == 0:
            pages = tl.load(pages_ptr + tile * BLOCK_N // PAGE_SIZE).to(tl.int64)
        else:
            pages = tl.load(pages_ptr + key_positions // PAGE_SIZE, mask=live, other=0).to(tl.int64)
        slots = pages * PAGE_SIZE + key_positions % PAGE_SIZE
        latents = load_pieces(latents_ptr, slots, live, rotated.dtype, RANK, BLOCK_RANK, PAIRED)
        keys = load_slots(keys_ptr, slots, live, ROPE, rotated.shape[1])

        scores = tl.dot(rotated, widen(keys, rotated.dtype).T, input_precision="ieee")
        if key_scales_ptr is not None:
            scores *= tl.load(key_scales_ptr + slots, mask=live, other=0.0)[None, :]
        for piece in tl.static_range(len(query)):
            product = tl.dot(query[piece], latents[piece].T, input_precision="ieee")
            scores = tl.fma(product, latent_scale, scores)
        scores = tl.where(key_positions[None, :] <= last_seen, scores * score_scale, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_largest[:, None])
        largest, fade = new_largest, tl.exp2(largest - new_largest)[:, None]
        denominators = denominators * fade + weights
        added: Block = ()
        for piece in tl.static_range(len(query)):
            # Added outside the tensor cores, in which a long sum would drift low.
            product = tl.dot(weights.to(rotated.dtype), latents[piece], input_precision="ieee")
            added += (tl.fma(totals[piece], fade, product),)
        totals = added
    total = tl.interleave(totals[0], totals[1]) if PAIRED else totals[0]
    denominator = tl.maximum(tl.sum(denominators, axis=1), 1e-30)
    return total * (latent_scale / denominator)[:, None], largest + tl.log2(denominator)


@kernel("table_stride")
def _absorbed_attention_kernel(
    query_ptr: Pointer,
    rotated_ptr: Pointer,
    out_ptr: Pointer,
    parts_ptr: Pointer,
    logs_ptr: Pointer,
    shares_ptr: Pointer,
    items_ptr: Pointer,
    rows_ptr: Pointer,
    positions_ptr: Pointer,
    page_table_ptr: Pointer,
    latents_ptr: Pointer,
    keys_ptr: Pointer,
    key_scales_ptr: Pointer,
    table_stride: int,
    score_scale: float,
    latent_scale: float,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    dims, rope_dims = tl.arange(0, BLOCK_RANK)[None, :], tl.arange(0, BLOCK_ROPE)[None, :]
    pairs = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)  # from the first token's first head
    # The step's layout was fixed before the first layer, so it needs no wait.
    first_item = tl.load(shares_ptr + 2 * tl.program_id(1))
    end_item = tl.load(shares_ptr + 2 * tl.program_id(1) + 1)
    await_inputs(CHAINED)
    release_next(CHAINED)

    for item in range(first_item, end_item):
        token, count, position, start, stop, part = read_item(items_ptr, positions_ptr, item)
        pages_ptr = page_table_ptr + tl.load(rows_ptr + token).to(tl.int64) * table_stride

        is_pair = pairs < count * HEADS
        index = (token * HEADS + pairs)[:, None]
        inside = is_pair[:, None] & (dims < RANK)
        query = tl.load(query_ptr + index * RANK + dims, mask=inside, other=0.0)
        inside_rope = is_pair[:, None] & (rope_dims < ROPE)
        rotated = tl.load(rotated_ptr + index * ROPE + rope_dims, mask=inside_rope, other=0.0)
        out, log = _attend_latents(
            query, rotated, position + pairs // HEADS, start, stop,
            pages_ptr, latents_ptr, keys_ptr, key_scales_ptr, score_scale, latent_scale,
            RANK, ROPE, PAGE_SIZE, BLOCK_N, STAGES,
        )  # fmt: skip

        if part < 0:
            tl.store(out_ptr + index * RANK + dims, out, mask=inside)
        else:
            in_parts = part * tl.num_programs(0) * BLOCK_M + pairs
            tl.store(parts_ptr + in_parts[:, None] * RANK + dims, out, mask=inside)
            tl.store(logs_ptr + in_parts, log, mask=is_pair)


def absorbed_attention(
    query: Tensor,
    rotated: Tensor,
    kv: PagedKV,
    places: TokenPlaces,
    work: AbsorbedWork,
    scale: float,
) -> Tensor:
    """Queries [tokens, heads, rank] and [tokens, heads, rope] -> latents [tokens, heads, rank].

    They are the step's first tokens, already in the cache. Padding rows are left undefined.
    """
    if not uses_triton(query):
        return absorbed_attention_reference(query, rotated, kv, places, scale)
    assert query.is_contiguous() and rotated.is_contiguous()
    (_, heads, rank), tiles = query.shape, work.tiles
    head_blocks = cdiv(heads, tiles.pairs)
    out = torch.empty_like(query)
    logs = query.new_empty(work.most_parts, head_blocks * tiles.pairs, dtype=torch.float32)
    parts = logs.new_empty(*logs.shape, rank)
    arguments = {
        "parts_ptr": parts,
        "logs_ptr": logs,
        "shares_ptr": work.shares,
        "items_ptr": work.items,
        "rows_ptr": places.rows,
        "positions_ptr": places.positions,
        "page_table_ptr": kv.page_table,
        "latents_ptr": kernel_view(kv.values),
        "keys_ptr": kernel_view(kv.keys),
        "key_scales_ptr": kv.key_token_scales,
        "table_stride": kv.page_table.stride(0),
        "score_scale": scale * math.log2(math.e),
        "latent_scale": kv.value_scale,
        "HEADS": heads,
        "PAGE_SIZE": kv.page_size,
        "num_warps": tiles.warps,
    }
    if tiles.is_for_hopper:
        function = _short_attention_kernel if tiles.pairs == 16 else _tall_attention_kernel
    else:
        function = _absorbed_attention_kernel
        arguments |= {
            "RANK": rank,
            "ROPE": kv.head_size,
            "BLOCK_M": tiles.pairs,
            "BLOCK_N": tiles.keys,
            "BLOCK_RANK": 2 * block_for(rank // 2),
            "BLOCK_ROPE": block_for(kv.head_size),
            "STAGES": tiles.stages,
        }
    launch(function, (head_blocks, len(work.shares)), query, rotated, out, **arguments)
    merge_parts(parts, logs, work, out)
    return out
