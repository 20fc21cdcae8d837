"""Whether the running sequences will outgrow the cache, if one more joins them.

A preempted sequence is computed twice. That is a fair price for a larger batch while reading the
weights is a step's cost, but a large batch gains almost nothing from one more. In doubt the
forecast is hopeful, as preemption still mends its mistakes.
"""

from collections import deque
from collections.abc import Collection
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from tokenmill.scheduler.geometry import Windows
from tokenmill.scheduler.sequence import Sequence

LARGE_BATCH = 256
RECENT = 128  # answers whose lengths are remembered; at first, all count as empty


class Forecast:
    """Its unit of time is the steps that fill a page."""

    def __init__(self, page_size: int, windows: Windows) -> None:
        self._page_size = page_size
        self._growth = windows.count(None)  # a window's pages soon stop growing
        self._answers: deque[int] = deque([0] * RECENT, maxlen=RECENT)
        self._usual_answer = 0
        self._demand: NDArray[np.int64] | None = None  # by time: pages beyond those held now

    def note_answer(self, sequence: Sequence) -> None:
        """However it has ended: a stop string, too, ends it by an abort."""
        length = len(sequence.tokens) - len(sequence.spec.prompt)
        if length and _may_stop(sequence):
            self._answers.append(length)

    def begin_step(self) -> None:
        self._demand = None

    def admits(self, newcomer: Sequence, decoding: Collection[Sequence], spare: int) -> bool:
        """With `spare` pages free after its prefill. If so, it counts for the rest of the step."""
        if len(decoding) < LARGE_BATCH:
            return True
        if self._demand is None:
            self._usual_answer = median_low(self._answers)
            self._demand = self._demand_of(decoding)
        own = self._demand_of([newcomer])
        short, long = sorted((self._demand, own), key=len)
        demand = long + short[-1]
        demand[: len(short)] += short - short[-1]
        if demand[: len(own) - 1].max() > spare:  # what follows its end is not its doing
            return False
        self._demand = demand
        return True

    def _demand_of(self, sequences: Collection[Sequence]) -> NDArray[np.int64]:
        """Up to the time at which all have ended."""
        lengths = np.array([len(each.tokens) for each in sequences])
        ends = np.array([self._expected_length(each) for each in sequences])
        held = -(-lengths // self._page_size)
        gone_at = 1 + np.maximum(-(-ends // self._page_size) - held, 0)
        running = len(sequences) - np.bincount(gone_at).cumsum()
        freed = np.bincount(gone_at, weights=held).cumsum().astype(np.int64)
        demand: NDArray[np.int64] = self._growth * (running * np.arange(len(running)) - freed)
        return demand

    def _expected_length(self, sequence: Sequence) -> int:
        """`max_tokens` is often the whole context, so it counts only if nothing else can stop."""
        if not _may_stop(sequence):
            return sequence.max_length
        return min(len(sequence.spec.prompt) + self._usual_answer, sequence.max_length)


def _may_stop(sequence: Sequence) -> bool:
    return bool(sequence.stop_ids or sequence.spec.params.stop)
