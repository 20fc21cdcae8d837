"""Cutting a step's attention into items of work.

The kernels read the items, and their number, from device memory. So one CUDA graph serves any
mix of decodes and chunks, and a single long context is spread over the whole chip.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.kernels.gluon import runs_hopper_gluon
from tokenmill.kernels.launch import Hardware, cdiv, hardware, next_power_of_2

MAX_SPLITS = 64
MIN_SPLIT_POSITIONS = 128  # below this, merging costs more than splitting gains
LONE_TOKENS = 2  # with so few decodes, a split is one tile of keys, for latency
PROGRAMS_PER_PROCESSOR = 4


def suits_hopper(head_size: int, dtype: torch.dtype, card: Hardware) -> bool:
    """Whether prefill has a kernel in Gluon."""
    return runs_hopper_gluon(card) and head_size == 128 and dtype.itemsize == 2


@dataclass(frozen=True)
class AttentionWork:
    counts: Tensor  # int32 [2]: how many decode items and prefill tiles are real
    decode_items: Tensor  # int32 [capacity, 3]: token, split, number of splits
    prefill_tiles: Tensor  # int32 [capacity, 2]: first token, number of tokens
    tile_rows: int  # (token, head) pairs in a prefill tile
    partials: Tensor  # float32 [split items, heads, head size]: each split's result
    partial_weights: Tensor  # float32 [split items, heads]: log2 of its softmax denominator
    arrivals: Tensor  # int32 [split items, kv heads]: finished splits; zero between launches


class AttentionPlanner:
    """Plans steps for one shape of heads, and owns the scratch memory of split decodes."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        cached: torch.dtype,
        device: torch.device,
    ) -> None:
        group = heads // kv_heads
        roomy = dtype.itemsize == 2 and head_size <= 128
        rows = 128 if suits_hopper(head_size, dtype, hardware(device)) else 64 if roomy else 32
        self.tile_rows = max(rows, next_power_of_2(group))
        self.tile_tokens = self.tile_rows // group
        self._lone_split = 256 if cached.itemsize == 1 else 64
        self.extra_items = cdiv(PROGRAMS_PER_PROCESSOR * hardware(device).processors, kv_heads)
        split_items = 2 * self.extra_items  # a split decode has at most twice its extra items
        self._partials = torch.empty(
            split_items, heads, head_size, dtype=torch.float32, device=device
        )
        self._partial_weights = self._partials.new_empty(split_items, heads)
        self._arrivals = torch.zeros(split_items, kv_heads, dtype=torch.int32, device=device)

    def decode_capacity(self, decodes: int) -> int:
        return decodes + min(self.extra_items, decodes * (MAX_SPLITS - 1))

    def prefill_capacity(self, tokens: int, chunks: int) -> int:
        return tokens // self.tile_tokens + chunks if chunks else 0

    def table_shapes(self, tokens: int, decodes: int, chunks: int) -> list[tuple[int, int]]:
        return [(self.decode_capacity(decodes), 3), (self.prefill_capacity(tokens, chunks), 2)]

    def tables(
        self, lengths: NDArray[np.int32], chunks: list[tuple[int, int]]
    ) -> list[NDArray[np.int64]]:
        """For decodes of these lengths, and then chunks (start, stop)."""
        return [self.decode_items(lengths), self.prefill_tiles(len(lengths), chunks)]

    def decode_items(self, lengths: NDArray[np.int32]) -> NDArray[np.int64]:
        """Items for tokens 0..n-1, longest context first. Upper bounds will do as `lengths`."""
        tokens = np.argsort(-lengths, kind="stable")
        least = self._lone_split if len(lengths) <= LONE_TOKENS else MIN_SPLIT_POSITIONS
        span = max(least, cdiv(int(lengths.sum()), self.extra_items))
        splits = np.minimum(-(-lengths[tokens] // span), MAX_SPLITS)
        first_items = np.cumsum(splits) - splits
        items = np.stack([tokens, -first_items, splits], axis=1).repeat(splits, axis=0)
        items[:, 1] += np.arange(len(items))
        return items

    def prefill_tiles(self, first_token: int, chunks: list[tuple[int, int]]) -> NDArray[np.int64]:
        """Tiles for chunks of positions (start, stop) laid end to end, longest context first."""
        tiles = []
        for start, stop in chunks:
            tiles += [
                (position, first_token + position - start, min(self.tile_tokens, stop - position))
                for position in range(start, stop, self.tile_tokens)
            ]
            first_token += stop - start
        return np.array(sorted(tiles, reverse=True), dtype=np.int64).reshape(-1, 3)[:, 1:]

    def work(self, counts: Tensor, decode_items: Tensor, prefill_tiles: Tensor) -> AttentionWork:
        return AttentionWork(
            counts,
            decode_items,
            prefill_tiles,
            self.tile_rows,
            self._partials,
            self._partial_weights,
            self._arrivals,
        )
