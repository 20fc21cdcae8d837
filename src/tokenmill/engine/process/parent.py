"""Starting and watching the engine's process, from an event loop."""

import asyncio
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, cast

from tokenmill.config.settings import Settings
from tokenmill.engine.process import pulse
from tokenmill.engine.process.lifetime import Child
from tokenmill.engine.process.logs import show_entry, show_trace
from tokenmill.engine.process.messages import (
    Abort,
    Add,
    Beat,
    Close,
    Command,
    Failed,
    Found,
    Logged,
    Notice,
    Ready,
    Start,
    Stepped,
)
from tokenmill.engine.process.specs import PackedSpecs
from tokenmill.engine.process.wire import Unpacker, pack_in_pieces
from tokenmill.engine.traits import ModelTraits
from tokenmill.errors import EngineError
from tokenmill.scheduler.sequence import SequenceSpec

_CLOSE_WAIT_S = 3  # with the default shutdown_timeout, within the 30 s that supervisors allow


class EngineProcess(asyncio.Protocol):
    """Belongs to one event loop. Set `on_step` before adding requests."""

    on_step: Callable[[Stepped], None]

    def __init__(self, settings: Settings) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[EngineError] = loop.create_future()  # why
        self._found: asyncio.Future[ModelTraits] = loop.create_future()
        self._ready: asyncio.Future[Ready] = loop.create_future()
        self._gone: asyncio.Future[None] = loop.create_future()
        self._unpacker = Unpacker[Notice](Notice)
        self._patience: pulse.Patience | None = None  # from the first beat on
        self._settings = settings
        self._child = Child()

    async def start(self, model: str) -> ModelTraits:
        """Returns once the model is found. Its weights load meanwhile."""
        await self._loop.create_unix_connection(lambda: self, sock=self._child.socket)
        self._send(Start.of(model, self._settings))
        await self._unless_ended(self._found)
        return self._found.result()

    async def ready(self) -> Ready:
        await self._unless_ended(self._ready)
        return self._ready.result()

    def add(self, specs: Sequence[SequenceSpec]) -> None:
        """Takes a `Sequencer`'s specs."""
        self._send(Add(PackedSpecs.of(specs)))

    def abort(self, sequence_ids: Sequence[int]) -> None:
        self._send(Abort(list(sequence_ids)))

    async def close(self) -> None:
        """As `kill`, but ranks elsewhere get to hear that this is no fault."""
        if not self.ended.done():
            self._end("the server has shut down")
            self._send(Close())
            await asyncio.wait([self._gone], timeout=_CLOSE_WAIT_S)
        self.kill()

    def kill(self) -> None:
        self._end("the server has shut down")
        self._child.kill()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._patience is not None:
            self._patience.renew()
        for notice in self._unpacker.feed(data):
            match notice:
                case Stepped():
                    self.on_step(notice)
                case Beat() if self._patience is None:
                    self._patience = pulse.Patience(pulse.SILENCE_S)
                    self._tick(self._patience)
                case Logged():
                    show_entry(notice)
                case Found(traits):
                    self._found.set_result(traits)
                case Ready():
                    self._ready.set_result(notice)
                case Failed(reason):
                    show_trace(notice)
                    self._end(reason)

    def connection_lost(self, error: Exception | None) -> None:
        self._gone.set_result(None)
        if not self.ended.done():
            who = "rank 0" if self._settings.tensor_parallel_size > 1 else "the engine's process"
            self._end(f"{who} {self._child.kill()}")

    def _tick(self, patience: pulse.Patience) -> None:
        if patience.runs_out():
            self._end(pulse.describe_silence(0, patience))
        else:
            self._loop.call_later(pulse.BEAT_S, self._tick, patience)

    def _send(self, command: Command) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(pack_in_pieces(command))

    def _end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(EngineError(reason))

    async def _unless_ended(self, stage: asyncio.Future[Any]) -> None:
        await asyncio.wait([stage, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if self.ended.done():
            raise copy(self.ended.result())
