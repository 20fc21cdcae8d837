"""Drafts from an EAGLE-3 head."""

import torch
from torch import Tensor

from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.layers.batch import Batch
from tokenmill.models.eagle3.head import Eagle3Head
from tokenmill.runner.capacity import Capacity
from tokenmill.runner.drafting.drafter import Drafter
from tokenmill.runner.inputs import Inputs
from tokenmill.runner.kv_cache import KVCache
from tokenmill.runner.planning import make_planners


class Eagle3Drafter(Drafter):
    """Every step keeps the head's cache current, so drafting can resume at any time."""

    def __init__(self, head: Eagle3Head, capacity: Capacity, cache: KVCache) -> None:
        assert cache.draft is not None
        self._head, self._kv = head, cache.draft
        like, hidden = head.embed_tokens.weight, head.config.layer.hidden_size
        self.taps = head.config.taps
        self.planners = make_planners(head.cache_spec, like.dtype, like.device)
        # For each token of the last step, and for each row's last token that stood.
        sizes = capacity.max_num_batched_tokens, capacity.max_num_seqs + 1
        self._step_features, self._last_features = (like.new_zeros(n, hidden) for n in sizes)
        self._step_shifts, self._last_shifts = (
            None if head.rope.axes is None else like.new_zeros(3, n, dtype=torch.int32)
            for n in sizes
        )

    def propose(self, last: Inputs, depth: int) -> Tensor:
        """The rows that this caches are guesses, which `absorb` overwrites."""
        rows, tokens = last.places.rows, last.token_ids
        features, drafts = self._last_features[rows], []
        shifts = None if self._last_shifts is None else self._last_shifts[:, rows]
        for ahead in range(-1, depth - 1):
            places = TokenPlaces(rows, last.places.positions + ahead)
            batch = Batch(places, last.work, [self._kv], shifts=shifts)
            features, logits = self._head(features, tokens, batch)
            tokens = self._head.target_ids[logits.argmax(dim=1)]
            drafts.append(tokens)
        return torch.stack(drafts, dim=1)

    def observe(self, batch: Batch) -> None:
        features = self._head.fusion(batch.taps.joined())
        self._step_features[: len(features)] = features
        if self._step_shifts is not None and batch.shifts is not None:
            self._step_shifts[:, : len(features)] = batch.shifts

    def absorb(self, places: TokenPlaces, following: Tensor, ends: Tensor | slice) -> None:
        features, rows = self._step_features[: len(following)], places.rows[ends]
        self._last_features[rows] = features[ends]
        shifts = None
        if self._step_shifts is not None and self._last_shifts is not None:
            shifts = self._step_shifts[:, : len(following)]
            self._last_shifts[:, rows] = shifts[:, ends]
        self._head.remember(features, following, self._kv, places, shifts)
