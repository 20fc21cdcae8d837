"""A large batch admits only what it expects to have room for."""

import pytest

from tokenmill.config.sampling import SamplingParams
from tokenmill.scheduler.forecast import LARGE_BATCH
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import SequenceSpec

PAGE, PROMPT, ANSWER, EOS = 4, 20, 20, 1
PAGES_EACH = (PROMPT + ANSWER) // PAGE


class Traffic:
    """Every answer has `ANSWER` tokens, but only some requests say so."""

    def __init__(self, room):
        self.added = self.most_running = 0
        self.scheduler = Scheduler(
            num_pages=room * PAGES_EACH,
            page_size=PAGE,
            windows=(None,),
            max_num_seqs=2048,
            max_num_batched_tokens=8192,
            enable_prefix_caching=False,
        )

    def add(self, count, *, may_stop=False, max_tokens=ANSWER, priority=0):
        eos_ids = frozenset([EOS] if may_stop else [])
        for number in range(self.added, self.added + count):
            spec = [2] * PROMPT, SamplingParams(), max_tokens, 0, eos_ids, priority
            self.scheduler.add(SequenceSpec(number, *spec))
        self.added += count

    def step(self):
        plan = self.scheduler.plan()
        self.most_running = max(self.most_running, len(plan.sampled))
        ends = [len(each.tokens) + 1 == PROMPT + ANSWER for each in plan.sampled]
        self.scheduler.commit(plan, [EOS if end else 2 for end in ends])
        return plan

    def preemptions(self):
        before = self.scheduler.stats().preemptions
        while self.scheduler.has_work:
            self.step()
        return self.scheduler.stats().preemptions - before


def test_answers_of_known_length_fill_the_cache_and_are_not_preempted():
    traffic = Traffic(room=300)
    traffic.add(500)
    assert traffic.preemptions() == 0
    assert traffic.most_running >= 300


def test_a_small_batch_takes_the_risk():
    traffic = Traffic(room=LARGE_BATCH // 4)
    traffic.add(LARGE_BATCH)
    assert traffic.preemptions() > 0
    assert traffic.most_running > 1.5 * (LARGE_BATCH // 4)


def test_other_answers_are_expected_to_be_like_the_last_ones():
    traffic = Traffic(room=300)
    traffic.add(500, may_stop=True, max_tokens=2000)
    assert traffic.preemptions() > 100
    assert traffic.most_running > 450  # a generous max_tokens reserves nothing
    traffic.add(500, may_stop=True, max_tokens=2000)
    assert traffic.preemptions() == 0


@pytest.mark.parametrize("priority, is_admitted", [(0, False), (-1, True)])
def test_an_urgent_request_does_not_wait_for_the_forecast(priority, is_admitted):
    traffic = Traffic(room=300)
    traffic.add(300)
    traffic.step()
    traffic.add(1, priority=priority)
    assert bool(traffic.step().admitted) == is_admitted


def test_answers_that_are_cut_short_lower_the_forecast():
    """As a stop string does."""
    traffic = Traffic(room=300)
    traffic.add(200, may_stop=True, max_tokens=2000)
    traffic.preemptions()
    traffic.add(200, may_stop=True, max_tokens=2000)
    for sequence in traffic.step().sampled:
        traffic.scheduler.abort(sequence.spec.id)
    traffic.add(400, may_stop=True, max_tokens=2000)
    assert len(traffic.step().admitted) == 400


def test_a_few_answers_make_no_forecast():
    traffic = Traffic(room=300)
    traffic.add(10, may_stop=True, max_tokens=2000)
    traffic.preemptions()
    traffic.add(400, may_stop=True, max_tokens=2000)
    assert len(traffic.step().admitted) == 400
