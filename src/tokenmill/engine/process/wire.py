"""Messages as a stream of bytes: MessagePack, and never pickle."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

T = TypeVar("T")

_LENGTH_BYTES = 4
_LARGE_BYTES = 2**16


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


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
