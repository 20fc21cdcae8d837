"""What the two processes say to each other: MessagePack over a socket pair, and never pickle."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import msgspec
import numpy as np

from tokenmill.engine.report import StepReport
from tokenmill.engine.traits import ModelTraits
from tokenmill.scheduler.scheduler import SchedulerStats
from tokenmill.scheduler.sequence import SequenceSpec

T = TypeVar("T")

_LENGTH_BYTES = 4


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(Message):
    model: str
    settings: dict[str, Any]


class _Variation(NamedTuple):
    id: int
    prompt: list[int]
    max_tokens: int
    seed: int


class Add(Message):
    """Requests that differ only in their prompts. What they share may be large, and goes once."""

    first: SequenceSpec
    others: list[_Variation]

    @classmethod
    def of(cls, specs: Sequence[SequenceSpec]) -> Self:
        first, *others = specs
        return cls(first, [_Variation(s.id, s.prompt, s.max_tokens, s.seed) for s in others])

    def specs(self) -> list[SequenceSpec]:
        return [self.first, *(replace(self.first, **each._asdict()) for each in self.others)]


class Abort(Message):
    sequence_ids: list[int]


Command = Start | Add | Abort


class Found(Message):
    """The model has passed the quick checks, and its weights are about to load."""

    traits: ModelTraits


class Ready(Message):
    max_model_len: int
    max_num_seqs: int
    stats: SchedulerStats


class Stepped(Message):
    report: StepReport
    stats: SchedulerStats


class Logged(Message):
    level: int
    text: str


class Failed(Message):
    """The last message."""

    reason: str


Notice = Found | Ready | Stepped | Logged | Failed


def pack(message: Message) -> bytes:
    data = _ENCODER.encode(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


class Unpacker(Generic[T]):
    """Finds the messages in a stream of bytes."""

    def __init__(self, kinds: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(
            kinds, dec_hook=_read_array
        )
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[T]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            message = self._decoder.decode(buffer[_LENGTH_BYTES:end])
            del buffer[:end]
            yield message


def _write_array(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _read_array(_: type, fields: Any) -> np.ndarray:
    dtype, shape, data = fields
    return np.frombuffer(data, dtype).reshape(shape)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_write_array)
