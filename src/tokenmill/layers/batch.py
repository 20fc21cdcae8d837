"""One step, as the layers see it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.attention.work import AttentionWork
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces


@dataclass(frozen=True)
class Batch:
    """Tokens are flat: decodes, then prefill chunks, then padding."""

    places: TokenPlaces
    work: AttentionWork
    caches: Sequence[PagedKV]  # by layer

    @property
    def positions(self) -> Tensor:
        return self.places.positions
