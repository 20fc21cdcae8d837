"""What the runner needs from a way of drafting. No method may wait for the device."""

from abc import ABC, abstractmethod

from torch import Tensor

from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.layers.batch import Batch
from tokenmill.runner.inputs import Inputs
from tokenmill.runner.planning import Planners
from tokenmill.scheduler.sequence import Sequence


class Drafter(ABC):
    """Its tables have a spare last row, where padding's row of -1 lands."""

    taps: tuple[int, ...] = ()  # the target's layers whose input it needs
    planners: Planners | None = None  # if it attends

    def admit(self, sequences: list[Sequence]) -> None:  # noqa: B027
        """These have just been given a row. Only rank 0 hears of it."""

    @abstractmethod
    def propose(self, last: Inputs, depth: int) -> Tensor:
        """Int32 [sequences, depth]: guesses at what follows each one's last token."""

    def observe(self, batch: Batch) -> None:  # noqa: B027
        """After every forward pass of the target."""

    @abstractmethod
    def absorb(self, places: TokenPlaces, following: Tensor, ends: Tensor | slice) -> None:
        """Learn the token that follows each of that pass's tokens.

        `ends` picks the last that stood of each sequence that sampled. Later ones mean nothing.
        """
