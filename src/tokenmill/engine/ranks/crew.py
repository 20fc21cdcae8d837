"""Rank 0's part in starting and ending the other ranks."""

import logging
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from tokenmill.config.files import expand_home
from tokenmill.config.settings import Settings
from tokenmill.engine.process.lifetime import Process, run_module, socket_pair
from tokenmill.engine.process.link import Link
from tokenmill.engine.process.logs import MergedLog, forward_log
from tokenmill.engine.process.messages import Failed, Logged
from tokenmill.engine.ranks.joining import check_enough_gpus, fetch_once_a_machine, join
from tokenmill.engine.ranks.lockstep import lead
from tokenmill.engine.ranks.meeting import Sockets, check_versions, gather_followers
from tokenmill.engine.ranks.messages import Assignment, FromFollower, Source
from tokenmill.engine.ranks.torchrun import Place
from tokenmill.engine.ranks.watcher import Follower, Watcher
from tokenmill.engine.report import StepReport
from tokenmill.engine.startup import Startup
from tokenmill.models.cost import format_name
from tokenmill.parallel.group import keep_to_loopback, loopback_store
from tokenmill.runner.device import choose_dtype
from tokenmill.scheduler.news import SchedulerStats
from tokenmill.scheduler.sequence import SequenceSpec


class Crew:
    """After `load`, it is as `Leader`. An exception in its `with` block ends every rank."""

    def __init__(self, settings: Settings, parent: Link[Any]) -> None:
        self._settings, self._parent = settings, parent
        self._log = MergedLog(self._show)
        forward_log(logging.INFO, partial(self._log.add, 0))
        self._torchrun = Place.from_torchrun()
        self._watcher: Watcher | None = None
        if self._torchrun:  # before any check, so that they hear of a refusal
            self._store, sockets = gather_followers(self._torchrun)
            check_versions(self._store, range(1, self._torchrun.ranks))
            self._watch([(each, None) for each in sockets])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, fault: BaseException | None, traceback: object) -> None:
        if fault is not None and self._watcher is not None:
            self._watcher.report(Failed.of(fault))

    def load(self, startup: Startup) -> None:
        # Left open, these could come out differently on another machine.
        dtype = choose_dtype(self._settings.dtype, startup.config.dtype, startup.device)
        settings = replace(self._settings, device=str(startup.device), dtype=format_name(dtype))
        if startup.drafts and startup.drafts.head_folder:
            settings = _with_head_pinned(settings, startup.drafts.head_folder)
        place = self._torchrun or Place.on_one_machine(0, settings.tensor_parallel_size)
        store_port = None if self._torchrun else self._start_followers(startup, place.ranks)
        model = _source(startup.model, startup.folder)
        tokenizer = None
        if settings.enable_attention_dp and (found := startup.traits.tokenizer_folder):
            tokenizer = _source(settings.tokenizer or startup.model, Path(found))
        for rank, link in enumerate(self._links, start=1):
            link.send(
                Assignment(rank, model, tokenizer, asdict(settings), startup.vocab_size, store_port)
            )

        ranks, settings = join(self._store, place, settings)
        startup.timer.mark("other ranks")
        folder = fetch_once_a_machine(self._store, ranks, place, "model", startup.download)
        if tokenizer is not None:
            fetch_once_a_machine(self._store, ranks, place, "tokenizer", lambda: Path(str(found)))
        self._leader = lead(
            folder,
            startup.config,
            settings,
            ranks,
            self._step_sockets,
            vocab_size=startup.vocab_size,
            grammars=startup.grammars,
            timer=startup.timer,
        )
        self.info = replace(self._leader.info, ranks=place.ranks, mode=_mode_of(settings))
        startup.load_vocabulary()
        assert self._watcher is not None
        self._watcher.wait_until_ready()
        startup.timer.mark("other ranks")
        self._watcher.start_judging(on_gpus=startup.device.type == "cuda")

    def add(self, spec: SequenceSpec) -> None:
        self._leader.add(spec)

    def abort(self, sequence_id: int) -> None:
        self._leader.abort(sequence_id)

    @property
    def has_work(self) -> bool:
        return self._leader.has_work

    def step(self) -> list[StepReport]:
        assert self._watcher is not None
        with self._watcher.stepping():
            return self._leader.step()

    def stats(self) -> SchedulerStats:
        return self._leader.stats()

    def reset_prefix_cache(self) -> None:
        self._leader.reset_prefix_cache()

    def close(self) -> None:
        assert self._watcher is not None
        with self._watcher.dismissing():
            self._leader.close()

    def _start_followers(self, startup: Startup, ranks: int) -> int:
        """Returns the port of the store in which they meet."""
        check_enough_gpus(startup.device, ranks, startup.can_split)
        keep_to_loopback()
        self._watch([_start_follower() for _ in range(1, ranks)])
        self._store = store = loopback_store()
        return int(store.port)

    def _watch(self, others: Sequence[tuple[Sockets, Process | None]]) -> None:
        followers = [
            Follower(rank, Link(sockets.watch, FromFollower), process)
            for rank, (sockets, process) in enumerate(others, start=1)
        ]
        self._links = [each.link for each in followers]
        self._step_sockets = [sockets.steps for sockets, _ in others]
        self._watcher = Watcher(followers, self._parent, self._log)

    def _show(self, entry: Logged) -> None:
        with suppress(ConnectionError):  # then this process is about to end
            self._parent.send(entry)


def _start_follower() -> tuple[Sockets, Process]:
    ours, theirs = zip(socket_pair(), socket_pair(), strict=True)
    with theirs[0], theirs[1]:
        process = run_module(f"{__package__}.follower", theirs, stdin=subprocess.DEVNULL)
    return Sockets(*ours), process


def _source(name: str, folder: Path) -> Source:
    is_local = expand_home(name) == folder
    # A snapshot's folder is named after its commit.
    return Source(str(folder.absolute()) if is_local else name, revision=folder.name)


def _with_head_pinned(settings: Settings, folder: Path) -> Settings:
    given = settings.speculative_config or {}
    head = _source(given["model"], folder)
    pinned = {**given, "model": head.name, "revision": head.revision or None}
    return replace(settings, speculative_config=pinned)


def _mode_of(settings: Settings) -> str:
    if settings.enable_attention_dp:
        return "attention DP"
    return "expert parallel" if settings.keeps_experts_whole else "tensor parallel"
