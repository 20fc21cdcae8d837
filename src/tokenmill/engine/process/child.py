"""The engine's process. Its one argument is the file descriptor of its socket."""

from __future__ import annotations

import logging
import os
import select
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from tokenmill.config.settings import Settings
from tokenmill.engine.process.garbage import settle_garbage
from tokenmill.engine.process.messages import (
    Abort,
    Add,
    Command,
    Failed,
    Found,
    Logged,
    Notice,
    Ready,
    Start,
    Stepped,
    Unpacker,
    pack,
)
from tokenmill.engine.sequencer import each_choice
from tokenmill.errors import RequestError, TokenmillError
from tokenmill.runner.timing import PhaseTimer

if TYPE_CHECKING:
    from tokenmill.engine.core import Engine

logger = logging.getLogger("tokenmill")

_READ_BYTES = 1 << 18


class _Parent:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)  # or a compiler's process would hide this one's death
        self._unpacker = Unpacker[Command](Command)
        self._sending = threading.Lock()  # any thread may log

    def send(self, notice: Notice) -> None:
        data = pack(notice)
        with self._sending, suppress(ConnectionError):  # then this process is about to end
            self._socket.sendall(data)

    def commands(self, *, wait: bool) -> Iterator[Command]:
        """Those that have arrived. With `wait`, at least one."""
        while wait or select.select([self._socket], [], [], 0)[0]:
            data = self._socket.recv(_READ_BYTES)
            if not data:
                os._exit(0)
            for command in self._unpacker.feed(data):
                wait = False
                yield command


class _ForwardedLog(logging.Handler):
    def __init__(self, parent: _Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(Logged(record.levelno, _encodable(self.format(record))))


def main() -> NoReturn:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    parent = _Parent(int(sys.argv[1]))
    logger.addHandler(_ForwardedLog(parent))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        _step_forever(_start(parent), parent)
    except TokenmillError as error:
        reason = str(error)
    except BaseException as fault:
        logger.exception("the engine failed")
        reason = f"the engine failed: {type(fault).__name__}: {fault}"
    parent.send(Failed(_encodable(reason)))
    os._exit(1)  # a device that has faulted may never finish a clean exit


def _exit_with_parent() -> None:
    """The parent holds standard input open. This notices its death even in mid-load."""
    os.read(0, 1)
    os._exit(0)


def _start(parent: _Parent) -> Engine:
    timer = PhaseTimer()
    [start] = parent.commands(wait=True)
    assert isinstance(start, Start)
    from tokenmill.engine.startup import Startup  # imports torch

    timer.mark("imports")
    startup = Startup(start.model, Settings(**start.settings), timer)
    parent.send(Found(startup.traits))
    engine = startup.load_engine()
    if startup.grammars is not None:
        with suppress(RequestError):  # requests for structured output will be told
            startup.grammars.load_vocabulary()
    settle_garbage()
    timer.mark("grammars")
    logger.info("the engine started in %s", timer.summary())
    parent.send(Ready(engine.info.max_model_len, engine.info.max_num_seqs, engine.stats()))
    return engine


def _step_forever(engine: Engine, parent: _Parent) -> NoReturn:
    while True:
        for command in parent.commands(wait=not engine.has_work):
            match command:
                case Add():
                    for whole in command.specs():
                        for spec in each_choice(whole):
                            engine.add(spec)
                case Abort(sequence_ids):
                    for sequence_id in sequence_ids:
                        engine.abort(sequence_id)
        parent.send(Stepped(engine.step(), engine.stats()))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


if __name__ == "__main__":
    main()
