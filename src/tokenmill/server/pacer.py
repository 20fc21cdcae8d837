"""Sharing the event loop between streams and everything else."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

_SLICE = 32  # streams; about a millisecond of work
_REST_S = 0.003


class Pacer:
    """Wakes the streams that have news a few at a time, in turn.

    A chunk costs a hundred times as much as one more token in it. So when there are more tokens
    than time, chunks grow, and new requests still reach the engine at once.
    """

    def __init__(self) -> None:
        self._due: dict[asyncio.Event, None] = {}  # a set that keeps its order
        self._next_slice: asyncio.Handle | None = None
        self._making_way = 0

    def wake_in_turn(self, events: Iterable[asyncio.Event]) -> None:
        self._due |= dict.fromkeys(events)
        if self._due and self._next_slice is None:
            self._wake_slice()

    @contextmanager
    def making_way(self) -> Iterator[None]:
        """Inside, the loop rests between slices, which leaves the interpreter to worker threads."""
        self._making_way += 1
        try:
            yield
        finally:
            self._making_way -= 1

    def _wake_slice(self) -> None:
        for event in list(islice(self._due, _SLICE)):
            del self._due[event]
            event.set()
        self._next_slice = None
        if self._due:
            rest = _REST_S if self._making_way else 0
            self._next_slice = asyncio.get_running_loop().call_later(rest, self._wake_slice)
