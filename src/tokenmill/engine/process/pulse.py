"""Heartbeats, by which a process that is frozen is told from one that is busy."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tokenmill.engine.process.link import Link
from tokenmill.engine.process.messages import Beat

T = TypeVar("T")

BEAT_S = 0.5
SILENCE_S = 8.0


def start_beating(beat: Callable[[], None]) -> None:
    """`beat` must never wait for its listener, who may be suspended."""

    def beat_forever() -> None:
        while True:
            beat()
            time.sleep(BEAT_S)

    threading.Thread(target=beat_forever, name="tokenmill-pulse", daemon=True).start()


class Patience:
    """Counts its owner's ticks, not the time: while the owner was suspended, nobody was late."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._ticks = 0

    def renew(self) -> None:
        self._ticks = 0

    def runs_out(self) -> bool:
        """Call every `BEAT_S`."""
        self._ticks += 1
        return self._ticks * BEAT_S > self.seconds


def until_silence(link: Link[T], patience: Patience) -> Iterator[T]:
    """Rank 0's messages, less its beats. Before the first of those, any silence is allowed."""
    is_beating = False
    while True:
        while not link.has_message(BEAT_S):
            if is_beating and patience.runs_out():
                return
        patience.renew()
        if isinstance(message := link.receive(), Beat):
            is_beating = True
        else:
            yield message


def describe_silence(rank: int, patience: Patience) -> str:
    return f"rank {rank} has not answered for {patience.seconds:g} s: it is frozen or cut off"
