"""Attention over part of a context, and the merging of such parts, for the references."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.paged_kv import PagedKV

# The references hold the scores of at most this many queries and keys at a time, for each head.
PART_TOKENS = 128
PART_KEYS = 1024
NO_KEYS = -1e30  # the log of an empty sum; finite, so that merging two yields no NaN


class Part(NamedTuple):
    out: Tensor  # float32 [heads, tokens, width]
    log: Tensor  # float32 [heads, tokens, 1]: log2 of the softmax's denominator

    def merge(self, other: Part | None) -> Part:
        if other is None:
            return self
        log = torch.logaddexp2(self.log, other.log)
        return Part(self.out * (self.log - log).exp2() + other.out * (other.log - log).exp2(), log)


def attend_part(scores: Tensor, values: Tensor, distance: int, scale: float) -> Part:
    """Causally, with the first token `distance` positions after the first key.

    `scores` is [heads, tokens, keys], and `values` [heads, keys, width] or [keys, width].
    """
    scores = scores * (scale * math.log2(math.e))
    if distance < scores.shape[2] - 1:
        is_later = torch.ones_like(scores[0], dtype=torch.bool).triu(distance + 1)
        scores.masked_fill_(is_later, -torch.inf)
    largest = scores.amax(dim=2, keepdim=True).clamp_min(NO_KEYS)
    weights = scores.sub_(largest).exp2_()
    denominator = weights.sum(dim=2, keepdim=True).clamp_min(1e-30)
    return Part(weights @ values / denominator, largest + denominator.log2())


def read_cache(kv: PagedKV, row: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """The true latents [positions, rank] and rotated keys [positions, rope], in float32."""
    positions = torch.arange(start, stop, device=kv.keys.device)
    slots = kv.page_table[row, positions // kv.page_size].long(), 0, positions % kv.page_size
    keys = kv.keys[slots].float()
    if kv.key_token_scales is not None:
        keys *= kv.key_token_scales[slots][:, None]
    return kv.values[slots].float() * kv.value_scale, keys
