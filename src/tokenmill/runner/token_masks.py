"""What a constraint allows in a step, as the engine hands it to the sampler."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class TokenMasks(NamedTuple):
    """The tokens that some rows of logits are confined to, on the host."""

    indices: NDArray[np.int32]  # [m]: of those rows, ascending
    bits: NDArray[np.int32]  # [m, ceil(vocab_size / 32)]: token t is bit t % 32 of word t // 32

    def within(self, part: slice) -> "TokenMasks | None":
        """For `logits[part]`."""
        start, stop = np.searchsorted(self.indices, (part.start, part.stop))
        if start == stop:
            return None
        return TokenMasks(self.indices[start:stop] - part.start, self.bits[start:stop])

    def every(self, step: int, first: int) -> "TokenMasks | None":
        """For `logits[first::step]`."""
        chosen = self.indices % step == first
        return TokenMasks(self.indices[chosen] // step, self.bits[chosen]) if chosen.any() else None

    def last_of_runs(self) -> NDArray[np.int64]:
        """The rows with a mask whose next row has none."""
        return np.setdiff1d(self.indices, self.indices - 1).astype(np.int64)
