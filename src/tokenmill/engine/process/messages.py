"""What the two processes say to each other: MessagePack over a socket pair, and never pickle."""

import traceback
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np

from tokenmill.config.settings import Settings
from tokenmill.engine.info import EngineInfo
from tokenmill.engine.process.specs import PackedSpecs
from tokenmill.engine.report import StepReport
from tokenmill.engine.traits import ModelTraits
from tokenmill.errors import EngineError, FileError, ModelError, SettingsError, TokenmillError
from tokenmill.scheduler.news import SchedulerStats

T = TypeVar("T")

_LENGTH_BYTES = 4
_LARGE_BYTES = 2**16
_ERRORS = {each.__name__: each for each in (SettingsError, ModelError, FileError, EngineError)}
_THE_ENGINE = "the engine"


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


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


def pack(message: Message) -> bytes:
    return b"".join(pack_in_pieces(message))


def pack_in_pieces(message: Message) -> list[bytes | memoryview]:
    """Its length, its MessagePack, and then the memory of each large array, which is not copied."""
    large: list[memoryview] = []

    def write_array(array: object) -> tuple[str, tuple[int, ...], bytes | None]:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"a message cannot hold a {type(array).__name__}")
        if array.nbytes < _LARGE_BYTES:
            return array.dtype.str, array.shape, array.tobytes()
        large.append(_memory_of(np.ascontiguousarray(array)))
        return array.dtype.str, array.shape, None

    data = msgspec.msgpack.encode(message, enc_hook=write_array)
    return [len(data).to_bytes(_LENGTH_BYTES) + data, *large]


class Unpacker(Generic[T]):
    """Finds the messages in a stream of bytes. A large array is filled as its bytes arrive."""

    def __init__(self, kinds: Any) -> None:
        self._unfilled: deque[memoryview] = deque()
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(
            kinds, dec_hook=partial(_read_array, self._unfilled)
        )
        self._buffer = bytearray()
        self._incomplete: list[T] = []  # the message that `_unfilled` belongs to

    @property
    def is_midway(self) -> bool:
        return bool(self._unfilled or self._buffer)

    def feed(self, data: bytes) -> Iterator[T]:
        buffer = self._buffer
        buffer += self._fill(memoryview(data))
        while not self._unfilled:
            if self._incomplete:
                yield self._incomplete.pop()
            if len(buffer) < (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
                return
            self._incomplete.append(self._decoder.decode(buffer[_LENGTH_BYTES:end]))
            del buffer[:end]
            if self._unfilled:
                buffer[:] = self._fill(memoryview(bytes(buffer)))

    def _fill(self, data: memoryview) -> memoryview:
        """Returns what is left over."""
        while data and self._unfilled:
            room = self._unfilled.popleft()
            count = min(len(room), len(data))
            room[:count], data = data[:count], data[count:]
            if count < len(room):
                self._unfilled.appendleft(room[count:])
        return data


def _read_array(unfilled: deque[memoryview], _: type, fields: Any) -> np.ndarray:
    dtype, shape, data = fields
    if data is not None:
        return np.frombuffer(data, dtype).reshape(shape)
    array = np.empty(shape, dtype)
    unfilled.append(_memory_of(array))
    return array


def _memory_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
