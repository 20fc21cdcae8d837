"""A device in plain Python that follows a scheduler's plans and checks every slot it touches."""

from collections import defaultdict, deque

from tests.support.windows import attended
from tokenmill.config.sampling import SamplingParams
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import NO_ROW, SequenceSpec

VOCAB_SIZE = 11


def rank(sequence):
    return sequence.spec.priority, sequence.spec.id


def cached_value(group, spec, tokens, position):
    """What a slot holds. As in a real model, it depends on every earlier token.

    It also bears the salt, so that reading another tenant's page is as wrong as any other.
    """
    return group, int.from_bytes(spec.cache_salt), tuple(tokens[: position + 1])


def next_token(values, seed):
    return hash((seed, *values)) % VOCAB_SIZE


def plain_run(spec, windows):
    """The output and finish reason of a sequence, with no pages and no batching."""
    tokens = list(spec.prompt)
    for _ in range(spec.max_tokens):
        values = [
            cached_value(group, spec, tokens, position)
            for group, window in enumerate(windows)
            for position in attended(len(tokens) - 1, window)
        ]
        tokens.append(next_token(values, spec.seed))
        if tokens[-1] in spec.eos_ids or tokens[-1] in spec.params.stop_token_ids:
            return tokens[len(spec.prompt) :], "stop"
    return tokens[len(spec.prompt) :], "length"


class Device:
    """Knows only what plans tell it, like the real one."""

    def __init__(self, page_size, windows):
        self.page_size = page_size
        self.windows = windows
        self.sequences = {}  # by row
        self.tokens = {}  # by row, the token in flight included
        self.spans = {}  # by row: the positions of its latest step
        self.tables = defaultdict(dict)  # by row: {(group, index): page}
        self.pages = {}  # {page: {offset: value}}
        self.writers = {}  # {page: the row that it was allocated to}
        self.computed = defaultdict(list)  # by sequence id: every position, in order

    def run(self, plan):
        for sequence in plan.admitted:
            self.sequences[sequence.row] = sequence
            self.tokens[sequence.row] = list(sequence.tokens)
            self.tables.pop(sequence.row, None)
        work = self._read_work(plan)
        self._write_tables(plan)
        for row, span, _ in work:
            self._store(row, span)
        sampled = []
        for row, span, samples in work:
            values = [self._attend(row, position) for position in span]
            if samples:
                sampled.append(next_token(values[-1], self.sequences[row].spec.seed))
                self.tokens[row].append(sampled[-1])
        return sampled

    def pages_in_use(self, active_rows):
        """The pages that running sequences will read later, or have read in these rows' steps."""
        pages = set()
        for row, sequence in self.sequences.items():
            if sequence.row == row:
                span = self.spans[row]
                position = span.start if row in active_rows else span.stop
                for (group, index), page in self.tables[row].items():
                    if index >= attended(position, self.windows[group]).start // self.page_size:
                        pages.add(page)
        return pages

    def _read_work(self, plan):
        work = []
        decodes = zip(plan.decodes, plan.decode_rows, plan.decode_lengths, strict=True)
        for sequence, row, length in decodes:
            assert self.sequences[row] is sequence and sequence not in plan.admitted
            assert length == len(self.tokens[row]) == self.spans[row].stop + 1
            assert length < len(sequence.spec.prompt) + sequence.spec.max_tokens
            work.append((row, range(length - 1, length), True))
        for chunk in plan.chunks:
            row = chunk.sequence.row
            assert self.sequences[row] is chunk.sequence
            assert chunk.sequence.tokens == self.tokens[row]
            assert chunk.start < chunk.stop <= len(self.tokens[row])
            assert chunk.samples == (chunk.stop == len(self.tokens[row]))
            work.append((row, range(chunk.start, chunk.stop), chunk.samples))
        assert len({row for row, _, _ in work}) == len(work)
        for row, span, _ in work:
            self.spans[row] = span
            self.computed[self.sequences[row].spec.id] += span
        return work

    def _write_tables(self, plan):
        writes = [plan.page_writes[i : i + 4] for i in range(0, len(plan.page_writes), 4)]
        assert len({tuple(write[:3]) for write in writes}) == len(writes)
        for group, row, index, page in writes:
            self.tables[row][group, index] = page
            if index * self.page_size >= self.spans[row].start:  # not a prefix hit
                self.pages[page] = {}
                self.writers[page] = row

    def _slot(self, row, group, position):
        index, offset = divmod(position, self.page_size)
        return self.tables[row][group, index], offset

    def _value(self, row, group, position):
        return cached_value(group, self.sequences[row].spec, self.tokens[row], position)

    def _store(self, row, span):
        for group in range(len(self.windows)):
            for position in span:
                page, offset = self._slot(row, group, position)
                assert self.writers[page] == row and offset not in self.pages[page]
                self.pages[page][offset] = self._value(row, group, position)

    def _attend(self, row, query):
        values = []
        for group, window in enumerate(self.windows):
            for position in attended(query, window):
                page, offset = self._slot(row, group, position)
                values.append(self.pages[page].get(offset))
                assert values[-1] == self._value(row, group, position)
        return values


class Simulation:
    """The engine's loop over a real scheduler and the device above."""

    def __init__(
        self,
        *,
        num_pages=64,
        page_size=4,
        windows=(None,),
        max_num_seqs=32,
        max_num_batched_tokens=64,
        enable_prefix_caching=True,
        overlap=True,
        **drafting,
    ):
        self.scheduler = Scheduler(
            num_pages=num_pages,
            page_size=page_size,
            windows=windows,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            enable_prefix_caching=enable_prefix_caching,
            **drafting,
        )
        self.device = Device(page_size, windows)
        self.num_pages = num_pages
        self.max_num_seqs = max_num_seqs
        self.max_num_batched_tokens = max_num_batched_tokens
        self.overlap = overlap
        self.specs = []
        self.aborted = set()
        self.outputs = defaultdict(list)  # by sequence id: its NewTokens
        self.plans = []
        self._in_flight = deque()

    def add(self, prompt, max_tokens=1, *, seed=0, eos_ids=(), priority=0, salt=b"", **params):
        spec = SequenceSpec(
            id=len(self.specs),
            prompt=list(prompt),
            params=SamplingParams(**params),
            max_tokens=max_tokens,
            seed=seed,
            eos_ids=frozenset(eos_ids),
            priority=priority,
            cache_salt=salt,
        )
        self.scheduler.add(spec)
        self.specs.append(spec)
        return spec.id

    def abort(self, sequence_id):
        self.scheduler.abort(sequence_id)
        self.aborted.add(sequence_id)

    def launch(self):
        running = [s for row, s in self.device.sequences.items() if s.row == row]
        plan = self.scheduler.plan()
        self._check_victims(running)
        if plan is None:
            assert self._in_flight or not self.scheduler.has_work, "stuck"
            return None
        self.plans.append(plan)
        self._in_flight.append((plan, self.device.run(plan)))
        self._check_plan(plan)
        return plan

    def run_out_of_memory(self):
        """As the engine does when the device refuses a step."""
        plan = self.scheduler.plan()
        self.collect()
        if plan is not None:
            self.scheduler.undo(plan)
        return plan

    def collect(self, keep=0):
        while len(self._in_flight) > keep:
            plan, tokens = self._in_flight.popleft()
            for new in self.scheduler.commit(plan, tokens):
                assert new.token == tokens[new.index] and new.sequence_id not in self.aborted
                self.outputs[new.sequence_id].append(new)

    def step(self):
        plan = self.launch()
        self.collect(keep=1 if plan and self.overlap else 0)
        return plan

    def finish(self):
        """Run to the end, and check everything that must hold then."""
        for _ in range(10_000):
            if not self.scheduler.has_work:
                break
            self.step()
        self.collect()
        stats = self.scheduler.stats()
        assert (stats.running, stats.waiting, stats.free_pages) == (0, 0, self.num_pages)
        for spec in self.specs:
            self._check_output(spec)

    def reused(self, prompt, max_tokens=1, **options):
        """Run one more sequence to its end; how many prompt tokens did it reuse?"""
        sequence_id = self.add(prompt, max_tokens, **options)
        self.finish()
        return self.outputs[sequence_id][0].num_cached

    def tokens(self, sequence_id):
        return [new.token for new in self.outputs[sequence_id]]

    def _check_victims(self, ran):
        """Those that were preempted, and have more to compute, stood behind all that go on."""
        kept = [rank(s) for s in ran if s.row != NO_ROW]
        lost = [rank(s) for s in ran if s.row == NO_ROW and len(s.tokens) + 1 < s.max_length]
        assert not kept or not lost or max(kept) < min(lost)

    def _check_plan(self, plan):
        assert plan.num_tokens <= self.scheduler.step_tokens <= self.max_num_batched_tokens
        chunks = [chunk.sequence for chunk in plan.chunks]
        assert chunks == sorted(chunks, key=rank)
        served = sorted(plan.decodes + chunks, key=lambda s: s.spec.priority)
        assert served == sorted(served, key=rank), "someone was overtaken by an equal"
        if plan.admitted:
            self._check_nobody_waits_before(max(map(rank, plan.admitted)))
        rows = {*plan.decode_rows, *(chunk.sequence.row for chunk in plan.chunks)}
        assert rows <= set(range(self.max_num_seqs))
        in_use = self.device.pages_in_use(rows)
        assert in_use <= set(range(self.num_pages))
        # A prefill that is paused keeps the pages of its last step until its next one.
        may_pause = len({spec.priority for spec in self.specs}) > 1
        held = self.device.pages_in_use(self.device.sequences) if may_pause else in_use
        assert len(in_use) <= self.num_pages - self.scheduler.stats().free_pages <= len(held)

    def _check_nobody_waits_before(self, admitted):
        started = {s.spec.id: s for plan in self.plans for s in plan.admitted}
        for spec in self.specs:
            if (spec.priority, spec.id) < admitted and spec.id not in self.aborted:
                sequence = started[spec.id]
                is_ending = sequence.finished or len(sequence.tokens) + 1 == sequence.max_length
                assert sequence.row != NO_ROW or is_ending

    def _check_output(self, spec):
        expected, reason = plain_run(spec, self.device.windows)
        outputs, computed = self.outputs[spec.id], self.device.computed[spec.id]
        if spec.id in self.aborted:
            assert self.tokens(spec.id) == expected[: len(outputs)]
            return
        assert self.tokens(spec.id) == expected
        assert [new.finish_reason for new in outputs] == [None] * (len(expected) - 1) + [reason]
        assert {new.num_cached for new in outputs} == {computed[0]}
        if spec.params.prompt_logprobs is not None:
            assert set(computed) >= set(range(len(spec.prompt) - 1))
