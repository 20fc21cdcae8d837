"""Reading the parent's commands between two steps."""

import select
import time
from collections.abc import Iterator

from tokenmill.engine.process.link import Link
from tokenmill.engine.process.messages import Command

_TURN_S = 0.02  # some 20 MB; the longest that running requests wait for another's images


class Inbox(Link[Command]):
    """A socket holds a tenth of one picture. Reading only what it holds would take a step for each
    tenth, and reading on to the end of a long video would stall every stream.
    """

    def commands(self, *, wait: bool) -> Iterator[Command]:
        """Those that arrive within one turn. With `wait`, at least one."""
        if wait:
            yield self.receive()
        deadline = time.monotonic() + _TURN_S
        while (left := deadline - time.monotonic()) > 0:
            if not self._is_ready(select.POLLIN, left if self._unpacker.is_midway else 0):
                break
            self._read()
        while self._received:
            yield self._received.popleft()
