"""Rank 0's watch on all ranks. At the first fault it names the one to blame, and ends them."""

import os
import select
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tokenmill.engine.process import pulse
from tokenmill.engine.process.lifetime import Process, describe_exit
from tokenmill.engine.process.link import Link
from tokenmill.engine.process.logs import MergedLog
from tokenmill.engine.process.messages import Beat, Close, Failed, Logged
from tokenmill.engine.process.wire import Message
from tokenmill.engine.ranks.messages import FromFollower, Progress, busy_at

# A step that takes so long will never end.
GPU_STALL_S = 60.0
CPU_STALL_S = 1800.0
# An exception may only be the echo of another rank's death, which can take this long to show.
_ECHO_S = 1.0


@dataclass
class Follower:
    rank: int
    link: Link[FromFollower]
    process: Process | None  # if rank 0 has started it
    progress: Progress | None = None  # None while it loads
    patience: pulse.Patience = field(default_factory=lambda: pulse.Patience(pulse.SILENCE_S))


class Watcher:
    """Made by the thread that steps. It has its own, as that one may hang in a collective."""

    def __init__(self, followers: Sequence[Follower], parent: Link[Any], log: MergedLog) -> None:
        self._followers, self._parent, self._log = followers, parent, log
        self._worker = threading.get_ident()
        self._all_ready = threading.Event()
        self._stall: pulse.Patience | None = None  # None while the ranks load
        self._on_gpus = self._is_stepping = self._is_dismissing = False
        self._failures: list[tuple[int, Failed]] = []
        self._echo = pulse.Patience(_ECHO_S)
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="tokenmill-watcher", daemon=True)
        self._thread.start()

    def wait_until_ready(self) -> None:
        self._all_ready.wait()

    def start_judging(self, *, on_gpus: bool) -> None:
        """Not before all have loaded: that can hold the interpreter, or the machine, for long."""
        self._on_gpus = on_gpus
        self._stall = pulse.Patience(GPU_STALL_S if on_gpus else CPU_STALL_S)
        pulse.start_beating(lambda: self._offer_to_all(Beat()))

    @contextmanager
    def stepping(self) -> Iterator[None]:
        assert self._stall is not None
        self._stall.renew()
        self._is_stepping = True
        yield
        self._is_stepping = False

    @contextmanager
    def dismissing(self) -> Iterator[None]:
        """Followers may leave from now on. Waits until they have."""
        self._is_dismissing = True
        for follower in self._followers:
            with suppress(OSError):
                follower.link.send(Close())
        yield
        self._thread.join()
        for follower in self._followers:
            if follower.process is not None:
                follower.process.wait()

    def report(self, failure: Failed) -> NoReturn:
        """Rank 0's own."""
        self._failures.append((0, failure))
        if failure.trace is not None:
            self._thread.join()
        self._end(_of_rank(0, failure))

    def _run(self) -> None:
        try:
            self._watch()
        except BaseException as fault:
            self._end(_of_rank(0, Failed.of(fault)))

    def _watch(self) -> None:
        present = {each.link.socket.fileno(): each for each in self._followers}
        sockets = select.poll()
        for descriptor in present:
            sockets.register(descriptor, select.POLLIN)
        while present:
            next_tick = time.monotonic() + pulse.BEAT_S
            while present and (left := next_tick - time.monotonic()) > 0:
                for descriptor, _ in sockets.poll(1000 * left):
                    try:
                        self._hear(present[descriptor])
                    except OSError:
                        self._on_gone(present.pop(descriptor))
                        sockets.unregister(descriptor)
            if not self._is_dismissing and (failure := self._judge()):
                self._end(failure)

    def _hear(self, follower: Follower) -> None:
        follower.patience.renew()
        while follower.link.has_message():
            match message := follower.link.receive():
                case Progress():
                    follower.progress = message
                case Logged():
                    self._log.add(follower.rank, message)
                case Failed():
                    self._failures.append((follower.rank, message))
        if not self._all_ready.is_set() and all(each.progress for each in self._followers):
            self._all_ready.set()

    def _on_gone(self, follower: Follower) -> None:
        if not self._is_dismissing:
            how = describe_exit(follower.process) if follower.process else "has died or is cut off"
            self._end(Failed(f"rank {follower.rank} {how}"))

    def _judge(self) -> Failed | None:
        if self._failures and self._echo.runs_out():
            # One that was raised on purpose is no echo.
            deliberate = [each for each in self._failures if each[1].trace is None]
            return _of_rank(*(deliberate or self._failures)[0])
        if self._stall is None:
            return None
        for follower in self._followers:
            if follower.patience.runs_out():
                return Failed(pulse.describe_silence(follower.rank, follower.patience))
        if self._is_stepping and self._stall.runs_out():
            return Failed(f"no step has ended for {self._stall.seconds:g} s: {self._find_stuck()}")
        return None

    def _find_stuck(self) -> str:
        progress = {each.rank: each.progress for each in self._followers if each.progress}
        furthest = max(each.steps for each in progress.values())
        busy = {0: busy_at(self._worker)} | {rank: each.busy_at for rank, each in progress.items()}
        suspects = [rank for rank, line in busy.items() if line]
        behind = [rank for rank in suspects if rank and progress[rank].steps < furthest]
        stuck = ", ".join(f"rank {rank} is stuck at {busy[rank]}" for rank in behind or suspects)
        if stuck and self._on_gpus and not behind:
            return f"{stuck}, perhaps waiting for another rank's GPU"
        return stuck or "every rank waits for another"

    def _offer_to_all(self, message: Message) -> None:
        for link in (self._parent, *(each.link for each in self._followers)):
            link.offer(message)

    def _end(self, failure: Failed) -> NoReturn:
        self._ending.acquire()  # for good, so that there is one verdict
        for follower in self._followers:  # first, as the parent will kill this process
            follower.link.offer(Failed(failure.reason))
        with suppress(ConnectionError):
            self._parent.send(failure)
        os._exit(1)


def _of_rank(rank: int, failure: Failed) -> Failed:
    if failure.trace is not None:
        return failure.naming(f"rank {rank}")
    return Failed(f"rank {rank}: {failure.reason}", failure.kind) if rank else failure
