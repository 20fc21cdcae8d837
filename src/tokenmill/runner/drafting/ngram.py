"""Drafts that are copied from earlier in the sequence."""

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.launch import next_power_of_2
from tokenmill.kernels.ngram import OVERWRITTEN, continue_matches
from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.kernels.transfer import upload
from tokenmill.runner.capacity import Capacity
from tokenmill.runner.drafting.drafter import Drafter
from tokenmill.runner.inputs import Inputs
from tokenmill.scheduler.sequence import Sequence

MOST_REMEMBERED = 32_768  # of a sequence's last tokens


class NgramDrafter(Drafter):
    """The search runs on the device, as the host does not yet know the last step's tokens."""

    def __init__(self, longest: int, capacity: Capacity, device: torch.device) -> None:
        self._longest = longest
        self._width = min(next_power_of_2(capacity.max_model_len + OVERWRITTEN), MOST_REMEMBERED)
        rows = capacity.max_num_seqs + 1
        self._history = torch.empty(rows, self._width, dtype=torch.int32, device=device)

    def admit(self, sequences: list[Sequence]) -> None:
        """No step will show the tokens of a cached prefix."""
        if not sequences:
            return
        cells, tokens = [], []
        for sequence in sequences:
            kept, length = sequence.tokens[-self._width :], len(sequence.tokens)
            positions = np.arange(length - len(kept), length)
            cells.append(sequence.row * self._width + positions % self._width)
            tokens += kept
        where, what = upload(np.stack([np.concatenate(cells), tokens]), self._history.device)
        self._history.view(-1)[where] = what.int()

    def propose(self, last: Inputs, depth: int) -> Tensor:
        places = last.places
        return continue_matches(self._history, places.rows, places.positions, depth, self._longest)

    def absorb(self, places: TokenPlaces, following: Tensor, ends: Tensor | slice) -> None:
        self._history[places.rows, (places.positions + 1) % self._width] = following
