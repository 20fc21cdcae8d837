"""Continuous batching: which sequences take part in the next step, and with how many tokens."""

from collections import Counter

from tokenmill.errors import RequestError
from tokenmill.scheduler.budget import StepBudget
from tokenmill.scheduler.depth import Depths
from tokenmill.scheduler.features import FeatureRoom, FeatureTable
from tokenmill.scheduler.forecast import Forecast
from tokenmill.scheduler.geometry import Windows, longest_sequence, lookahead_of
from tokenmill.scheduler.line import Line
from tokenmill.scheduler.news import NewToken, SchedulerStats
from tokenmill.scheduler.paging import Pager
from tokenmill.scheduler.plan import REJECTED, Chunk, StepPlan
from tokenmill.scheduler.pool import PagePool
from tokenmill.scheduler.sequence import NO_ROW, Sequence, SequenceSpec

_ANY_LENGTH = 2**31 - 1  # positions are 32-bit on the device


class Scheduler:
    """Plans steps by priority and then by arrival, up to one step ahead of the sampled tokens.

    Sequences of one priority stand oldest first: those that decode, at most one that is part way
    through its prefill, then those that wait. Every decode gets its token, and the rest of a step
    is dealt from the front of the line. Pages and rows are taken back from its end. So the first
    in line always advances, and among equals everyone becomes the first in time.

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
        feature_room: FeatureRoom | None = None,  # if the model sees
        depths: Depths | None = None,  # if tokens are drafted
        sees_next_token: bool = False,  # as a draft head's cache does
    ) -> None:
        self._num_pages = num_pages
        self._num_groups = len(windows)
        self._budget = StepBudget(max_num_batched_tokens)
        self._depths = depths or Depths(0)
        lookahead = lookahead_of(self._depths.most)
        self._max_length = longest_sequence(
            num_pages, page_size, windows, max_num_batched_tokens, _ANY_LENGTH, lookahead
        )
        self._pool = PagePool(num_pages)
        self._pager = Pager(
            self._pool,
            page_size=page_size,
            windows=windows,
            max_chunk=max_num_batched_tokens,
            reuse=enable_prefix_caching,
            lookahead=lookahead,
            sees_next_token=sees_next_token,
        )
        self._features = FeatureTable(feature_room or FeatureRoom(0, 0))
        self._forecast = Forecast(page_size, windows)
        self._free_rows = list(reversed(range(max_num_seqs)))

        self._unfinished: dict[int, Sequence] = {}
        self._waiting = Line()
        self._running = Line()  # those with a row; each is also in one of the next two
        self._decoding: dict[int, Sequence] = {}
        self._prefilling: list[Sequence] = []  # each has paused the less urgent one before it

        self._preemptions = 0
        self._prompt_tokens_queried = 0
        self._prompt_tokens_hit = 0

    @property
    def has_work(self) -> bool:
        """Whether any sequence still lacks its last token."""
        return bool(self._unfinished)

    @property
    def step_tokens(self) -> int:
        """The most that the next step may have."""
        return self._budget.tokens

    def add(self, spec: SequenceSpec) -> None:
        """Put a sequence behind all that are at least as urgent."""
        sequence = Sequence(spec)
        if sequence.max_length > self._max_length:
            raise RequestError(
                f"a prompt of {len(spec.prompt)} tokens plus {spec.max_tokens} to generate does "
                f"not fit the KV cache, which holds a sequence of at most {self._max_length} tokens"
            )
        self._unfinished[spec.id] = sequence
        self._waiting.add(sequence)

    def abort(self, sequence_id: int) -> None:
        """Drop a sequence, and any token of it in flight. An unknown id is ignored."""
        if (sequence := self._unfinished.get(sequence_id)) is not None:
            self._finish(sequence)

    def plan(self) -> StepPlan | None:
        """The next step, or None if there is nothing to launch now.

        At most one earlier plan may be uncommitted. Every plan must be run, or undone.
        """
        plan = StepPlan()
        self._features.begin_step()
        self._forecast.begin_step()
        self._plan_decodes(plan)
        self._plan_chunks(plan)
        if plan.decodes and self._depths.most:  # drafts take only the room that prompts leave
            room = self.step_tokens - plan.num_tokens
            plan.depth = self._depths.choose(plan.decode_lengths, room, is_timed=not plan.chunks)
        return plan if plan.decodes or plan.chunks else None

    def commit(
        self, plan: StepPlan, tokens: list[int], seconds: float | None = None
    ) -> list[NewToken]:
        """Take the tokens that the oldest uncommitted plan has sampled, in so many seconds."""
        self._budget.note_success()
        new_tokens, width = [], 1 + plan.depth
        owners = [s for s in plan.sampled for _ in range(width)] if plan.depth else plan.sampled
        for index, (sequence, token) in enumerate(zip(owners, tokens, strict=True)):
            # It may have ended since this step was planned, or earlier in this run.
            if sequence.finished or token == REJECTED:
                continue
            if (is_extra := index % width > 0) and sequence.row != NO_ROW:
                sequence.num_computed += 1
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
            cached = sequence.num_cached
            new_tokens.append(
                NewToken(index, sequence.spec.id, token, reason, stop_token, cached, is_extra)
            )
        self._note_outcome(plan, new_tokens, seconds)
        return new_tokens

    def undo(self, plan: StepPlan, *, shrink: bool = True) -> None:
        """Take back the only uncommitted plan, which ran out of memory. `shrink` halves the next.

        Nobody knows which of its pages and rows were written, so every sequence starts over.
        """
        if shrink:
            self._budget.note_failure(plan.num_tokens)
        for sequence in plan.decodes:
            sequence.num_computed -= 1
        for chunk in plan.chunks:
            chunk.sequence.num_computed = chunk.start
        for sequence in plan.admitted:
            if not sequence.most_computed:  # its first admission is yet to come after all
                self._prompt_tokens_queried -= len(sequence.tokens)
                self._prompt_tokens_hit -= sequence.num_cached
                sequence.num_computed = 0
        while self._running:
            self._preempt(self._running.last())
        self.reset_prefix_cache()

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix and picture. Running sequences keep their pages."""
        self._pool.unpublish_all()
        self._features.clear()

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            running=len(self._unfinished) - len(self._waiting),
            waiting=len(self._waiting),
            free_pages=self._pool.num_free,
            total_pages=self._num_pages,
            preemptions=self._preemptions,
            prompt_tokens_queried=self._prompt_tokens_queried,
            prompt_tokens_hit=self._prompt_tokens_hit,
            drafted_runs=self._depths.drafted_runs,
            draft_tokens=self._depths.draft_tokens,
            accepted_tokens=self._depths.accepted_tokens,
        )

    def _note_outcome(self, plan: StepPlan, tokens: list[NewToken], seconds: float | None) -> None:
        if plan.depth:
            runs = Counter(new.index // (1 + plan.depth) for new in tokens)
            accepted = [length - 1 for run, length in runs.items() if run < len(plan.decodes)]
            self._depths.note_accepted(plan.depth, accepted)
        if seconds is not None and not plan.chunks:
            self._depths.note_time(plan.decode_lengths, plan.depth, seconds)

    def _plan_decodes(self, plan: StepPlan) -> None:
        """Give every decoding sequence one position.

        They always fit the step, since no more sequences run than a step has tokens.
        """
        due = [s for s in self._decoding.values() if s.num_computed >= s.next_upkeep]
        for sequence in due:
            if sequence.num_computed + 1 == sequence.max_length:  # its last token is in flight
                self._vacate(sequence)
        for sequence in due:
            while sequence.row != NO_ROW and not self._try_reserve(sequence, 1, plan):
                self._preempt_last(plan)

        plan.decodes, in_doubt = list(self._decoding.values()), self._depths.most
        for sequence in plan.decodes:
            sequence.num_computed += 1
            plan.decode_rows.append(sequence.row)
            plan.decode_lengths.append(sequence.num_computed + in_doubt)

    def _plan_chunks(self, plan: StepPlan) -> None:
        """Spend the rest of the step on prompts, and on recomputing preempted sequences."""
        spent = 0
        # Even a step that the decodes fill is open to a sequence that may displace one of them.
        while spent == 0 or spent + len(plan.decodes) < self._budget.tokens:
            self._admit_first(plan)
            if not self._prefilling:
                return
            sequence = self._prefilling[-1]
            start = sequence.num_computed
            size = min(len(sequence.tokens) - start, self.step_tokens - len(plan.decodes) - spent)
            size = self._features.reach(sequence.spec, start, start + size) - start
            if size == 0:
                return  # its next picture waits for the next step
            while not self._try_reserve(sequence, size, plan):
                if self._running.last() is sequence:
                    return  # the decodes ahead of it will end, or preempt it
                self._preempt_last(plan)
            sequence.num_computed += size
            # A layer writes before it attends, so even this step's later chunks can share these.
            self._pager.publish(sequence)
            samples = sequence.num_computed == len(sequence.tokens)
            slots = self._features.claim(sequence.spec, start, start + size, plan.encodings)
            plan.chunks.append(Chunk(sequence, start, start + size, samples, slots))
            if not samples:
                return
            self._decoding[sequence.spec.id] = self._prefilling.pop()
            spent += size

    def _admit_first(self, plan: StepPlan) -> None:
        """Start the prefill of the first waiting sequence, if it is its turn and there is room."""
        if not self._waiting:
            return
        sequence = self._waiting.first()
        if self._prefilling and self._prefilling[-1].spec.priority <= sequence.spec.priority:
            return
        if plan.chunks and plan.chunks[-1].sequence.spec.priority > sequence.spec.priority:
            return  # it has missed its turn in this step, and a chunk cannot be withdrawn
        if sequence.most_computed == len(sequence.tokens):  # preempted with a token in flight
            return
        if (prefix_pages := self._make_room(sequence, plan)) is None:
            return

        self._waiting.discard(sequence)
        self._running.add(sequence)
        self._prefilling.append(sequence)
        sequence.row = self._free_rows.pop()
        self._pager.attach(sequence, prefix_pages, plan.page_writes)
        plan.admitted.append(sequence)
        if not sequence.most_computed:  # its first admission
            sequence.num_cached = sequence.num_computed
            self._prompt_tokens_queried += len(sequence.tokens)
            self._prompt_tokens_hit += sequence.num_cached

    def _make_room(self, sequence: Sequence, plan: StepPlan) -> int | None:
        """Find a row, and pages for all its known tokens. Returns how many of those are cached.

        Less urgent sequences are preempted for that, but none is if even all would not be enough.
        """
        is_full = not self._free_rows or len(self._running) >= self._budget.tokens
        is_last = not self._running or self._running.last().spec.priority <= sequence.spec.priority
        if is_full and is_last:
            return None
        prefix_pages = self._pager.find_prefix(sequence, _skippable_tokens(sequence))
        spare = self._pool.num_free - self._pager.pages_to_prefill(sequence, prefix_pages)
        decodes = len(self._decoding)
        if not is_full and spare >= self._headroom(decodes):
            waits = is_last and not self._forecast.admits(sequence, self._decoding.values(), spare)
            return None if waits else prefix_pages

        others = self._pager.gains(sequence, prefix_pages, self._running.less_urgent_than(sequence))
        for count, (other, gain) in enumerate(others, 1):
            spare += gain
            decodes -= other.spec.id in self._decoding
            if spare >= self._headroom(decodes):
                for _ in range(count):
                    self._preempt_last(plan)
                return prefix_pages
        return None

    def _headroom(self, decodes: int) -> int:
        """Without pages for the decodes to grow into, they would preempt a newcomer at once."""
        return decodes * self._num_groups // 2

    def _try_reserve(self, sequence: Sequence, num_tokens: int, plan: StepPlan) -> bool:
        stop = sequence.num_computed + num_tokens
        if not self._pager.try_reserve(sequence, stop, plan.page_writes):
            return False
        sequence.next_upkeep = min(self._pager.next_change(sequence), sequence.max_length - 1)
        return True

    def _preempt_last(self, plan: StepPlan) -> None:
        sequence = self._running.last()
        plan.withdraw(sequence)
        self._preempt(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        sequence.most_computed = max(sequence.most_computed, sequence.num_computed)
        self._vacate(sequence)
        self._waiting.add(sequence, ahead_of_equals=True)
        self._preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._forecast.note_answer(sequence)
        del self._unfinished[sequence.spec.id]
        if sequence.row == NO_ROW:
            self._waiting.discard(sequence)
        else:
            self._vacate(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        """Take back a running sequence's row and pages."""
        self._running.discard(sequence)
        if self._decoding.pop(sequence.spec.id, None) is None:
            self._prefilling.remove(sequence)
        self._pager.detach(sequence)
        self._free_rows.append(sequence.row)
        sequence.row = NO_ROW


def _skippable_tokens(sequence: Sequence) -> int:
    """How many leading positions have logits that nobody needs."""
    spec = sequence.spec
    if spec.params.prompt_logprobs is not None and sequence.most_computed < len(spec.prompt) - 1:
        return sequence.most_computed
    return len(sequence.tokens) - 1
