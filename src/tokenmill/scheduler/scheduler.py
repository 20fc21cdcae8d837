"""Continuous batching: which sequences take part in the next step, and with how many tokens."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.errors import RequestError
from tokenmill.scheduler.geometry import Windows, longest_sequence
from tokenmill.scheduler.paging import Pager
from tokenmill.scheduler.plan import Chunk, StepPlan
from tokenmill.scheduler.pool import PagePool
from tokenmill.scheduler.sequence import NO_ROW, Sequence, SequenceSpec

_ANY_LENGTH = 2**31 - 1  # positions are 32-bit on the device


class NewToken(NamedTuple):
    """A token that a sequence has gained."""

    index: int  # type: ignore[assignment]  # its place among the step's sampled tokens
    sequence_id: int
    token: int
    finish_reason: str | None  # "stop" or "length" on the last token; "error" on no real token
    stop_token: int | None  # the stop id that ended the sequence; None for EOS
    num_cached: int  # prompt tokens reused from the prefix cache


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """The present load, and counts since the start."""

    running: int
    waiting: int
    free_pages: int  # those that only the prefix cache keeps included
    total_pages: int
    preemptions: int
    prompt_tokens_queried: int
    prompt_tokens_hit: int


class Scheduler:
    """Plans steps first come, first served, up to one step ahead of the sampled tokens.

    Sequences stand in one line, oldest first: those that decode, at most one that is part way
    through its prefill, then those that wait. A step's tokens are dealt from the front of the
    line, and pages are taken back from its end. So the oldest always advances, and everyone
    becomes the oldest in time.

    Steps run in order on the device, so a page or a row may go to a new owner while its old
    owner's last step is still in flight.
    """

    def __init__(
        self,
        *,
        num_pages: int,
        page_size: int,
        windows: Windows,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        enable_prefix_caching: bool,
    ) -> None:
        self._num_pages = num_pages
        self._num_groups = len(windows)
        self._step_tokens = max_num_batched_tokens
        self._max_length = longest_sequence(
            num_pages, page_size, windows, max_num_batched_tokens, _ANY_LENGTH
        )
        self._pool = PagePool(num_pages)
        self._pager = Pager(
            self._pool,
            page_size=page_size,
            windows=windows,
            max_chunk=max_num_batched_tokens,
            reuse=enable_prefix_caching,
        )
        self._free_rows = list(reversed(range(max_num_seqs)))

        self._unfinished: dict[int, Sequence] = {}
        self._decoding: dict[int, Sequence] = {}
        self._prefilling: Sequence | None = None
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()

        self._preemptions = 0
        self._prompt_tokens_queried = 0
        self._prompt_tokens_hit = 0

    @property
    def has_work(self) -> bool:
        """Whether any sequence still lacks its last token."""
        return bool(self._unfinished)

    def add(self, spec: SequenceSpec) -> None:
        """Put a sequence at the end of the line."""
        sequence = Sequence(spec)
        if sequence.max_length > self._max_length:
            raise RequestError(
                f"a prompt of {len(spec.prompt)} tokens plus {spec.max_tokens} to generate does "
                f"not fit the KV cache, which holds a sequence of at most {self._max_length} tokens"
            )
        self._unfinished[spec.id] = self._waiting[spec.id] = sequence

    def abort(self, sequence_id: int) -> None:
        """Drop a sequence, and any token of it in flight. An unknown id is ignored."""
        if (sequence := self._unfinished.get(sequence_id)) is not None:
            self._finish(sequence)

    def plan(self) -> StepPlan | None:
        """The next step, or None if there is nothing to launch now.

        At most one earlier plan may be uncommitted. Every plan must be run.
        """
        plan = StepPlan()
        self._plan_decodes(plan)
        self._plan_chunks(plan)
        return plan if plan.decodes or plan.chunks else None

    def commit(self, plan: StepPlan, tokens: list[int]) -> list[NewToken]:
        """Take the tokens that the oldest uncommitted plan has sampled."""
        sampled = plan.decodes + [chunk.sequence for chunk in plan.chunks if chunk.samples]
        new_tokens = []
        for index, (sequence, token) in enumerate(zip(sampled, tokens, strict=True)):
            if sequence.finished:  # it stopped or was aborted after this step was planned
                continue
            reason = stop_token = None
            if token < 0:  # the logits held no number
                reason = "error"
            else:
                sequence.tokens.append(token)
                if token in sequence.stop_ids:
                    reason = "stop"
                    stop_token = None if token in sequence.spec.eos_ids else token
                elif len(sequence.tokens) == sequence.max_length:
                    reason = "length"
            if reason:
                self._finish(sequence)
            new_tokens.append(
                NewToken(index, sequence.spec.id, token, reason, stop_token, sequence.num_cached)
            )
        return new_tokens

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Running sequences keep their pages."""
        self._pool.unpublish_all()

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            running=len(self._unfinished) - len(self._waiting),
            waiting=len(self._waiting),
            free_pages=self._pool.num_free,
            total_pages=self._num_pages,
            preemptions=self._preemptions,
            prompt_tokens_queried=self._prompt_tokens_queried,
            prompt_tokens_hit=self._prompt_tokens_hit,
        )

    def _plan_decodes(self, plan: StepPlan) -> None:
        """Give every decoding sequence one position.

        They always fit the step, since each of them had a token of the previous one.
        """
        due = [s for s in self._decoding.values() if s.num_computed >= s.next_upkeep]
        for sequence in due:
            if sequence.num_computed + 1 == sequence.max_length:  # its last token is in flight
                self._vacate(sequence)
        for sequence in due:
            while sequence.row != NO_ROW and not self._try_reserve(sequence, 1, plan):
                self._preempt_newest()

        plan.decodes = list(self._decoding.values())
        for sequence in plan.decodes:
            sequence.num_computed += 1
            plan.decode_rows.append(sequence.row)
            plan.decode_lengths.append(sequence.num_computed)

    def _plan_chunks(self, plan: StepPlan) -> None:
        """Spend the rest of the step on prompts, and on recomputing preempted sequences."""
        budget = self._step_tokens - len(plan.decodes)
        while budget and (sequence := self._prefilling or self._admit_next(plan)):
            start = sequence.num_computed
            size = min(len(sequence.tokens) - start, budget)
            if not self._try_reserve(sequence, size, plan):
                return  # the decodes ahead of it will end, or preempt it
            sequence.num_computed += size
            # A layer writes before it attends, so even this step's later chunks can share these.
            self._pager.publish(sequence)
            samples = sequence.num_computed == len(sequence.tokens)
            plan.chunks.append(Chunk(sequence, start, start + size, samples))
            budget -= size
            if samples:
                self._decoding[sequence.spec.id] = sequence
                self._prefilling = None

    def _admit_next(self, plan: StepPlan) -> Sequence | None:
        """Start the prefill of the first waiting sequence, if all its known tokens will fit."""
        if not self._waiting or not self._free_rows:
            return None
        sequence = next(iter(self._waiting.values()))
        if sequence.most_computed == len(sequence.tokens):  # preempted with a token in flight
            return None
        prefix_pages = self._pager.find_prefix(sequence, _skippable_tokens(sequence))
        # Without room for the decodes to grow, they would preempt the newcomer at once.
        headroom = len(self._decoding) * self._num_groups // 2
        if self._pager.pages_to_prefill(sequence, prefix_pages) + headroom > self._pool.num_free:
            return None

        self._prefilling = self._waiting.pop(sequence.spec.id)
        sequence.row = self._free_rows.pop()
        self._pager.attach(sequence, prefix_pages, plan.page_writes)
        plan.admitted.append(sequence)
        if not sequence.most_computed:  # its first admission
            sequence.num_cached = sequence.num_computed
            self._prompt_tokens_queried += len(sequence.tokens)
            self._prompt_tokens_hit += sequence.num_cached
        return sequence

    def _try_reserve(self, sequence: Sequence, num_tokens: int, plan: StepPlan) -> bool:
        stop = sequence.num_computed + num_tokens
        if not self._pager.try_reserve(sequence, stop, plan.page_writes):
            return False
        sequence.next_upkeep = min(self._pager.next_change(sequence), sequence.max_length - 1)
        return True

    def _preempt_newest(self) -> None:
        sequence = self._prefilling or next(reversed(self._decoding.values()))
        sequence.most_computed = max(sequence.most_computed, sequence.num_computed)
        self._vacate(sequence)
        self._waiting[sequence.spec.id] = sequence
        self._waiting.move_to_end(sequence.spec.id, last=False)
        self._preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self._unfinished[sequence.spec.id]
        self._waiting.pop(sequence.spec.id, None)
        if sequence.row != NO_ROW:
            self._vacate(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        """Take back a running sequence's row and pages."""
        if sequence is self._prefilling:
            self._prefilling = None
        else:
            del self._decoding[sequence.spec.id]
        self._pager.detach(sequence)
        self._free_rows.append(sequence.row)
        sequence.row = NO_ROW


def _skippable_tokens(sequence: Sequence) -> int:
    """How many leading positions have logits that nobody needs."""
    spec = sequence.spec
    if spec.params.prompt_logprobs is not None and sequence.most_computed < len(spec.prompt) - 1:
        return sequence.most_computed
    return len(sequence.tokens) - 1
