"""Rank 0 and its followers, step by step.

If layers are split, rank 0 alone schedules and samples, and sends the others each step. Under
attention DP every rank has an engine of its own, and rank 0 deals the sequences out.
"""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path

from transformers import PreTrainedConfig

from tokenmill.config.settings import Settings
from tokenmill.engine.core import GRAMMAR_WAIT_S, Engine
from tokenmill.engine.process.link import Link
from tokenmill.engine.process.specs import PackedSpecs
from tokenmill.engine.process.wire import Message, pack
from tokenmill.engine.ranks.dealer import Dealer
from tokenmill.engine.report import StepReport
from tokenmill.parallel.ranks import Ranks
from tokenmill.runner.timing import PhaseTimer
from tokenmill.scheduler.news import SchedulerStats
from tokenmill.scheduler.plan import Step
from tokenmill.scheduler.sequence import SequenceSpec
from tokenmill.text.grammar import Grammars


class _Join(Message):
    """Compute your share of this."""

    step: Step


class _Advance(Message):
    """Take these to your own engine, in this order, and step it."""

    added: PackedSpecs
    aborted: list[int]


class _ResetPrefixCache(Message):
    pass


class _RecordLoad(Message):
    pass


class _Leave(Message):
    pass


class _Advanced(Message):
    report: StepReport
    stats: SchedulerStats
    has_work: bool


_Order = _Join | _Advance | _ResetPrefixCache | _RecordLoad | _Leave


class Leader:
    """As `Engine`, but a step may have a report from each rank."""

    def __init__(self, engine: Engine, links: Sequence[Link[_Advanced]]) -> None:
        self._engine, self._links = engine, links
        self.info = engine.info

    def add(self, spec: SequenceSpec) -> None:
        self._engine.add(spec)

    def abort(self, sequence_id: int) -> None:
        self._engine.abort(sequence_id)

    @property
    def has_work(self) -> bool:
        return self._engine.has_work

    def step(self) -> list[StepReport]:
        return [self._engine.step()]

    def stats(self) -> SchedulerStats:
        return self._engine.stats()

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()

    def close(self) -> None:
        for link in self._links:
            with suppress(OSError):
                link.send(_Leave())
        self._engine.close()


class _DealingLeader(Leader):
    def __init__(
        self, engine: Engine, links: Sequence[Link[_Advanced]], settings: Settings
    ) -> None:
        super().__init__(engine, links)
        ranks, info = 1 + len(links), engine.info
        self.info = replace(
            info,
            max_num_seqs=ranks * info.max_num_seqs,
            max_num_batched_tokens=ranks * info.max_num_batched_tokens,
            kv_cache_tokens=ranks * info.kv_cache_tokens,
        )
        self._dealer = Dealer(ranks, follow_prefixes=settings.enable_prefix_caching)
        self._records_load = bool(settings.balancing and settings.balancing.record_path)
        self._added: list[list[SequenceSpec]] = [[] for _ in range(ranks)]  # until the next step
        self._aborted: list[list[int]] = [[] for _ in range(ranks)]
        self._latest = [_Advanced(StepReport([], None, []), engine.stats(), False)] * ranks

    def add(self, spec: SequenceSpec) -> None:
        self._added[self._dealer.deal(spec)].append(spec)

    def abort(self, sequence_id: int) -> None:
        if (rank := self._dealer.release(sequence_id)) is not None:
            self._aborted[rank].append(sequence_id)

    @property
    def has_work(self) -> bool:
        has_orders = any(self._added) or any(self._aborted)
        return has_orders or any(each.has_work for each in self._latest)

    def step(self) -> list[StepReport]:
        own, *others = map(_Advance, map(PackedSpecs.of, self._added), self._aborted)
        self._added, self._aborted = [[] for _ in self._added], [[] for _ in self._aborted]
        for link, order in zip(self._links, others, strict=True):
            link.send(order)
        self._latest = [_advance(self._engine, own), *(link.receive() for link in self._links)]
        first, *rest = (each.report for each in self._latest)
        # Another machine's clock means nothing here.
        reports = [first, *(replace(r, launch_time=first.launch_time) for r in rest if r.has_news)]
        for report in reports:
            ended = [new.sequence_id for new in report.tokens if new.finish_reason]
            for sequence_id in (*ended, *dict(report.failures)):
                self._dealer.release(sequence_id)
        if self._records_load and not self._dealer:
            _tell(self._links, _RecordLoad())
            self._engine.record_load()
        is_busy = any(each.stats.running or each.report.has_news for each in self._latest)
        if self._dealer and not is_busy:
            time.sleep(GRAMMAR_WAIT_S)  # no rank waits by itself, as that would hold up the others
        return reports

    def stats(self) -> SchedulerStats:
        columns = zip(*(astuple(each.stats) for each in self._latest), strict=True)
        return SchedulerStats(*map(sum, columns))

    def reset_prefix_cache(self) -> None:
        _tell(self._links, _ResetPrefixCache())
        self._engine.reset_prefix_cache()


def lead(
    folder: Path,
    config: PreTrainedConfig,
    settings: Settings,
    ranks: Ranks,
    sockets: Sequence[socket.socket],
    *,
    vocab_size: int | None = None,
    grammars: Grammars | None = None,
    timer: PhaseTimer | None = None,
) -> Leader:
    """Start rank 0's engine. There is a socket for each other rank, in order."""
    links = [Link[_Advanced](each, _Advanced) for each in sockets]
    engine = Engine(
        folder,
        config,
        settings,
        vocab_size=vocab_size,
        grammars=grammars,
        timer=timer,
        ranks=ranks,
        announce=None if settings.enable_attention_dp else lambda step: _tell(links, _Join(step)),
    )
    if settings.enable_attention_dp:
        return _DealingLeader(engine, links, settings)
    return Leader(engine, links)


def follow(
    folder: Path,
    config: PreTrainedConfig,
    settings: Settings,
    ranks: Ranks,
    socket: socket.socket,
    *,
    vocab_size: int | None = None,
    grammars: Grammars | None = None,
    timer: PhaseTimer | None = None,
    on_ready: Callable[[], object] = lambda: None,
    on_step: Callable[[], object] = lambda: None,
) -> None:
    """Be one of the other ranks, until rank 0 closes. Raises ConnectionError if it vanishes."""
    link = Link[_Order](socket, _Order)
    engine = Engine(
        folder, config, settings, vocab_size=vocab_size, grammars=grammars, timer=timer, ranks=ranks
    )
    on_ready()
    while not isinstance(order := link.receive(), _Leave):
        match order:
            case _Join(step):
                engine.join(step)
                on_step()
            case _Advance():
                link.send(_advance(engine, order))
                on_step()
            case _ResetPrefixCache():
                engine.reset_prefix_cache()
            case _RecordLoad():
                engine.record_load()
    engine.close()  # not after a fault: it waits for the device, which may never answer


def _advance(engine: Engine, order: _Advance) -> _Advanced:
    for spec in order.added.unpack():
        engine.add(spec)
    for sequence_id in order.aborted:
        engine.abort(sequence_id)
    return _Advanced(engine.step(), engine.stats(), engine.has_work)


def _tell(links: Sequence[Link[_Advanced]], order: _Order) -> None:
    data = pack(order)
    for link in links:
        link.send_packed(data)
