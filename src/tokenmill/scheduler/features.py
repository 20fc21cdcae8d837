"""Which pictures are encoded in a step, and where their features lie."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenmill.media.pictures import Picture
from tokenmill.scheduler.plan import TEXT, Encoding
from tokenmill.scheduler.sequence import SequenceSpec

_Key = tuple[bytes, bytes]  # the salt and the picture's: a hit would tell of another's images


@dataclass(frozen=True)
class FeatureRoom:
    """In tokens. Each takes a slot of the encoder's table."""

    slots: int  # at least as many as the largest picture has
    per_step: int  # encoded; a step's first picture may be larger


class FeatureTable:
    """No sequence owns features, so none can leak them: only the step being planned holds any.

    The others stay for reuse until their slots are wanted, the least recently used going first. A
    picture that a chunk ends in is the last to go, and would only be encoded again.
    """

    def __init__(self, room: FeatureRoom) -> None:
        self._room = room
        self._free = np.arange(room.slots, dtype=np.int32)
        self._slots_of: OrderedDict[_Key, np.ndarray] = OrderedDict()
        self._held: set[_Key] = set()
        self._num_held = self._num_encoded = 0

    def begin_step(self) -> None:
        self._held.clear()
        self._num_held = self._num_encoded = 0

    def reach(self, spec: SequenceSpec, start: int, stop: int) -> int:
        """Where a chunk must end for this step to have its features. The first always advances."""
        seen, held, encoded = set(self._held), self._num_held, self._num_encoded
        for key, picture in _pictures(spec, start, stop):
            if key in seen:
                continue
            seen.add(key)
            held += picture.tokens
            new = 0 if key in self._slots_of else picture.tokens
            exceeds_budget = new and encoded and encoded + new > self._room.per_step
            if exceeds_budget or held > self._room.slots:
                return max(start, picture.start)
            encoded += new
        return stop

    def claim(
        self, spec: SequenceSpec, start: int, stop: int, encodings: list[Encoding]
    ) -> np.ndarray | None:
        """The slot of each token of a chunk within reach. What is missing joins `encodings`."""
        pictures = list(_pictures(spec, start, stop))
        if not pictures:
            return None
        slots = np.full(stop - start, TEXT, dtype=np.int32)
        # Those that are here go first, or they might make room for the others.
        for key, picture in sorted(pictures, key=lambda each: each[0] not in self._slots_of):
            if key not in self._slots_of:
                self._slots_of[key] = self._take(picture.tokens)
                encodings.append(Encoding(picture.pixels, self._slots_of[key]))
                self._num_encoded += picture.tokens
            self._slots_of.move_to_end(key)
            self._num_held += 0 if key in self._held else picture.tokens
            self._held.add(key)
            first, last = max(start, picture.start), min(stop, picture.stop)
            own = self._slots_of[key][first - picture.start : last - picture.start]
            slots[first - start : last - start] = own
        self._slots_of.move_to_end(pictures[-1][0])
        return slots

    def clear(self) -> None:
        self._slots_of.clear()
        self._free = np.arange(self._room.slots, dtype=np.int32)

    def _take(self, count: int) -> np.ndarray:
        while len(self._free) < count:
            key, freed = self._slots_of.popitem(last=False)
            assert key not in self._held
            self._free = np.concatenate([self._free, freed])
        taken, self._free = self._free[:count].copy(), self._free[count:]
        return taken


def _pictures(spec: SequenceSpec, start: int, stop: int) -> Iterator[tuple[_Key, Picture]]:
    for picture in spec.media.within(start, stop) if spec.media else ():
        yield (spec.cache_salt, picture.key), picture
