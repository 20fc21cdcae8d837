"""The inner loop that decode and prefill share: an online softmax over tiles of paged keys."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.cache_tiles import load_pieces, load_slots
from tokenmill.kernels.e4m3 import kernel_view, to_float16, widen
from tokenmill.kernels.launch import Block, Pointer, kernel, next_power_of_2, tl
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces

MAX_PROGRAMS = 65_535  # per KV head, CUDA's limit; programs take the items of work in turn


@dataclass(frozen=True)
class Tiles:
    keys: int
    stages: int
    warps: int

    def arguments(self, head_size: int) -> dict[str, Any]:
        return {
            "HEAD_SIZE": head_size,
            "BLOCK_N": self.keys,
            "BLOCK_D": max(16, next_power_of_2(head_size)),
            "num_stages": self.stages,
            "num_warps": self.warps,
        }


def shared_arguments(
    query: Tensor, kv: PagedKV, places: TokenPlaces, scoring: Scoring
) -> dict[str, Any]:
    scale = scoring.scale if scoring.softcap is None else 2 * scoring.scale / scoring.softcap
    return {
        "rows_ptr": places.rows,
        "positions_ptr": places.positions,
        "page_table_ptr": kv.page_table,
        "keys_ptr": kernel_view(kv.keys),
        "values_ptr": kernel_view(kv.values),
        "key_token_scales_ptr": kv.key_token_scales,
        "value_token_scales_ptr": kv.value_token_scales,
        "sinks_ptr": scoring.sinks,
        "table_stride": kv.page_table.stride(0),
        "score_scale": scale * kv.key_scale * math.log2(math.e),
        "value_scale": kv.value_scale,
        "KV_HEADS": kv.kv_heads,
        "GROUP": query.shape[1] // kv.kv_heads,
        "PAGE_SIZE": kv.page_size,
        "WINDOW": kv.window and (kv.window.size, kv.window.slides),
        "SOFTCAP": scoring.softcap and scoring.softcap * math.log2(math.e),
    }


@kernel()
def first_seen(position: Block, WINDOW: tl.constexpr) -> Block:
    """As `Window.first_seen`."""
    if WINDOW[1]:
        first = tl.maximum(position + 1 - WINDOW[0], 0)
    else:
        first = position - position % WINDOW[0]
    return first


@kernel()
def capped(scores: Block, score_scale: Block) -> Block:
    """The hardware's tanh has 11 bits, too few for scores of up to 50."""
    return 1.0 - 2.0 / (1.0 + tl.exp2(tl.minimum(scores * score_scale, 64.0)))


@kernel()
def find_slots(
    pages_ptr: Pointer,
    positions: Block,
    live: Block,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> Block:
    """Of KV head `program_id(0)`."""
    pages = tl.load(pages_ptr + positions // PAGE_SIZE, mask=live, other=0).to(tl.int64)
    return (pages * KV_HEADS + tl.program_id(0)) * PAGE_SIZE + positions % PAGE_SIZE


@kernel()
def begin_softmax(query: Block, keys_ptr: Pointer) -> Block:
    """The query as the tensor cores take it, and an empty (sum, largest score, denominator)."""
    if keys_ptr.dtype.element_ty.primitive_bitwidth == 8 and query.dtype == tl.bfloat16:
        query = to_float16(query)
    total = tl.zeros(query.shape, tl.float32)
    # Finite, so that a row with nothing visible in a tile yields no NaN.
    largest = tl.full((query.shape[0],), -1e30, tl.float32)
    return query, (total, largest, tl.zeros((query.shape[0],), tl.float32))


@kernel()
def attend_range(
    state: Block,
    query: Block,
    positions: Block,
    start: Block,
    stop: Block,
    pages_ptr: Pointer,
    keys_ptr: Pointer,
    values_ptr: Pointer,
    key_token_scales_ptr: Pointer,
    value_token_scales_ptr: Pointer,
    score_scale: Block,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
    PAIRED: tl.constexpr = False,
) -> Block:
    """Fold keys start..stop of KV head `program_id(0)` into `state`. No other slot is loaded.

    With `positions` None, every row sees them all. Unless MASKED, they fill whole tiles.
    `score_scale` takes a product to a power of 2: the softmax's, or with a SOFTCAP, the tanh's.
    """
    total, largest, denominator = state
    totals: Block = (total,)
    if PAIRED:
        totals = total.reshape(total.shape[0], total.shape[1] // 2, 2).split()
    to_exponent = score_scale if SOFTCAP is None else SOFTCAP
    for tile in range(start // BLOCK_N, tl.cdiv(stop, BLOCK_N)):
        key_positions = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        if MASKED:
            live = (key_positions >= start) & (key_positions < stop)
        else:
            live = tl.full((BLOCK_N,), True, tl.int1)
        if PAIRED and PAGE_SIZE % BLOCK_N == 0:  # one lookup; 16-bit tiles lose by it
            slots = find_slots(pages_ptr, tile * BLOCK_N, True, KV_HEADS, PAGE_SIZE)
            slots += tl.arange(0, BLOCK_N)
        else:
            slots = find_slots(pages_ptr, key_positions, live, KV_HEADS, PAGE_SIZE)
        keys = widen(load_slots(keys_ptr, slots, live, HEAD_SIZE, query.shape[1]), query.dtype)
        values = load_pieces(values_ptr, slots, live, keys.dtype, HEAD_SIZE, keys.shape[1], PAIRED)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if key_token_scales_ptr is not None:
            scores *= tl.load(key_token_scales_ptr + slots, mask=live, other=0.0)[None, :]
        if SOFTCAP is not None:
            scores = capped(scores, score_scale)
        if MASKED:
            visible = live[None, :]
            if positions is not None:
                visible &= key_positions[None, :] <= positions[:, None]
                if WINDOW is not None:
                    visible &= key_positions[None, :] >= first_seen(positions, WINDOW)[:, None]
            scores = tl.where(visible, scores, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, axis=1) * to_exponent)
        weights = tl.exp2(scores * to_exponent - new_largest[:, None])
        fade = tl.exp2(largest - new_largest)
        largest = new_largest
        denominator = denominator * fade + tl.sum(weights, axis=1)
        if value_token_scales_ptr is not None:
            # 448 times a scale is its token's largest value, which float16 holds well.
            peaks = 448.0 * tl.load(value_token_scales_ptr + slots, mask=live, other=0.0)
            weights *= tl.minimum(peaks, 65504.0)[None, :]
        added: Block = ()
        for piece in tl.static_range(len(values)):
            # Tensor cores truncate as they add, so a sum kept in them would drift low, by 8e-4
            # over 131,072 keys. Triton would fold a plain + back into the dot.
            product = tl.dot(weights.to(query.dtype), values[piece], input_precision="ieee")
            added += (tl.fma(totals[piece], fade[:, None], product),)
        totals = added
    total = tl.join(totals[0], totals[1]).reshape(total.shape) if PAIRED else totals[0]
    return total, largest, denominator


@kernel()
def add_sinks(state: Block, sinks: Block) -> Block:
    """Last of all: a large one would push the keys' weights below what 16 bits can hold."""
    total, largest, denominator = state
    exponents = sinks * 1.4426950408889634  # log2(e)
    new_largest = tl.maximum(largest, exponents)
    fade = tl.exp2(largest - new_largest)
    return total * fade[:, None], new_largest, denominator * fade + tl.exp2(exponents - new_largest)


@kernel()
def end_softmax(state: Block, value_scale: Block, value_token_scales_ptr: Pointer) -> Block:
    """The attention's output, and log2 of its denominator; zero and very low for no keys."""
    total, largest, denominator = state
    if value_token_scales_ptr is not None:
        value_scale /= 448.0
    denominator = tl.maximum(denominator, 1e-30)
    return total * (value_scale / denominator)[:, None], largest + tl.log2(denominator)
