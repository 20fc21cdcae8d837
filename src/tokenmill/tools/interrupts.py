"""Ctrl-C, SIGTERM and SIGHUP as exceptions, which can be made to wait."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn, Self

STOPS = (KeyboardInterrupt, SystemExit)


class Interrupts:
    """For the main thread. A signal that is ignored, as under nohup, stays so."""

    def __init__(self) -> None:
        self._before: dict[int, Any] = {}
        self._waiting: list[int] | None = None

    def __enter__(self) -> Self:
        for number in signal.Signals:
            is_usual = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
            if is_usual and number.name in ("SIGINT", "SIGTERM", "SIGHUP"):
                self._before[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A signal takes effect when the block has ended."""
        self._waiting = waiting = list[int]()
        try:
            yield
        finally:
            self._waiting = None
        if waiting:
            _stop(waiting[0])

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._waiting is None:
            _stop(number)
        self._waiting.append(number)


def _stop(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
