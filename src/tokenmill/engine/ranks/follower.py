"""The process of any rank but 0. If rank 0 has started it, its arguments are its two sockets."""

from __future__ import annotations

import logging
import os
import signal
import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from tokenmill.config.settings import Settings
from tokenmill.engine.process import pulse
from tokenmill.engine.process.lifetime import die_with_parent, inherited_sockets
from tokenmill.engine.process.link import Link
from tokenmill.engine.process.logs import forward_log
from tokenmill.engine.process.messages import Close, Failed, Logged
from tokenmill.engine.ranks.messages import Assignment, Progress, Source, ToFollower, busy_at
from tokenmill.engine.ranks.torchrun import Place
from tokenmill.garbage import settle_garbage
from tokenmill.runner.timing import PhaseTimer

if TYPE_CHECKING:
    from torch.distributed import Store


def main() -> NoReturn:
    die_with_parent()
    steps, watch = inherited_sockets()
    _Follower(steps, watch).run()


def follow_in_place(place: Place) -> NoReturn:
    """For a process that torchrun has started."""
    from tokenmill.engine.ranks.meeting import check_versions, join_rank_zero

    store, sockets = join_rank_zero(place)
    check_versions(store, range(1))
    with suppress(ValueError):  # only the main thread can
        for number in (signal.SIGTERM, signal.SIGINT):
            # torchrun signals all its processes, and rank 0 needs this one to finish requests.
            signal.signal(number, signal.SIG_IGN)
    sys.stdout.flush()
    os.dup2(2, 1)  # the results are rank 0's
    _Follower(*sockets, torchrun=(place, store)).run()


class _Follower:
    def __init__(
        self,
        steps: socket.socket,
        watch: socket.socket,
        torchrun: tuple[Place, Store] | None = None,
    ) -> None:
        self._steps_socket = steps
        self._link = Link[ToFollower](watch, ToFollower)
        self._torchrun = torchrun
        self._assignment: Future[Assignment] = Future()
        self._steps = 0
        self._is_dismissed = False

    def run(self) -> NoReturn:
        watcher = threading.Thread(target=self._watch, name="tokenmill-watcher", daemon=True)
        watcher.start()
        forward_log(logging.WARNING, self._send)
        # Rank 0 shows the same progress bars, and the same warnings of libraries.
        with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere):
            try:
                self._work()
            except BaseException as fault:
                self._send(Failed.of(fault))
                watcher.join()  # if it left now, its neighbours would fail too, and hide the cause
        os._exit(0)

    def _work(self) -> None:
        # These import torch.
        from tokenmill.checkpoint.hub import locate
        from tokenmill.engine.ranks.joining import fetch_once_a_machine, join
        from tokenmill.engine.ranks.lockstep import follow
        from tokenmill.engine.startup import Startup
        from tokenmill.parallel.group import loopback_store

        task = self._assignment.result()
        settings = Settings(**task.settings)
        place, store = self._torchrun or (
            Place.on_one_machine(task.rank, settings.tensor_parallel_size),
            loopback_store(task.store_port),
        )
        ranks, settings = join(store, place, settings)

        def fetch(name: str, source: Source, *, weights: bool) -> Path:
            find = partial(locate, source.name, revision=source.revision, weights=weights)
            return fetch_once_a_machine(store, ranks, place, name, find)

        folder = fetch("model", task.model, weights=settings.load_format != "dummy")
        tokenizer = None
        if task.tokenizer is not None:
            tokenizer = str(fetch("tokenizer", task.tokenizer, weights=False))
        settings = replace(settings, tokenizer=tokenizer, skip_tokenizer_init=tokenizer is None)
        startup = Startup(str(folder), settings, PhaseTimer())
        if startup.drafts:
            startup.drafts.download()  # the Hub's client lets one process of a machine do it
        startup.load_vocabulary()
        follow(
            folder,
            startup.config,
            settings,
            ranks,
            self._steps_socket,
            vocab_size=task.vocab_size,
            grammars=startup.grammars,
            timer=startup.timer,
            on_ready=self._on_ready,
            on_step=self._on_step,
        )

    def _on_ready(self) -> None:
        settle_garbage()
        worker = threading.get_ident()
        pulse.start_beating(lambda: self._link.offer(Progress(self._steps, busy_at(worker))))

    def _on_step(self) -> None:
        self._steps += 1

    def _send(self, message: Logged | Failed) -> None:
        with suppress(OSError):  # the watcher is about to end this process
            self._link.send(message)

    def _watch(self) -> NoReturn:
        """Acts alone, as the other thread may be in a collective that will never end."""
        reason = "rank 0 is gone"
        try:
            with suppress(OSError):
                reason = self._listen()
            if self._torchrun and not self._is_dismissed:
                os.write(2, f"error: {reason}\n".encode())
        finally:
            os._exit(0 if self._is_dismissed else 1)

    def _listen(self) -> str:
        # If rank 0 is frozen, its parent should be the first to say so.
        patience = pulse.Patience(2 * pulse.SILENCE_S)
        for message in pulse.until_silence(self._link, patience):
            match message:
                case Assignment():
                    self._assignment.set_result(message)
                case Close():
                    self._is_dismissed = True
                case Failed(reason):
                    return reason
        return pulse.describe_silence(0, patience)


if __name__ == "__main__":
    main()
