"""Each sequence's next input, which stays on the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.kernels.next_inputs import advance, fill_in
from tokenmill.kernels.paged_kv import TokenPlaces


class RowState:
    """A token and its position in each cell. A row's first cell is its own number.

    Its drafts have further cells. Padding's row of -1 lands on a spare one.
    """

    def __init__(self, max_rows: int, max_drafts: int, device: torch.device) -> None:
        self.max_rows, self.max_drafts, self.device = max_rows, max_drafts, device
        self._table = torch.zeros(2, 1 + max_drafts, max_rows + 1, dtype=torch.int32, device=device)
        self._ahead = torch.arange(1, 1 + max_drafts, dtype=torch.int32, device=device)[:, None]

    def cells(self, rows: NDArray[np.int32], width: int) -> NDArray[np.int64]:
        """For runs of tokens, each so wide."""
        return rows + np.arange(len(rows)) % width * (self.max_rows + 1)

    def fill_in(self, given: Tensor, cells: Tensor) -> None:
        """[2, cells]: tokens, and positions, of which some are `ON_DEVICE`."""
        fill_in(given, self._table.flatten(1), cells)

    def advance(self, sampled_at: TokenPlaces, tokens: Tensor) -> None:
        """A sequence that got -1 ends, but its next step may be launched before the host knows."""
        advance(self._table.flatten(1), sampled_at, tokens)

    def set_drafts(self, last: TokenPlaces, drafts: Tensor) -> None:
        """[n, depth], to follow the tokens at `last`."""
        depth = drafts.shape[1]
        positions = last.positions + self._ahead[:depth]
        self._table[:, 1 : 1 + depth][:, :, last.rows] = torch.stack([drafts.T, positions])
