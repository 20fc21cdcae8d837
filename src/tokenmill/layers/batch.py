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

    @property
    def positions(self) -> Tensor:
        return self.places.positions
