"""Decoding and resizing in worker threads, a bounded number of bytes ahead of the engine."""

import heapq
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from PIL.Image import Image

from tokenmill.engine.request import Request
from tokenmill.engine.visuals.sketch import Sketch
from tokenmill.errors import RequestError
from tokenmill.media.assembly import Assembly
from tokenmill.media.pictures import Media, Picture

AHEAD_BYTES = 256 << 20  # a hundred pictures of 720p
_MOST_PAINTERS = 8  # each holds one whole image, and a copy or two while it converts and resizes

Outcome = Media | RequestError
Deliver = Callable[[Outcome], object]


class _Commission:
    """One request's pictures. Once they are delivered or unwanted, it holds no image."""

    def __init__(self, sketch: Sketch, deliver: Deliver, priority: int) -> None:
        # A video of any length can begin, and leaves room for other requests' images. Tiny images
        # take more of the interpreter than of memory, so that thousands would starve the engine.
        self.size = min(max(sketch.pixel_bytes, AHEAD_BYTES // 1024), AHEAD_BYTES // 2)
        self.priority = priority
        self.parts = len(sketch.attachments)
        self._work: tuple[Sketch, Deliver] | None = sketch, deliver
        self._done: dict[int, list[Picture] | RequestError] = {}
        self._assembly: Assembly | None = None
        self._lock = threading.Lock()

    @property
    def is_wanted(self) -> bool:
        return self._work is not None

    def drop(self) -> None:
        with self._lock:
            self._work, self._done = None, {}

    def paint(self, part: int) -> None:
        if (work := self._work) is None:
            return
        sketch, _ = work
        try:
            self._assembly = self._assembly or sketch.assemble()
            self.finish(part, self._assembly.pictures(part, self._decoded(sketch, part)))
        except RequestError as error:
            self.finish(part, RequestError(str(error)))  # without its frames, which hold pixels
        except Exception as fault:
            reason = f"cannot be resized: {type(fault).__name__}: {fault}"
            self.finish(part, RequestError(f"{sketch.attachments[part].name}: it {reason}"))

    def finish(self, part: int, result: list[Picture] | RequestError) -> None:
        """The last part to finish delivers them all, or the prompt's first error."""
        with self._lock:
            if self._work is None:
                return
            self._done[part] = result
            if len(self._done) < self.parts:
                return
            (_, deliver), done = self._work, self._done
            self._work, self._done = None, {}
        deliver(self._outcome([done[part] for part in range(self.parts)]))

    def _outcome(self, parts: list[list[Picture] | RequestError]) -> Outcome:
        pictures: list[Picture] = []
        for part in parts:
            if isinstance(part, RequestError):
                return part
            pictures += part
        assert self._assembly is not None
        return self._assembly.media(pictures)

    def _decoded(self, sketch: Sketch, part: int) -> Iterator[Image]:
        for frame in sketch.attachments[part].frames:
            if not self.is_wanted:
                raise RequestError("the request has ended")
            yield frame.decode()


class Studio:
    """Safe to use from any thread, and never waits. Its threads start with the first image.

    Pixels count against the budget until the engine has admitted their request. From then on its
    KV cache bounds them, and the next ones are ready by the time that it has room again.
    """

    def __init__(self) -> None:
        self.painters: Executor = ThreadPoolExecutor(count_painters(), "tokenmill-painter")
        self._line: list[tuple[int, int, _Commission]] = []  # by priority, then by arrival
        self._arrivals = itertools.count()
        self._begun: set[_Commission] = set()
        self._held_bytes: Counter[int] = Counter()  # by priority
        self._lock = threading.Lock()

    def order(self, request: Request, sketch: Sketch, deliver: Deliver) -> None:
        """`deliver` is called in a painter's thread, unless the request has ended by then."""
        commission = _Commission(sketch, deliver, request.prepared.priority)
        request.on_leaving_line = partial(self._release, commission)
        with self._lock:
            heapq.heappush(self._line, (commission.priority, next(self._arrivals), commission))
        self._begin_what_fits()

    def close(self) -> None:
        """Images that are being decoded are left to finish."""
        with self._lock:
            unwanted = [*self._begun, *(commission for _, _, commission in self._line)]
        for commission in unwanted:
            commission.drop()
        self.painters.shutdown(wait=False)

    def _release(self, commission: _Commission) -> None:
        commission.drop()
        with self._lock:
            if commission in self._begun:
                self._begun.remove(commission)
                self._held_bytes -= Counter({commission.priority: commission.size})
        self._begin_what_fits()

    def _begin_what_fits(self) -> None:
        while (commission := self._take_next()) is not None:
            for part in range(commission.parts):
                try:
                    self.painters.submit(commission.paint, part)
                except RuntimeError as error:  # Python is exiting, or out of threads
                    commission.finish(part, RequestError(f"images cannot be decoded: {error}"))

    def _take_next(self) -> _Commission | None:
        with self._lock:
            while self._line and not self._line[0][-1].is_wanted:
                heapq.heappop(self._line)
            if not (self._line and self._fits(self._line[0][-1])):
                return None
            _, _, commission = heapq.heappop(self._line)
            self._begun.add(commission)
            self._held_bytes[commission.priority] += commission.size
            return commission

    def _fits(self, commission: _Commission) -> bool:
        """Urgent requests have as much room again, or they could not get by to preempt others."""
        held, room = self._held_bytes, AHEAD_BYTES - commission.size
        before_it = sum(size for priority, size in held.items() if priority <= commission.priority)
        return before_it <= room and held.total() <= room + AHEAD_BYTES


def count_painters() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max(cores or 1, 2), _MOST_PAINTERS)
