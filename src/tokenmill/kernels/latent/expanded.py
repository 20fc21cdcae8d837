"""Attention for long chunks, on keys and values that are projected from the latents.

That happens a slice of context at a time. A tile of queries merges each slice's result with those
before it, in float32, and the last slice that it sees writes its output.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tokenmill.kernels.latent.gather import gather_slice
from tokenmill.kernels.latent.parts import PART_KEYS, Part, attend_part
from tokenmill.kernels.latent.slices import Expansion, Slice, choose_tiles
from tokenmill.kernels.latent.widths import Queries, block_for
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    hardware,
    kernel,
    launch,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces


def attend_slice_reference(
    queries: Queries,
    projected: Tensor,
    keys: Tensor,
    current: Slice,
    scale: float,
    so_far: Part,
    out: Tensor,
) -> None:
    pieces, width = current.pieces.tolist(), queries.plain.shape[2]
    for token, count, position, piece in current.tiles.tolist():
        _, first, length, offset = pieces[piece]
        tokens, seen = slice(token, token + count), min(length, position + count - first)
        plain, rotated = (each[tokens].float().transpose(0, 1) for each in queries)
        part = Part(so_far.out[:, tokens], so_far.log[:, tokens]) if first else None
        for start in range(0, seen, PART_KEYS):
            rows = slice(offset + start, offset + min(start + PART_KEYS, seen))
            by_head = projected[rows].float().transpose(0, 1)
            scores = plain @ by_head[..., :width].mT + rotated @ keys[rows].float().T
            distance = position - first - start
            part = attend_part(scores, by_head[..., width:], distance, scale).merge(part)
        if part is not None:  # as it is but for padding
            so_far.out[:, tokens], so_far.log[:, tokens] = part
            out[tokens] = part.out.transpose(0, 1)


@kernel()
def _load_rows(
    ptr: Pointer, live: Block, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> Block:
    """[rows, BLOCK], with zeros past WIDTH and in the rows that are not `live`."""
    dims = tl.arange(0, BLOCK)[None, :]
    inside = live[:, None]
    if BLOCK != WIDTH:
        inside &= dims < WIDTH
    rows = tl.arange(0, live.shape[0])[:, None]
    return tl.load(ptr + (rows * STRIDE + dims), mask=inside, other=0.0)


@kernel()
def _attend_tiles(
    state: Block,
    plain: Block,
    rotated: Block,
    last_seen: Block,
    start: Block,
    stop: Block,
    projected_ptr: Pointer,
    keys_ptr: Pointer,
    score_scale: Block,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Block:
    """Fold keys start..stop of a piece into `state`; a query sees those up to its `last_seen`.

    If that is None, they fill whole tiles and every query sees them all.
    """
    STRIDE: tl.constexpr = HEADS * (PLAIN + VALUE)
    total, largest, denominator = state
    for first in range(start, stop, BLOCK_N):
        steps = first + tl.arange(0, BLOCK_N)
        live = tl.full((BLOCK_N,), True, tl.int1) if last_seen is None else steps < stop
        tile_ptr = projected_ptr + tl.cast(first, tl.int64) * STRIDE
        own = _load_rows(tile_ptr, live, STRIDE, PLAIN, plain.shape[1])
        shared = _load_rows(keys_ptr + first * ROPE, live, ROPE, ROPE, rotated.shape[1])
        scores = tl.dot(plain, tl.trans(own), input_precision="ieee")
        scores = tl.dot(rotated, tl.trans(shared), scores, input_precision="ieee")
        if last_seen is not None:
            scores = tl.where(steps[None, :] <= last_seen[:, None], scores, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, axis=1) * score_scale)
        weights = tl.exp2(scores * score_scale - new_largest[:, None])
        fade = tl.exp2(largest - new_largest)
        largest = new_largest
        denominator = denominator * fade + tl.sum(weights, axis=1)
        values = _load_rows(tile_ptr + PLAIN, live, STRIDE, VALUE, total.shape[1])
        total *= fade[:, None]
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    return total, largest, denominator


@kernel("tokens")
def _expanded_attention_kernel(
    plain_ptr: Pointer,
    rotated_ptr: Pointer,
    projected_ptr: Pointer,
    keys_ptr: Pointer,
    so_far_ptr: Pointer,
    logs_ptr: Pointer,
    out_ptr: Pointer,
    pieces_ptr: Pointer,
    tiles_ptr: Pointer,
    tokens: int,
    score_scale: float,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_PLAIN: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Programs that run together have the same head, so its keys stay in the cache.
    tile_ptr, head = tiles_ptr + 4 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    token, count = tl.load(tile_ptr).to(tl.int64), tl.load(tile_ptr + 1)
    piece_ptr = pieces_ptr + 4 * tl.load(tile_ptr + 3)
    first, length = tl.load(piece_ptr + 1), tl.load(piece_ptr + 2)
    offset = tl.load(piece_ptr + 3).to(tl.int64)
    distance = tl.load(tile_ptr + 2) - first  # from the piece's first key to the first query
    steps = tl.arange(0, BLOCK_M)
    is_token = steps < count
    await_inputs(CHAINED)
    release_next(CHAINED)

    plain_ptr += token * TOKEN_STRIDE + head * HEAD_STRIDE
    plain = _load_rows(plain_ptr, is_token, TOKEN_STRIDE, PLAIN, BLOCK_PLAIN)
    rotated_ptr += (token * HEADS + head) * ROPE
    rotated = _load_rows(rotated_ptr, is_token, HEADS * ROPE, ROPE, BLOCK_ROPE)
    projected_ptr += (offset * HEADS + head) * (PLAIN + VALUE)
    keys_ptr += offset * ROPE
    # The largest score is finite, so that a query that sees none of the piece yields no NaN.
    state = (
        tl.zeros((BLOCK_M, BLOCK_VALUE), tl.float32),
        tl.full((BLOCK_M,), -1e30, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )
    masked_from = tl.maximum(tl.minimum(distance + 1, length), 0) // BLOCK_N * BLOCK_N
    state = _attend_tiles(
        state, plain, rotated, None, 0, masked_from,
        projected_ptr, keys_ptr, score_scale, HEADS, PLAIN, ROPE, VALUE, BLOCK_N,
    )  # fmt: skip
    total, largest, denominator = _attend_tiles(
        state, plain, rotated, tl.minimum(distance + steps, length - 1),
        masked_from, tl.minimum(distance + count, length),
        projected_ptr, keys_ptr, score_scale, HEADS, PLAIN, ROPE, VALUE, BLOCK_N,
    )  # fmt: skip

    so_far_ptr += (head * tokens + token) * VALUE
    log_ptrs = logs_ptr + head * tokens + token + steps
    has_earlier = is_token & (first > 0)
    earlier_log = tl.load(log_ptrs, mask=has_earlier, other=-1e30)
    new_largest = tl.maximum(largest, earlier_log)
    fade, earlier_weight = tl.exp2(largest - new_largest), tl.exp2(earlier_log - new_largest)
    denominator = denominator * fade + earlier_weight
    earlier = _load_rows(so_far_ptr, has_earlier, VALUE, VALUE, BLOCK_VALUE)
    out = total * (fade / denominator)[:, None] + earlier * (earlier_weight / denominator)[:, None]

    dims = tl.arange(0, BLOCK_VALUE)[None, :]
    inside = is_token[:, None] & (dims < VALUE)
    if distance + count <= length:
        out_ptr += (token * HEADS + head) * VALUE
        tl.store(out_ptr + steps[:, None] * (HEADS * VALUE) + dims, out, mask=inside)
    else:
        tl.debug_barrier()  # several threads read each log, and all have before one replaces it
        tl.store(so_far_ptr + steps[:, None] * VALUE + dims, out, mask=inside)
        tl.store(log_ptrs, new_largest + tl.log2(denominator), mask=is_token)


def attend_slice(
    queries: Queries,
    projected: Tensor,
    keys: Tensor,
    current: Slice,
    scale: float,
    so_far: Part,
    out: Tensor,
) -> None:
    """`projected` is [keys, heads, plain + value], and the rotated `keys` are [keys, rope]."""
    if not uses_triton(out):
        attend_slice_reference(queries, projected, keys, current, scale, so_far, out)
        return
    (tokens, heads, plain), rope, value = queries.plain.shape, keys.shape[1], out.shape[2]
    tile_tokens, tiles = choose_tiles(out.dtype, hardware(out.device))
    launch(
        _expanded_attention_kernel,
        (len(current.tiles), heads),
        *queries,
        projected,
        keys,
        *so_far,
        out,
        current.pieces,
        current.tiles,
        tokens,
        scale * math.log2(math.e),
        TOKEN_STRIDE=queries.plain.stride(0),
        HEAD_STRIDE=queries.plain.stride(1),
        HEADS=heads,
        PLAIN=plain,
        ROPE=rope,
        VALUE=value,
        BLOCK_M=tile_tokens,
        BLOCK_N=tiles.keys,
        BLOCK_PLAIN=block_for(plain),
        BLOCK_ROPE=block_for(rope),
        BLOCK_VALUE=block_for(value),
        num_stages=tiles.stages,
        num_warps=tiles.warps,
    )


def expanded_attention(
    queries: Queries,
    up: Tensor,
    kv: PagedKV,
    places: TokenPlaces,
    expansion: Expansion,
    scale: float,
    out: Tensor,
) -> None:
    """Write the expanded tokens' rows of `out` [tokens, heads, value].

    `up` is [heads, plain + value, rank]: each head's projection to its key, then to its value.
    """
    (tokens, heads, value), most = out.shape, expansion.slices[0].keys
    latents, keys = out.new_empty(most, up.shape[2]), out.new_empty(most, kv.head_size)
    projected = out.new_empty(most, *up.shape[:2])
    so_far = Part(*(out.new_empty(heads, tokens, n, dtype=torch.float32) for n in (value, 1)))
    for current in expansion.slices:
        gather_slice(kv, places, current, latents, keys)
        rows = slice(current.keys)
        torch.mm(latents[rows], up.flatten(0, 1).T, out=projected[rows].flatten(1))
        attend_slice(queries, projected, keys, current, scale, so_far, out)
