"""The thread that owns the engine. Only plain data goes in and comes out."""

from __future__ import annotations

import logging
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from copy import copy
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from tokenmill.engine.info import EngineInfo
from tokenmill.engine.report import StepReport
from tokenmill.errors import EngineError
from tokenmill.scheduler.news import SchedulerStats
from tokenmill.scheduler.sequence import SequenceSpec

logger = logging.getLogger(__name__)

T = TypeVar("T")

_STOP_TIMEOUT_S = 60  # far beyond any step; a hung device must not keep the process from exiting


class Steppable(Protocol):
    """An `Engine`, or what stands for one in other processes."""

    info: EngineInfo

    def add(self, spec: SequenceSpec) -> None: ...

    def abort(self, sequence_id: int) -> None: ...

    @property
    def has_work(self) -> bool: ...

    def step(self) -> StepReport: ...

    def stats(self) -> SchedulerStats: ...

    def reset_prefix_cache(self) -> None: ...

    def close(self) -> None: ...


class Listener(Protocol):
    """Called in the engine's thread."""

    def on_step(self, report: StepReport) -> Iterable[int]:
        """Returns sequences to drop."""

    def on_abort(self, sequence_ids: Iterable[int]) -> None: ...

    def on_stop(self, error: EngineError) -> None:
        """The last call. No sequence that is still open will get another token."""


class EngineThread:
    """Steps the engine while it has work, and otherwise sleeps until a command comes."""

    def __init__(self, engine: Steppable, listener: Listener) -> None:
        self._engine = engine
        self._listener = listener
        # SimpleQueue may be used from a finalizer, which can interrupt any code. None means stop.
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._end: EngineError | None = None
        self._calls: set[Future[Any]] = set()
        # Held while a command is accepted, so that none slips in unanswered as the thread ends.
        self.accepting = threading.RLock()
        # Python waits for other threads before it runs the exit hook that would stop this one.
        self._thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self._thread.start()

    def check_running(self) -> None:
        if self._end is not None:
            raise copy(self._end) from self._end.__cause__
        if not self._thread.is_alive():
            raise EngineError("an LLM cannot be used in a forked process; create it after the fork")

    def add(self, specs: Sequence[SequenceSpec]) -> None:
        with self.accepting:
            self.check_running()
            self.add_later(lambda: specs)

    def add_later(self, decide: Callable[[], Iterable[SequenceSpec]]) -> None:
        """Adds what `decide` returns between two steps. Does nothing once the thread has ended."""

        def add_all() -> None:
            for spec in decide():
                self._engine.add(spec)

        with self.accepting:
            if self._end is None:
                self._commands.put(add_all)

    def abort(self, sequence_ids: Sequence[int]) -> None:
        def abort_all() -> None:
            self._drop(sequence_ids)
            self._listener.on_abort(sequence_ids)

        self._commands.put(abort_all)

    def stats(self) -> SchedulerStats:
        return self._call(lambda: self._engine.stats())

    def reset_prefix_cache(self) -> None:
        self._call(lambda: self._engine.reset_prefix_cache())

    def wake(self) -> None:
        """For when the engine has found work by itself."""
        self._commands.put(lambda: None)

    def stop(self) -> None:
        """Fails what is still open, and returns once the engine's memory is free."""
        self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOP_TIMEOUT_S)

    def _call(self, function: Callable[[], T]) -> T:
        """Runs `function` between two steps."""
        if threading.current_thread() is self._thread:
            self.check_running()
            return function()
        answer: Future[Any] = Future()
        with self.accepting:
            self.check_running()
            self._calls.add(answer)
            answer.add_done_callback(self._calls.discard)
            self._commands.put(lambda: answer.set_result(function()))
        result: T = answer.result()
        return result

    def _run(self) -> None:
        try:
            while self._run_commands():
                self._drop(self._listener.on_step(self._engine.step()))
            end = EngineError("the LLM has been shut down")
        except EngineError as fault:
            logger.error("%s", fault)
            end = copy(fault)  # without its frames
        except BaseException as fault:
            logger.exception("the engine failed")
            traceback.clear_frames(fault.__traceback__)  # their variables hold device memory
            end = EngineError(f"the engine failed: {type(fault).__name__}: {fault}")
            end.__cause__ = fault
        self._wind_up(end)

    def _run_commands(self) -> bool:
        """Returns True when there is a step to take, and False when told to stop."""
        while not (self._commands.empty() and self._engine.has_work):
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _drop(self, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            self._engine.abort(sequence_id)

    def _wind_up(self, end: EngineError) -> None:
        with self.accepting:
            self._end = end
        while not self._commands.empty():  # they may hold pixels
            self._commands.get()
        for answer in list(self._calls):
            answer.set_exception(copy(end))
        self._listener.on_stop(end)
        try:
            self._engine.close()
        except Exception:  # a device that has faulted may refuse even this
            logger.warning("the engine did not close cleanly", exc_info=True)
        del self._engine  # handles may keep this object for long
