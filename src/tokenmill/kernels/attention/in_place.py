"""Decode attention for a float32 cache on a CPU, as two sparse products that copy no page."""

from __future__ import annotations

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.attention.scoring import Scoring


class InPlaceLookup:
    """Each query head is a row of a sparse matrix, with an entry for each slot that it sees."""

    def __init__(self, slots: Tensor, visible: Tensor, group: int, num_slots: int) -> None:
        """slots [sequences, kv heads, keys]; visible [sequences, keys]."""
        # Rows must list their columns in order, and attention does not mind the order of keys.
        slots = slots.masked_fill(~visible[:, None], num_slots).sort().values
        slots = slots.flatten(0, 1).repeat_interleave(group, dim=0)
        entries = slots < num_slots
        self._slots = slots[entries]
        self._row_starts = F.pad(entries.sum(dim=1).cumsum(dim=0), (1, 0))
        self._cells = entries.flatten().nonzero()[:, 0]
        self._scores = slots.new_full(slots.shape, -torch.inf, dtype=torch.float32)
        with warnings.catch_warnings(action="ignore"):  # torch calls this layout beta
            self._pattern = torch.sparse_csr_tensor(
                self._row_starts,
                self._slots,
                self._scores.new_zeros(len(self._slots)),
                size=(len(slots), num_slots),
                check_invariants=False,
            )

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """queries [sequences, heads, head size]; keys and values [slots, head size]."""
        rows = queries.flatten(0, 1)
        scaled = torch.sparse.sampled_addmm(self._pattern, rows, keys.T, alpha=scoring.scale)
        scores = self._scores.put_(self._cells, scoring.capped(scaled.values()))
        weights = scoring.softmax(scores.view(*queries.shape[:2], 1, -1)).take(self._cells)
        return F.embedding_bag(
            self._slots,
            values,
            self._row_starts,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
