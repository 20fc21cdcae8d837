"""One step, as the layers see it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.attention.work import AttentionWork
from tokenmill.kernels.latent.shares import AbsorbedWork
from tokenmill.kernels.latent.slices import Expansion
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces


@dataclass(frozen=True)
class Batch:
    """Tokens are flat: decodes, then prefill chunks, then padding."""

    places: TokenPlaces
    work: AttentionWork | AbsorbedWork
    caches: Sequence[PagedKV]  # by layer
    expansion: Expansion | None = None  # in latent attention: of the last chunks, if they are long
    shifts: Tensor | None = None  # [3, tokens], from a token's index to its positions on three axes

    @property
    def positions(self) -> Tensor:
        """For RoPE. The cache and the causal mask go by the index."""
        index = self.places.positions
        return index if self.shifts is None else index + self.shifts
