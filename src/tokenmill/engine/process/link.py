"""A socket between two processes that carries whole messages."""

import select
import socket
import threading
from collections import deque
from contextlib import suppress
from typing import Any, Generic, TypeVar

from tokenmill.engine.process.wire import Message, Unpacker, pack

T = TypeVar("T")

_READ_BYTES = 1 << 18
_TURN_S = 0.05  # enough for another thread's message, if anyone is reading


class Link(Generic[T]):
    """Any thread may send, and one receives. Raises ConnectionError once the other end is gone."""

    def __init__(self, connection: socket.socket, kinds: Any) -> None:
        self.socket = connection
        self._unpacker = Unpacker[T](kinds)
        self._received: deque[T] = deque()
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        self.send_packed(pack(message))

    def send_packed(self, data: bytes) -> None:
        with self._sending:
            self.socket.sendall(data)

    def offer(self, message: Message) -> None:
        """Sends a short message, unless that would mean waiting or the other end is gone."""
        if self._sending.acquire(timeout=_TURN_S):
            try:
                with suppress(OSError):
                    if self._is_ready(select.POLLOUT, 0):
                        self.socket.sendall(pack(message))
            finally:
                self._sending.release()

    def receive(self) -> T:
        while not self._received:
            self._read()
        return self._received.popleft()

    def has_message(self, wait_s: float = 0) -> bool:
        while not self._received and self._is_ready(select.POLLIN, wait_s):
            self._read()
        return bool(self._received)

    def _is_ready(self, event: int, wait_s: float) -> bool:
        poll = select.poll()  # select() fails in a program that has over 1,024 open files
        poll.register(self.socket, event)
        return bool(poll.poll(1000 * wait_s))

    def _read(self) -> None:
        if not (data := self.socket.recv(_READ_BYTES)):
            raise ConnectionResetError("the other process has closed its end")
        self._received += self._unpacker.feed(data)
