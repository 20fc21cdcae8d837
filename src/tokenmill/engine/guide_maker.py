"""Compiling constraints beside the step loop, which a large grammar would hold up."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue

from tokenmill.engine.guide import Guide
from tokenmill.scheduler.sequence import SequenceSpec
from tokenmill.text.grammar import Grammars

_THREADS = 4  # more than one, so that a slow grammar does not delay the quick ones


class GuideMaker:
    """For one thread at a time. Its own threads start with the first constraint."""

    def __init__(self, grammars: Grammars | None, vocab_size: int) -> None:
        self._grammars = grammars
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="tokenmill-grammar")
        self._pending: dict[int, Future[Guide]] = {}
        self._done: SimpleQueue[int] = SimpleQueue()

    def __len__(self) -> int:
        """How many guides have been ordered and not yet taken."""
        return len(self._pending)

    def order(self, spec: SequenceSpec) -> None:
        sequence_id, done = spec.id, self._done
        future = self._threads.submit(Guide, spec, self._grammars, self._vocab_size)
        future.add_done_callback(lambda _: done.put(sequence_id))
        self._pending[sequence_id] = future

    def cancel(self, sequence_id: int) -> None:
        if (future := self._pending.pop(sequence_id, None)) is not None:
            future.cancel()

    def take_done(self, timeout: float) -> list[tuple[int, Future[Guide]]]:
        """By sequence id. Waits up to `timeout` seconds if none is done."""
        ids = []
        with suppress(Empty):
            ids.append(self._done.get(timeout=timeout))
            while True:
                ids.append(self._done.get_nowait())
        return [(each, self._pending.pop(each)) for each in sorted(ids) if each in self._pending]

    def close(self) -> None:
        """Returns once the threads have ended."""
        self._threads.shutdown(cancel_futures=True)
        self._pending.clear()
