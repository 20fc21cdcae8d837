"""Starting and watching the engine's process, from an event loop."""

import asyncio
import logging
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict
from typing import Any, cast

from tokenmill.config.settings import Settings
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
from tokenmill.engine.traits import ModelTraits
from tokenmill.errors import EngineError
from tokenmill.scheduler.sequence import SequenceSpec

logger = logging.getLogger(__name__)

_EXIT_WAIT_S = 1  # freeing a GPU can take longer, and goes on without us


class EngineProcess(asyncio.Protocol):
    """Belongs to one event loop. Set `on_step` before adding requests."""

    on_step: Callable[[Stepped], None]

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[EngineError] = loop.create_future()  # why
        self._found: asyncio.Future[ModelTraits] = loop.create_future()
        self._ready: asyncio.Future[Ready] = loop.create_future()
        self._unpacker = Unpacker[Notice](Notice)
        self._socket, theirs = socket.socketpair()
        with theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which lets requests finish
            )

    async def start(self, model: str, settings: Settings) -> ModelTraits:
        """Returns once the model is found. Its weights load meanwhile."""
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket)
        self._send(Start(model, asdict(settings)))
        await self._unless_ended(self._found)
        return self._found.result()

    async def ready(self) -> Ready:
        await self._unless_ended(self._ready)
        return self._ready.result()

    def add(self, specs: Sequence[SequenceSpec]) -> None:
        """Takes a `Sequencer`'s specs of requests that differ only in their prompts."""
        self._send(Add.of(specs))

    def abort(self, sequence_ids: Sequence[int]) -> None:
        self._send(Abort(list(sequence_ids)))

    def stop(self) -> None:
        self._end("the server has shut down")
        self._process.kill()  # it holds nothing but memory
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for notice in self._unpacker.feed(data):
            match notice:
                case Stepped():
                    self.on_step(notice)
                case Logged(level, text):
                    logger.log(level, "%s", text)
                case Found(traits):
                    self._found.set_result(traits)
                case Ready():
                    self._ready.set_result(notice)
                case Failed(reason):
                    self._end(reason)

    def connection_lost(self, error: Exception | None) -> None:
        if self.ended.done():
            return
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)
        self._end(f"the engine's process {_describe_exit(self._process.returncode)}")

    def _send(self, command: Command) -> None:
        if not self._transport.is_closing():
            self._transport.write(pack(command))

    def _end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(EngineError(reason))

    async def _unless_ended(self, stage: asyncio.Future[Any]) -> None:
        await asyncio.wait([stage, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if self.ended.done():
            raise copy(self.ended.result())


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "has stopped answering"
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), perhaps for want of memory"
    return f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
