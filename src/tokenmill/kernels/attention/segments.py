"""Attention with no cache and no causality, inside runs of tokens: an image, or a window of one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.transfer import upload


@dataclass(frozen=True)
class SegmentTiles:
    queries: int
    keys: int
    stages: int
    warps: int


def choose_tiles(head_size: int, dtype: torch.dtype, *, long: bool) -> SegmentTiles:
    """By the kind of segment and not by the images at hand, so that nothing compiles for them."""
    if dtype.itemsize == 4 or head_size > 128:
        return SegmentTiles(queries=32, keys=32, stages=1, warps=4)
    # With one stage a head's two parts would share a buffer, which CUDA 12.8 assembles wrongly.
    return SegmentTiles(queries=64, keys=64 if long else 32, stages=3, warps=4)


@dataclass(frozen=True)
class Segments:
    lengths: np.ndarray
    tiles: SegmentTiles
    work: Tensor  # int32 [programs, 3]: the first query, and the start and stop of its segment

    @classmethod
    def of(cls, lengths: np.ndarray, tiles: SegmentTiles, device: torch.device) -> Self:
        stops, counts = lengths.cumsum(), -(-lengths // tiles.queries)
        starts, stops = (stops - lengths).repeat(counts), stops.repeat(counts)
        numbers = np.arange(len(starts)) - (counts.cumsum() - counts).repeat(counts)
        work = np.stack([starts + numbers * tiles.queries, starts, stops], axis=1, dtype=np.int32)
        return cls(lengths, tiles, upload(work, device))


def segment_attention_reference(qkv: Tensor, segments: Segments) -> Tensor:
    out = qkv.new_empty(len(qkv), *qkv.shape[2:])
    starts = segments.lengths.cumsum() - segments.lengths
    for length in np.unique(segments.lengths):  # most windows are alike, and go as one batch
        tokens = torch.from_numpy(starts[segments.lengths == length, None] + np.arange(length))
        query, key, value = qkv[tokens].float().permute(2, 0, 3, 1, 4)
        out[tokens] = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).to(out)
    return out.flatten(1)


@kernel()
def _load_part(
    row_ptrs: Block, live: Block, FIRST: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> Block:
    dims = FIRST + tl.arange(0, WIDTH)[None, :]
    inside = live[:, None]
    if FIRST + WIDTH > SIZE:
        inside &= dims < SIZE
    return tl.load(row_ptrs[:, None] + dims, mask=inside, other=0.0)


@kernel()
def _store_part(
    row_ptrs: Block, values: Block, live: Block, FIRST: tl.constexpr, SIZE: tl.constexpr
) -> None:
    dims = FIRST + tl.arange(0, values.shape[1])[None, :]
    tl.store(row_ptrs[:, None] + dims, values, mask=live[:, None] & (dims < SIZE))


@kernel()
def _segment_attention_kernel(
    qkv_ptr: Pointer,
    out_ptr: Pointer,
    work_ptr: Pointer,
    score_scale: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A head is taken in two parts, as padding 80 to 128 would waste over a third of the work."""
    width: tl.constexpr = HEADS * SIZE
    head = tl.program_id(1) * SIZE
    await_inputs(CHAINED)
    release_next(CHAINED)
    item_ptr = work_ptr + 3 * tl.program_id(0)
    start, stop = tl.load(item_ptr + 1), tl.load(item_ptr + 2)
    tokens = tl.load(item_ptr).to(tl.int64) + tl.arange(0, BLOCK_M)
    query_ptrs = qkv_ptr + tokens * (3 * width) + head
    query = _load_part(query_ptrs, tokens < stop, 0, MAIN, SIZE)
    total = tl.zeros((BLOCK_M, MAIN), tl.float32)
    if REST:
        query_rest = _load_part(query_ptrs, tokens < stop, MAIN, REST, SIZE)
        total_rest = tl.zeros((BLOCK_M, REST), tl.float32)
    largest = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    denominator = tl.zeros((BLOCK_M,), tl.float32)

    for first in range(start, stop, BLOCK_N):
        others = first + tl.arange(0, BLOCK_N)
        live = others < stop
        key_ptrs = qkv_ptr + others.to(tl.int64) * (3 * width) + width + head
        keys = _load_part(key_ptrs, live, 0, MAIN, SIZE)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if REST:
            keys_rest = _load_part(key_ptrs, live, MAIN, REST, SIZE)
            scores = tl.dot(query_rest, tl.trans(keys_rest), scores, input_precision="ieee")
        scores = tl.where(live[None, :], scores, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, axis=1) * score_scale)
        weights = tl.exp2(scores * score_scale - new_largest[:, None])
        fade = tl.exp2(largest - new_largest)
        largest = new_largest
        denominator = denominator * fade + tl.sum(weights, axis=1)
        weights, fade = weights.to(query.dtype), fade[:, None]
        values = _load_part(key_ptrs + width, live, 0, MAIN, SIZE)
        total = tl.dot(weights, values, total * fade, input_precision="ieee")
        if REST:
            values_rest = _load_part(key_ptrs + width, live, MAIN, REST, SIZE)
            total_rest = tl.dot(weights, values_rest, total_rest * fade, input_precision="ieee")

    out_ptrs = out_ptr + tokens * width + head
    _store_part(out_ptrs, total / denominator[:, None], tokens < stop, 0, SIZE)
    if REST:
        _store_part(out_ptrs, total_rest / denominator[:, None], tokens < stop, MAIN, SIZE)


def segment_attention(qkv: Tensor, segments: Segments) -> Tensor:
    """[tokens, 3, heads, head size] -> [tokens, heads * head size]."""
    if not uses_triton(qkv):
        return segment_attention_reference(qkv, segments)
    assert qkv.is_contiguous()
    (tokens, _, heads, size), tiles = qkv.shape, segments.tiles
    main = max(16, next_power_of_2(size + 1) // 2)
    out = qkv.new_empty(tokens, heads * size)
    launch(
        _segment_attention_kernel,
        (len(segments.work), heads),
        qkv,
        out,
        segments.work,
        math.log2(math.e) / math.sqrt(size),
        HEADS=heads,
        SIZE=size,
        MAIN=main,
        REST=max(16, next_power_of_2(size - main)) if size > main else 0,
        BLOCK_M=tiles.queries,
        BLOCK_N=tiles.keys,
        num_stages=tiles.stages,
        num_warps=tiles.warps,
    )
    return out
