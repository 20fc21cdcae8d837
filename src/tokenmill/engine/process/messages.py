"""What the two processes say to each other."""

import traceback
from dataclasses import asdict, replace
from typing import Any, Self

import msgspec

from tokenmill.config.settings import Settings
from tokenmill.engine.info import EngineInfo
from tokenmill.engine.process.specs import PackedSpecs
from tokenmill.engine.process.wire import Message
from tokenmill.engine.report import StepReport
from tokenmill.engine.traits import ModelTraits
from tokenmill.errors import EngineError, FileError, ModelError, SettingsError, TokenmillError
from tokenmill.scheduler.news import SchedulerStats

_ERRORS = {each.__name__: each for each in (SettingsError, ModelError, FileError, EngineError)}
_THE_ENGINE = "the engine"


class Start(Message):
    model: str
    settings: dict[str, Any]

    @classmethod
    def of(cls, model: str, settings: Settings) -> Self:
        values = asdict(settings)
        for name, value in {"model": model, **values}.items():
            try:
                msgspec.msgpack.encode(value)
            except (TypeError, ValueError, OverflowError) as error:
                raise SettingsError(
                    f"{name} goes to another process, so it must be plain data: {error}"
                ) from None
        return cls(model, values)


class Add(Message):
    """Whole requests, each of which stands for all its choices."""

    specs: PackedSpecs


class AddEach(Message):
    """Single choices."""

    specs: PackedSpecs


class Abort(Message):
    sequence_ids: list[int]


class ResetPrefixCache(Message):
    pass


class Count(Message):
    """Asks for `Counted`."""


class Close(Message):
    """The end, through no fault."""


Command = Start | Add | AddEach | Abort | ResetPrefixCache | Count | Close


class Found(Message):
    """The model has passed the quick checks, and its weights are about to load."""

    traits: ModelTraits


class Ready(Message):
    facts: dict[str, Any]
    stats: SchedulerStats

    @classmethod
    def of(cls, info: EngineInfo, stats: SchedulerStats) -> Self:
        return cls(asdict(replace(info, cost=None)), stats)

    @property
    def info(self) -> EngineInfo:
        return EngineInfo(**self.facts)


class Stepped(Message):
    report: StepReport
    stats: SchedulerStats


class Counted(Message):
    stats: SchedulerStats


class Beat(Message):
    """Rank 0 of several lives. After the first of these, its silence is a fault."""


class Logged(Message):
    level: int
    text: str


class Failed(Message):
    """The last message."""

    reason: str
    kind: str = EngineError.__name__
    trace: str | None = None  # of an exception that was not raised on purpose

    @classmethod
    def of(cls, fault: BaseException) -> Self:
        if isinstance(fault, TokenmillError):
            kinds = (name for name, kind in _ERRORS.items() if isinstance(fault, kind))
            return cls(encodable(str(fault)), next(kinds, EngineError.__name__))
        return cls(
            encodable(f"{_THE_ENGINE} failed: {type(fault).__name__}: {fault}"),
            trace=encodable("".join(traceback.format_exception(fault)).rstrip()),
        )

    def naming(self, culprit: str) -> Self:
        """For one with a trace."""
        return msgspec.structs.replace(self, reason=culprit + self.reason.removeprefix(_THE_ENGINE))

    def error(self) -> TokenmillError:
        return _ERRORS[self.kind](self.reason)


Notice = Found | Ready | Stepped | Counted | Beat | Logged | Failed


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
