"""How the products of queries and keys become attention's weights."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None = None  # a scaled score s becomes softcap * tanh(s / softcap)
    sinks: Tensor | None = None  # float32 [heads]: one more logit in the softmax, with no value

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None

    def capped(self, scores: Tensor) -> Tensor:
        """Of scaled scores. It comes before any mask, which it would undo."""
        return scores if self.softcap is None else (scores / self.softcap).tanh_() * self.softcap

    def softmax(self, scores: Tensor) -> Tensor:
        """Over [..., heads, tokens, keys]. What a sink takes is missing from the sum."""
        if self.sinks is None:
            return scores.softmax(dim=-1)
        sinks = self.sinks[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]
