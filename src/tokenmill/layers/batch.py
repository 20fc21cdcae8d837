"""One step, as the layers see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenmill.kernels.attention.work import AttentionWork
from tokenmill.kernels.latent.shares import AbsorbedWork
from tokenmill.kernels.latent.slices import Expansion
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces

NORMED = -1  # among taps: what leaves the final norm


class Taps:
    """Keeps the residual stream as it enters some layers. The final norm counts as one more."""

    def __init__(self, layers: Sequence[int]) -> None:
        self._layers = layers
        self._streams: dict[int, Tensor] = {}
        self.scale = 1.0  # set by a model that holds its stream divided

    def offer(self, layer: int, stream: Tensor) -> None:
        if layer in self._layers:
            self._streams[layer] = stream

    def joined(self) -> Tensor:
        """After the forward pass: [tokens, taps * hidden], in the order asked for."""
        return torch.cat([self._true_stream(layer) for layer in self._layers], dim=1)

    def _true_stream(self, layer: int) -> Tensor:
        stream = self._streams[layer]
        return stream if self.scale == 1 or layer == NORMED else stream * self.scale


@dataclass(frozen=True)
class Batch:
    """Tokens are flat: decodes, then prefill chunks, then padding."""

    places: TokenPlaces
    work: AttentionWork | AbsorbedWork
    caches: Sequence[PagedKV]  # by layer
    expansion: Expansion | None = None  # in latent attention: of the last chunks, if they are long
    shifts: Tensor | None = None  # [3, tokens], from a token's index to its positions on three axes
    taps: Taps = field(default_factory=lambda: Taps(()))

    @property
    def positions(self) -> Tensor:
        """For RoPE. The cache and the causal mask go by the index."""
        index = self.places.positions
        return index if self.shifts is None else index + self.shifts
