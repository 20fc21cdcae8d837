"""A prompt's images and videos, as plain data for the scheduler and the encoder."""

from bisect import bisect_left, bisect_right
from collections.abc import MutableMapping
from dataclasses import dataclass, replace
from hashlib import sha256
from operator import attrgetter
from typing import Self

import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class Picture:
    """What is encoded by itself into a run of tokens: an image, a tile of one, or two frames."""

    start: int  # in the prompt
    tokens: int
    pixels: np.ndarray  # [frames, height, width, 3]: resized, and from 0 to 255
    key: bytes  # stands for the pixels and their shape

    @classmethod
    def of(cls, pixels: np.ndarray, start: int, tokens: int) -> Self:
        pixels = np.ascontiguousarray(pixels)
        digest = sha256(str(pixels.shape).encode())
        digest.update(pixels.data)
        return cls(start, tokens, pixels, digest.digest())

    @property
    def stop(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True, slots=True, eq=False)
class Media:
    """Pictures are bound to positions, so a placeholder's id anywhere else is an ordinary token."""

    pictures: list[Picture]  # in order
    # For RoPE on three axes, int32 [3, n]: each token's positions less its index. The last column
    # is that of the first token after the last picture, and holds for all that follow.
    shifts: np.ndarray | None = None

    def share_pixels(self, by_key: MutableMapping[bytes, np.ndarray]) -> None:
        """Trades its pixels for equal ones that are held already."""
        self.pictures[:] = [
            replace(each, pixels=by_key.setdefault(each.key, each.pixels)) for each in self.pictures
        ]

    def within(self, start: int, stop: int) -> list[Picture]:
        """The pictures that have any of these tokens."""
        first = bisect_right(self.pictures, start, key=attrgetter("stop"))
        return self.pictures[first : bisect_left(self.pictures, stop, key=attrgetter("start"))]

    def shifts_of(self, start: int, stop: int) -> np.ndarray | None:
        if self.shifts is None:
            return None
        return self.shifts.take(np.arange(start, stop), axis=1, mode="clip")

    def fingerprint(self, start: int, stop: int) -> bytes:
        """All that their ids do not say of these tokens, given those before them."""
        pictures = self.within(start, stop)
        marks = b"".join(each.key + each.start.to_bytes(4) for each in pictures)
        shifts = self.shifts_of(start, stop) if pictures else None
        return marks if shifts is None else marks + shifts.tobytes()
