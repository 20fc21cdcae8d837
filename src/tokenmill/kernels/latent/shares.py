"""Sharing absorbed attention evenly among a fixed number of programs.

The contexts of all tiles of queries are laid end to end, and cut into one equal share for each
program. So the chip is full whatever the number and the lengths of the contexts, and at most one
context for each program is split and has to be merged.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.kernels.gluon import runs_hopper_gluon
from tokenmill.kernels.latent.widths import Widths
from tokenmill.kernels.launch import Block, Hardware, Pointer, cdiv, hardware, kernel, tl

ITEM_KEYS = 64  # loading an item's queries and storing its result take as long as this many keys
MIN_SHARE_KEYS = 128  # below this, merging costs more than splitting gains
UNSPLIT = -1

Table = NDArray[np.int64]


@dataclass(frozen=True)
class Tiles:
    pairs: int  # of a token and a head
    keys: int
    stages: int
    warps: int
    programs: int  # that a processor runs at once
    is_for_hopper: bool = False  # the kernels under `hopper/`, whose tiles are fixed


def choose_tiles(
    widths: Widths, dtype: torch.dtype, cached: torch.dtype, has_chunks: bool, card: Hardware
) -> Tiles:
    """Chunks want tall tiles, so that several tokens share each load of a key."""
    if dtype.itemsize == 4:
        return Tiles(pairs=16, keys=16, stages=1, warps=4, programs=1)
    is_short = widths.heads <= 16 and not has_chunks
    if (widths.rank, widths.rope) == (512, 64) and runs_hopper_gluon(card):
        if is_short:
            return Tiles(16, 64, 2, warps=4, programs=2 // cached.itemsize, is_for_hopper=True)
        return Tiles(64, 64, 2, warps=8, programs=1, is_for_hopper=True)
    roomy = card.shared_memory > 160_000
    if is_short:  # the page table takes half of the stages
        programs = 2 if card.shared_memory > 200_000 else 1
        return Tiles(pairs=16, keys=32, stages=5 if roomy else 3, warps=4, programs=programs)
    return Tiles(pairs=32, keys=32 if roomy else 16, stages=3, warps=8, programs=1)


@dataclass(frozen=True)
class AbsorbedWork:
    """Int32 tables on the device, which end in zeros. Each block of heads does all of the items."""

    counts: Tensor  # how many shares, items and merges are real
    shares: Tensor  # [programs, 2]: first item, last item + 1
    items: Tensor  # [capacity, 5]: first token, tokens, first key, last key + 1, part or UNSPLIT
    merges: Tensor  # [programs, 4]: first token, tokens, first part, parts
    tiles: Tiles

    @property
    def most_parts(self) -> int:
        """Only the first and the last item of a share can be parts of a split context."""
        return 2 * len(self.shares)


@kernel()
def read_item(items_ptr: Pointer, positions_ptr: Pointer, item: Block) -> Block:
    """A row of `AbsorbedWork.items`, with its first token's position, and cut to the real keys."""
    token, count = tl.load(items_ptr + 5 * item).to(tl.int64), tl.load(items_ptr + 5 * item + 1)
    start, stop = tl.load(items_ptr + 5 * item + 2), tl.load(items_ptr + 5 * item + 3)
    position, part = tl.load(positions_ptr + token), tl.load(items_ptr + 5 * item + 4).to(tl.int64)
    return token, count, position, start, tl.minimum(stop, position + count), part


class AbsorbedPlanner:
    """Plans the steps of decodes alone, or those with chunks."""

    def __init__(
        self,
        widths: Widths,
        dtype: torch.dtype,
        cached: torch.dtype,
        device: torch.device,
        *,
        has_chunks: bool,
    ) -> None:
        card = hardware(device)
        self.tiles = tiles = choose_tiles(widths, dtype, cached, has_chunks, card)
        self.tile_tokens = max(1, tiles.pairs // widths.heads)
        # The blocks of a token's heads read the same keys at the same time, so memory does once.
        head_blocks = cdiv(widths.heads, tiles.pairs)
        self.programs = max(1, tiles.programs * card.processors // head_blocks)

    def table_shapes(self, tokens: int, decodes: int, chunks: int) -> list[tuple[int, int]]:
        query_tiles = min(tokens, decodes + tokens // self.tile_tokens + chunks)
        return [(self.programs, 2), (query_tiles + self.programs, 5), (self.programs, 4)]

    def tables(self, lengths: NDArray[np.int32], chunks: list[tuple[int, int]]) -> list[Table]:
        """For decodes, whose `lengths` may be upper bounds, and then chunks (start, stop)."""
        counts, contexts = self._query_tiles(lengths, chunks)
        if not len(counts):
            return [np.empty((0, width), np.int64) for _, width in self.table_shapes(0, 0, 0)]
        queries = np.stack([np.cumsum(counts) - counts, counts], axis=1)

        # The line is measured in tiles of keys, and each context begins with its fixed cost.
        keys = self.tiles.keys
        key_tiles, fixed = -(-contexts // keys), cdiv(ITEM_KEYS, keys)
        ends = np.cumsum(fixed + key_tiles)
        firsts, total = ends - key_tiles, int(ends[-1])
        programs = min(self.programs, cdiv(total * keys, MIN_SHARE_KEYS))
        cuts = np.arange(programs) * total // programs
        first_keys = firsts[np.searchsorted(ends, cuts, side="right")]
        cuts = np.append(np.where(cuts <= first_keys, first_keys - fixed, cuts), total)

        bounds = np.sort(np.append(cuts, ends))
        bounds = bounds[np.append(True, bounds[1:] > bounds[:-1])]  # far quicker than `unique`
        first_items = np.searchsorted(bounds, cuts)
        owners = np.searchsorted(ends, bounds[:-1], side="right")
        starts = np.maximum(bounds[:-1] - firsts[owners], 0) * keys
        stops = (bounds[1:] - firsts[owners]) * keys
        splits = np.bincount(owners)[owners]
        parts = np.where(splits > 1, np.cumsum(splits > 1) - 1, UNSPLIT)
        leads = (splits > 1) & (starts == 0)
        return [
            np.column_stack([first_items[:-1], first_items[1:]]),
            np.column_stack([queries[owners], starts, stops, parts]),
            np.column_stack([queries[owners[leads]], parts[leads], splits[leads]]),
        ]

    def work(self, counts: Tensor, *tables: Tensor) -> AbsorbedWork:
        shares, items, merges = tables
        return AbsorbedWork(counts, shares, items, merges, self.tiles)

    def _query_tiles(
        self, lengths: NDArray[np.int32], chunks: list[tuple[int, int]]
    ) -> tuple[Table, Table]:
        """The tokens in each, and the keys that the last of them sees."""
        step = self.tile_tokens
        spans = [
            (p, min(p + step, stop)) for start, stop in chunks for p in range(start, stop, step)
        ]
        starts, stops = np.array(spans, dtype=np.int64).reshape(-1, 2).T
        return np.append(np.ones_like(lengths), stops - starts), np.append(lengths, stops)
