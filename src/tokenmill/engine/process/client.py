"""An engine on several ranks, for `LLM`: this process only talks to rank 0's."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from queue import SimpleQueue
from typing import TypeVar

from tokenmill.config.settings import Settings
from tokenmill.engine.frontend import Frontend
from tokenmill.engine.info import EngineInfo
from tokenmill.engine.process import pulse
from tokenmill.engine.process.lifetime import Child
from tokenmill.engine.process.link import Link
from tokenmill.engine.process.logs import show_entry, show_trace
from tokenmill.engine.process.messages import (
    Abort,
    AddEach,
    Close,
    Command,
    Count,
    Counted,
    Failed,
    Found,
    Logged,
    Notice,
    Ready,
    ResetPrefixCache,
    Start,
    Stepped,
)
from tokenmill.engine.process.specs import PackedSpecs
from tokenmill.engine.ranks.torchrun import leave_if_follower
from tokenmill.engine.report import StepReport
from tokenmill.errors import SettingsError, TokenmillError
from tokenmill.runner.timing import PhaseTimer
from tokenmill.scheduler.news import SchedulerStats
from tokenmill.scheduler.sequence import SequenceSpec

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer", Found, Ready, Counted)

_CLOSE_WAIT_S = 15  # for the ranks to free their devices, which the program may want next


def start(model: str, settings: Settings, timer: PhaseTimer) -> Frontend:
    if os.name != "posix":
        raise SettingsError("several ranks run on Linux and macOS; on Windows, use WSL")
    leave_if_follower(settings.tensor_parallel_size)
    order = Start.of(model, settings)
    engine = RemoteEngine()
    try:
        engine.send(order)
        traits = engine.wait_for(Found).traits
        timer.mark("checks")
        tokenizer = traits.load_tokenizer(settings)
        timer.mark("tokenizer")
        engine.info = engine.wait_for(Ready).info
        timer.mark("ranks")
        frontend = Frontend(engine, traits, tokenizer, traits.grammars(tokenizer), settings, timer)
    except BaseException:
        engine.kill()
        raise
    engine.on_news = frontend.wake_engine_thread
    engine.on_news()
    logger.info("ready in %s", timer.summary())
    return frontend


class RemoteEngine:
    """As `Engine`, but the ranks step by themselves: `step` sends commands and fetches a report.

    It never waits for one, which would hold up new requests. `on_news` says when to call again.
    """

    info: EngineInfo

    def __init__(self) -> None:
        self.on_news: Callable[[], None] = lambda: None
        self._added: list[SequenceSpec] = []
        self._aborted: list[int] = []
        self._reports: deque[StepReport] = deque()
        self._answers: SimpleQueue[Found | Ready | Counted | None] = SimpleQueue()  # None: no more
        self._fault: TokenmillError | None = None
        self._child = Child()
        self._link = Link[Notice](self._child.socket, Notice)
        self._reader = threading.Thread(target=self._read, name="tokenmill-ranks", daemon=True)
        self._reader.start()

    def add(self, spec: SequenceSpec) -> None:
        self._added.append(spec)

    def abort(self, sequence_id: int) -> None:
        self._aborted.append(sequence_id)

    @property
    def has_work(self) -> bool:
        return bool(self._reports or self._added or self._aborted or self._fault)

    def step(self) -> StepReport:
        self._flush()
        if self._reports:
            return self._reports.popleft()
        self._check_alive()
        return StepReport([], None, [])

    def stats(self) -> SchedulerStats:
        self._flush()
        self.send(Count())
        return self.wait_for(Counted).stats

    def reset_prefix_cache(self) -> None:
        self._flush()
        self.send(ResetPrefixCache())

    def close(self) -> None:
        self.send(Close())
        self._reader.join(_CLOSE_WAIT_S)
        self.kill()

    def kill(self) -> None:
        self._child.kill()
        self._reader.join(_CLOSE_WAIT_S)
        self._link.socket.close()

    def send(self, command: Command) -> None:
        with suppress(ConnectionError):  # the reader will say why
            self._link.send(command)

    def wait_for(self, kind: type[Answer]) -> Answer:
        self._check_alive()
        if (answer := self._answers.get()) is None:
            self._check_alive()
        assert isinstance(answer, kind)
        return answer

    def _flush(self) -> None:
        if self._added:
            specs = PackedSpecs.of(self._added)
            specs.patterns[:] = map(_without_words, specs.patterns)
            self.send(AddEach(specs))
        if self._aborted:
            self.send(Abort(self._aborted))
        self._added, self._aborted = [], []

    def _check_alive(self) -> None:
        if self._fault is not None:
            raise copy(self._fault)

    def _read(self) -> None:
        try:
            failure = self._listen()
        except ConnectionError:
            failure = Failed(f"rank 0 {self._child.kill()}")
        except BaseException as fault:
            failure = Failed.of(fault)
        self._child.kill()
        show_trace(failure)
        self._fault = failure.error()
        self._answers.put(None)
        self.on_news()

    def _listen(self) -> Failed:
        patience = pulse.Patience(pulse.SILENCE_S)
        for notice in pulse.until_silence(self._link, patience):
            match notice:
                case Stepped(report):
                    self._reports.append(report)
                    self.on_news()
                case Logged():
                    show_entry(notice)
                case Failed():
                    return notice
                case Found() | Ready() | Counted():
                    self._answers.put(notice)
        return Failed(pulse.describe_silence(0, patience))


def _without_words(spec: SequenceSpec) -> SequenceSpec:
    """The engine does not need them, and UTF-8 may refuse them."""
    if spec.params.stop or spec.params.bad_words:
        return replace(spec, params=replace(spec.params, stop=(), bad_words=()))
    return spec
