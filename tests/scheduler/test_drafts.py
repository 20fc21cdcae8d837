"""Pages and tokens when a step gives a sequence an unknown number of them."""

import random

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.scheduler.simulation import Device, Simulation, next_token
from tests.scheduler.test_random_traffic import MAX_LENGTH, add_request, shapes
from tokenmill.scheduler.depth import Depths
from tokenmill.scheduler.geometry import longest_sequence
from tokenmill.scheduler.plan import REJECTED


class DraftingDevice(Device):
    """Its drafts are right by chance. With a head, a slot also gets the token that follows it."""

    def __init__(self, page_size, windows, rng, accuracy, has_head):
        super().__init__(page_size, windows)
        self.rng, self.accuracy, self.has_head = rng, accuracy, has_head
        self.following = {}  # by slot

    def run(self, plan):
        for sequence in plan.admitted:
            self.sequences[sequence.row] = sequence
            self.tokens[sequence.row] = list(sequence.tokens)
            self.tables.pop(sequence.row, None)
        for row, bound in zip(plan.decode_rows, plan.decode_lengths, strict=True):
            assert len(self.tokens[row]) <= bound
            self.spans[row] = range(len(self.tokens[row]) - 1, len(self.tokens[row]) + plan.depth)
        for chunk in plan.chunks:
            self.spans[chunk.sequence.row] = range(chunk.start, chunk.stop)
        self._write_tables(plan)
        runs = [self._verify(row) for row in plan.decode_rows]
        for chunk in plan.chunks:
            row = chunk.sequence.row
            for position in self.spans[row]:
                token = self._compute(row, position)
            if chunk.samples:
                self.tokens[row].append(token)
                runs.append([token])
            self._absorb(row, chunk.start, chunk.stop)
        return [
            token for run in runs for token in (run + [REJECTED] * plan.depth)[: 1 + plan.depth]
        ]

    def _verify(self, row):
        tokens, span = self.tokens[row], self.spans[row]
        if self.has_head and self.windows[0] is None:
            for position in range(span.start):
                assert self.following[self._slot(row, 0, position)] == tokens[position + 1]
        for position in span:
            tokens.append(self._compute(row, position))
            if self.rng.random() >= self.accuracy:
                break
        for position in range(len(tokens) - 1, span.stop):
            self._write(row, position, lambda _: "a wrong draft")
        self._absorb(row, span.start, len(tokens) - 1)
        return tokens[span.start + 1 :]

    def _compute(self, row, position):
        self.computed[self.sequences[row].spec.id].append(position)
        self._write(row, position, lambda group: self._value(row, group, position))
        return next_token(self._attend(row, position), self.sequences[row].spec.seed)

    def _write(self, row, position, value_of):
        for group in range(len(self.windows)):
            page, offset = self._slot(row, group, position)
            assert self.writers[page] == row
            self.pages[page][offset] = value_of(group)

    def _absorb(self, row, start, stop):
        for position in range(start, stop):
            self.following[self._slot(row, 0, position)] = self.tokens[row][position + 1]


class AnyDepth(Depths):
    def __init__(self, most, rng):
        super().__init__(most)
        self.rng = rng

    def choose(self, lengths, room, *, is_timed):
        limit = super().choose(lengths, room, is_timed=is_timed)
        return self.rng.choice([limit, self.rng.randint(0, limit)])


class DraftingSimulation(Simulation):
    def __init__(self, depths, rng=None, accuracy=1.0, has_head=False, **shape):
        super().__init__(depths=depths, sees_next_token=has_head, **shape)
        geometry = self.device.page_size, self.device.windows
        self.device = DraftingDevice(*geometry, rng or random.Random(0), accuracy, has_head)

    def _check_victims(self, ran):
        """Drafts change nothing in the order of service."""

    def _check_plan(self, plan):
        assert plan.num_tokens <= self.scheduler.step_tokens


@settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(
    shape=shapes,
    pool_tokens=st.integers(32, 80),
    most=st.sampled_from([3, 1, 5]),
    accuracy=st.sampled_from([0.7, 1.0, 0.0]),
    has_head=st.booleans(),
    overlap_share=st.sampled_from([1.0, 0.5]),
    priorities=st.sampled_from([[0], [-7, 0, 0, 3]]),
    rng=st.randoms(use_true_random=True),
)
def test_no_token_is_doubled_or_lost_and_no_wrong_draft_is_ever_read(
    shape, pool_tokens, most, accuracy, has_head, overlap_share, priorities, rng
):
    """K3 and D2. The simulation holds the assertions."""
    num_pages = pool_tokens // shape["page_size"] * len(shape["windows"])
    max_length = longest_sequence(num_pages, limit=MAX_LENGTH, lookahead=2 * most, **shape)
    simulation = DraftingSimulation(
        AnyDepth(most, rng), rng, accuracy, has_head, num_pages=num_pages, max_num_seqs=8, **shape
    )
    for _ in range(60):
        if rng.random() < 0.2:
            add_request(simulation, rng, max_length, priorities)
        if rng.random() < 0.01:
            simulation.run_out_of_memory()
        plan = simulation.launch()
        if rng.random() < 0.03 and simulation.specs:
            simulation.abort(rng.choice(simulation.specs).id)
        simulation.collect(keep=1 if plan and rng.random() < overlap_share else 0)
    simulation.finish()


def test_prompts_come_before_drafts():
    simulation = DraftingSimulation(Depths(3), max_num_batched_tokens=10)
    for seed in range(2):
        simulation.add([seed], 30)
    simulation.step()
    simulation.add([5] * 20, 30)
    plans = [simulation.step() for _ in range(4)]
    assert [(plan.depth, plan.num_tokens) for plan in plans] == [(0, 10), (0, 10), (2, 10), (2, 9)]


def test_nothing_is_drafted_above_max_concurrency():
    simulation = DraftingSimulation(Depths(3, most_sequences=2), accuracy=0.0)
    for length in (4, 20, 20):
        simulation.add([1], length)
    simulation.finish()
    assert {(len(plan.decodes), plan.depth) for plan in simulation.plans[1:]} == {(3, 0), (2, 3)}


def test_the_counters_add_up():
    simulation = DraftingSimulation(Depths(3))
    simulation.add([1], 1 + 4 + 4 + 2)
    simulation.finish()
    stats = simulation.scheduler.stats()
    assert (stats.drafted_runs, stats.draft_tokens, stats.accepted_tokens) == (3, 9, 3 + 3 + 1)
    assert sum(not new.is_extra for new in simulation.outputs[0]) == 1 + 3


def test_with_a_head_a_page_is_reused_only_if_the_token_after_it_agrees():
    """D4"""
    first, other = [*range(8), 1, 1], [*range(8), 2, 1]
    for has_head, reused in ((False, [0, 8, 8]), (True, [0, 8, 4])):
        simulation = DraftingSimulation(Depths(3), has_head=has_head)
        assert [simulation.reused(prompt, 5) for prompt in (first, first, other)] == reused
