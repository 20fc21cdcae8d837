"""Sequences in the order in which they are served."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator

from tokenmill.scheduler.sequence import Sequence


class Line:
    """The most urgent first. Those of one priority keep the order in which they joined."""

    def __init__(self) -> None:
        self._by_priority: dict[int, OrderedDict[Sequence, None]] = {}  # none of them empty
        self._priorities: list[int] = []  # its keys, sorted
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def first(self) -> Sequence:
        return next(iter(self._by_priority[self._priorities[0]]))

    def last(self) -> Sequence:
        return next(reversed(self._by_priority[self._priorities[-1]]))

    def less_urgent_than(self, sequence: Sequence) -> Iterator[Sequence]:
        """From the end of the line."""
        for priority in reversed(self._priorities):
            if priority <= sequence.spec.priority:
                return
            yield from reversed(self._by_priority[priority])

    def add(self, sequence: Sequence, *, ahead_of_equals: bool = False) -> None:
        priority = sequence.spec.priority
        if (equals := self._by_priority.get(priority)) is None:
            equals = self._by_priority[priority] = OrderedDict()
            insort(self._priorities, priority)
        equals[sequence] = None
        if ahead_of_equals:
            equals.move_to_end(sequence, last=False)
        self._length += 1

    def discard(self, sequence: Sequence) -> None:
        priority = sequence.spec.priority
        equals = self._by_priority.get(priority)
        if equals is None or sequence not in equals:
            return
        del equals[sequence]
        self._length -= 1
        if not equals:
            del self._by_priority[priority]
            del self._priorities[bisect_left(self._priorities, priority)]
