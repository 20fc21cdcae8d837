"""Which chunks of a step are expanded, and the bounded slices in which their contexts are."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.attention.softmax import Tiles
from tokenmill.kernels.latent.widths import Widths
from tokenmill.kernels.launch import Hardware, hardware
from tokenmill.kernels.transfer import upload

# Besides memory, this bounds how far a sum can drift in the tensor cores: by about 5e-5.
SLICE_KEYS = 8192
MIN_TOKENS = 64  # a shorter chunk would leave most of its tile of queries empty
# A step that expands has no graph. This many multiplications take about as long as a layer's
# launches then do.
GRAPH_WORTH = 1 << 34

Row = tuple[int, int, int, int]


def choose_tiles(dtype: torch.dtype, card: Hardware) -> tuple[int, Tiles]:
    """The queries in a tile, and the rest."""
    if dtype.itemsize == 4:
        return 32, Tiles(keys=32, stages=1, warps=4)
    if card.shared_memory < 160_000:
        return 64, Tiles(keys=32, stages=2, warps=4)
    return 128, Tiles(keys=64, stages=3 if card.shared_memory > 200_000 else 2, warps=8)


@dataclass(frozen=True)
class Slice:
    """Pieces of contexts, end to end, and the tiles of queries that see any of their keys."""

    keys: int
    longest_piece: int
    pieces: Tensor  # int32 [n, 4]: a token of its sequence, first position, keys, offset in here
    tiles: Tensor  # int32 [n, 4]: first token, tokens, first position, piece


@dataclass(frozen=True)
class Expansion:
    first_token: int  # those before it are absorbed
    slices: list[Slice]  # a context's pieces come in order; the first slice is the largest


@dataclass
class _Draft:
    keys: int = 0
    pieces: list[Row] = field(default_factory=list)
    tiles: list[Row] = field(default_factory=list)


class ExpansionPlanner:
    def __init__(self, widths: Widths, dtype: torch.dtype, device: torch.device) -> None:
        self._device = device
        self._tile_tokens, _ = choose_tiles(dtype, hardware(device))
        # Multiplications in all heads. Either form projects each new token once.
        self._key_cost = widths.heads * widths.rank * (widths.plain + widths.value)
        self._pair_saving = widths.heads * (2 * widths.rank - widths.plain - widths.value)
        self._least_saving = GRAPH_WORTH if device.type == "cuda" else 0

    def choose(self, chunks: list[tuple[int, int]]) -> list[bool]:
        """For chunks of positions (start, stop): whether each is to be expanded."""
        savings = [self._saving(*chunk) for chunk in chunks]
        is_worthwhile = sum(savings) > self._least_saving
        return [is_worthwhile and saving > 0 for saving in savings]

    def most_absorbed_tokens(self, sequences: int) -> float:
        """No step of more tokens than this goes without expansion."""
        if self._pair_saving <= 0:
            return math.inf
        break_even = max(self._key_cost / self._pair_saving, MIN_TOKENS)
        # A longer chunk saves least if it has no context, and several do if they are equal.
        pairs = self._least_saving / self._pair_saving
        return max(
            (sequences - longer) * break_even + math.sqrt(2 * longer * pairs)
            for longer in range(sequences + 1)
        )

    def plan(self, first_token: int, chunks: list[tuple[int, int]]) -> Expansion:
        """For chunks laid end to end from `first_token` to the end of the step."""
        drafts, token = [_Draft()], first_token
        for start, stop in chunks:
            first = 0
            while first < stop:
                if drafts[-1].keys == SLICE_KEYS:
                    drafts.append(_Draft())
                draft = drafts[-1]
                keys = min(stop - first, SLICE_KEYS - draft.keys)
                for position in reversed(range(start, stop, self._tile_tokens)):  # longest first
                    count = min(self._tile_tokens, stop - position)
                    if position + count > first:
                        tile = token + position - start, count, position, len(draft.pieces)
                        draft.tiles.append(tile)
                draft.pieces.append((token, first, keys, draft.keys))
                draft.keys += keys
                first += keys
            token += stop - start
        return self._finish(first_token, drafts)

    def padding(self) -> Expansion:
        """Launches every kernel and takes the most memory that one can, but touches no page."""
        return self._finish(0, [_Draft(SLICE_KEYS, [(0, 0, 0, 0)], [(0, 0, 0, 0)])])

    def _saving(self, start: int, stop: int) -> int:
        if (tokens := stop - start) < MIN_TOKENS:
            return 0
        pairs = tokens * (start + stop + 1) // 2
        return max(pairs * self._pair_saving - start * self._key_cost, 0)

    def _finish(self, first_token: int, drafts: list[_Draft]) -> Expansion:
        """One copy for all tables. A row is 16 bytes, so each of them stays aligned."""
        tables = [table for draft in drafts for table in (draft.pieces, draft.tiles)]
        rows = np.array([row for table in tables for row in table], dtype=np.int32)
        views = upload(rows, self._device).split_with_sizes([len(each) for each in tables])
        slices = [
            Slice(draft.keys, max(keys for _, _, keys, _ in draft.pieces), pieces, tiles)
            for draft, pieces, tiles in zip(drafts, views[::2], views[1::2], strict=True)
        ]
        return Expansion(first_token, slices)
