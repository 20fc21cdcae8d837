"""Which rank gets a sequence, when each has its own."""

from collections import OrderedDict
from itertools import takewhile

from tokenmill.scheduler.sequence import SequenceSpec

_STRIDE = 256  # tokens between the prefixes that are remembered
_MOST_PREFIXES = 1 << 16


class Dealer:
    """The one that has most of its prompt cached, unless that is clearly busier than the idlest."""

    def __init__(self, ranks: int, *, follow_prefixes: bool) -> None:
        self._follow_prefixes = follow_prefixes
        self._open = [0] * ranks
        self._rank_of: dict[int, int] = {}
        self._last_seen_on: OrderedDict[int, int] = OrderedDict()  # by the hash of a prefix

    def __len__(self) -> int:
        """How many sequences are open."""
        return len(self._rank_of)

    def deal(self, spec: SequenceSpec) -> int:
        least = min(self._open)
        rank = self._open.index(least)
        prefixes = _hash_prefixes(spec) if self._follow_prefixes else []
        if known := list(takewhile(self._last_seen_on.__contains__, prefixes)):
            familiar = self._last_seen_on[known[-1]]
            if self._open[familiar] <= least + 1 + least // 8:
                rank = familiar
        for prefix in reversed(prefixes):  # so that the longest are forgotten first
            self._last_seen_on[prefix] = rank
            self._last_seen_on.move_to_end(prefix)
        while len(self._last_seen_on) > _MOST_PREFIXES:
            self._last_seen_on.popitem(last=False)
        self._open[rank] += 1
        self._rank_of[spec.id] = rank
        return rank

    def release(self, sequence_id: int) -> int | None:
        """The rank that had it, if it was still open."""
        if (rank := self._rank_of.pop(sequence_id, None)) is not None:
            self._open[rank] -= 1
        return rank


def _hash_prefixes(spec: SequenceSpec) -> list[int]:
    hashes = [hash(spec.cache_salt)]
    for stop in range(_STRIDE, len(spec.prompt) + 1, _STRIDE):
        seen = spec.media.fingerprint(stop - _STRIDE, stop) if spec.media else b""
        hashes.append(hash((hashes[-1], seen, *spec.prompt[stop - _STRIDE : stop])))
    return hashes[1:]
