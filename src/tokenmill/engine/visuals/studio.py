"""Decoding and resizing in worker threads, a bounded number of bytes ahead of the engine."""

import heapq
import itertools
import threading
from collections import Counter
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from tokenmill.engine.cores import count_cores
from tokenmill.engine.request import Request
from tokenmill.engine.visuals.commission import Commission, Deliver, Part
from tokenmill.engine.visuals.sketch import Sketch
from tokenmill.errors import RequestError

AHEAD_BYTES = 256 << 20  # a hundred pictures of 720p
_MOST_PAINTERS = 8  # each holds one whole image, and a copy or two while it converts and resizes

_Line = list[tuple[int, int, Commission]]  # a heap, by priority and then by arrival


class Studio:
    """Safe to use from any thread, and never waits. Its threads start with the first image.

    Pixels count against the budget until the engine has admitted their request. From then on its
    KV cache bounds them, and the next ones are ready by the time that it has room again.

    Requests that have begun take turns with the painters, so that many or huge images delay
    another's by only one.
    """

    def __init__(self) -> None:
        self.painters: Executor = ThreadPoolExecutor(count_painters(), "tokenmill-painter")
        self._line: _Line = []
        self._turns: _Line = []  # those that have begun, and have untaken parts
        self._arrivals = itertools.count()
        self._begun: set[Commission] = set()
        self._held_bytes: Counter[int] = Counter()  # by priority
        self._lock = threading.Lock()

    def order(self, request: Request, sketch: Sketch, deliver: Deliver) -> None:
        """`deliver` is called in a painter's thread, unless the request has ended by then."""
        # A video of any length can begin, and leaves room for other requests' images. Tiny images
        # take more of the interpreter than of memory, so that thousands would starve the engine.
        size = min(max(sketch.pixel_bytes, AHEAD_BYTES // 1024), AHEAD_BYTES // 2)
        commission = Commission(sketch, deliver, request.prepared.priority, size)
        request.on_leaving_line = partial(self._release, commission)
        with self._lock:
            self._join(self._line, commission)
        self._begin_what_fits()

    def close(self) -> None:
        """Images that are being decoded are left to finish."""
        with self._lock:
            unwanted = [*self._begun, *(commission for _, _, commission in self._line)]
        for commission in unwanted:
            commission.drop()
        self.painters.shutdown(wait=False)

    def _release(self, commission: Commission) -> None:
        commission.drop()
        with self._lock:
            if commission in self._begun:
                self._begun.remove(commission)
                self._held_bytes -= Counter({commission.priority: commission.size})
        self._begin_what_fits()

    def _join(self, line: _Line, commission: Commission) -> None:
        heapq.heappush(line, (commission.priority, next(self._arrivals), commission))

    def _begin_what_fits(self) -> None:
        while parts := self._begin_next():
            for _ in range(parts):
                try:
                    self.painters.submit(self._paint_next)
                except RuntimeError as error:  # Python is exiting, or out of threads
                    if turn := self._take_turn():
                        turn[0].finish(turn[1], RequestError(f"images cannot be decoded: {error}"))

    def _paint_next(self) -> None:
        if turn := self._take_turn():
            turn[0].paint(turn[1])

    def _take_turn(self) -> tuple[Commission, Part] | None:
        with self._lock:
            if not _has_wanted(self._turns):
                return None
            _, _, commission = heapq.heappop(self._turns)
            part = commission.untaken.popleft()
            if commission.untaken:
                self._join(self._turns, commission)
            return commission, part

    def _begin_next(self) -> int:
        """How many parts that adds."""
        with self._lock:
            if not (_has_wanted(self._line) and self._fits(self._line[0][-1])):
                return 0
            _, _, commission = heapq.heappop(self._line)
            self._begun.add(commission)
            self._held_bytes[commission.priority] += commission.size
            self._join(self._turns, commission)
            return len(commission.untaken)

    def _fits(self, commission: Commission) -> bool:
        """Urgent requests have as much room again, or they could not get by to preempt others."""
        held, room = self._held_bytes, AHEAD_BYTES - commission.size
        before_it = sum(size for priority, size in held.items() if priority <= commission.priority)
        return before_it <= room and held.total() <= room + AHEAD_BYTES


def _has_wanted(line: _Line) -> bool:
    """Leaves the first of those at its front."""
    while line and not line[0][-1].is_wanted:
        heapq.heappop(line)
    return bool(line)


def count_painters() -> int:
    return min(max(count_cores(), 2), _MOST_PAINTERS)
