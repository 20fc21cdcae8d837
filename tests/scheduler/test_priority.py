"""Who goes first, and who gives way. `finish()` also compares every output with a plain run."""

import gc

import pytest

from tests.scheduler.simulation import Simulation
from tests.scheduler.test_scheduler import ids, prompt, spans
from tokenmill.config.window import Window
from tokenmill.scheduler.sequence import Sequence


def preemptions(sim):
    return sim.scheduler.stats().preemptions


def test_the_lowest_priority_is_admitted_first_and_ties_go_by_arrival():
    sim = Simulation(max_num_seqs=1)
    for number, priority in enumerate([5, 0, -3, 5, 0, -3]):
        sim.add(prompt(number, 3), 2, priority=priority)
    sim.finish()

    assert [i for plan in sim.plans for i in ids(plan.admitted)] == [2, 5, 1, 4, 0, 3]


def test_when_pages_run_out_the_newest_of_the_least_urgent_gives_way():
    sim = Simulation(num_pages=5, page_size=4)
    older, _ = (sim.add(prompt(number, 1), 9, priority=1) for number in range(2))
    sim.step()
    urgent = sim.add(prompt(2, 7), 9)
    while not preemptions(sim):
        plan = sim.step()

    assert ids(plan.decodes) == [older, urgent]
    sim.finish()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("limit", ["max_num_seqs", "max_num_batched_tokens"])
def test_urgent_arrivals_take_the_places_of_the_least_urgent(limit, overlap):
    sim = Simulation(overlap=overlap, **{limit: 3})
    for number, priority in enumerate([2, 1, 2]):
        sim.add(prompt(number, 1), 20, priority=priority)
    sim.step()
    urgent, equal = sim.add(prompt(3, 1), 3), sim.add(prompt(4, 1), 3, priority=2)
    plan = sim.step()

    assert (ids(plan.decodes), ids(plan.admitted)) == ([1, 0], [urgent])
    sim.finish()
    assert [i for plan in sim.plans[2:] for i in ids(plan.admitted)] == [2, equal]


def test_several_urgent_arrivals_start_in_one_step():
    sim = Simulation(max_num_seqs=4)
    for number in range(4):
        sim.add(prompt(number, 4), 20, priority=1)
    sim.step()
    urgent = [sim.add(prompt(number, 5), 3) for number in range(4, 7)]
    plan = sim.step()  # in which each victim was about to get a new page

    assert (ids(plan.decodes), ids(plan.admitted)) == ([0], urgent)
    sim.finish()


def test_an_urgent_prompt_takes_pages_from_no_more_sequences_than_it_must():
    sim = Simulation(num_pages=12, page_size=4)
    for number in range(3):
        sim.add(prompt(number, 9), 3, priority=1)
    sim.step()
    urgent = sim.add(prompt(3, 20), 2)
    plan = sim.step()

    assert (ids(plan.decodes), ids(plan.admitted)) == ([0, 1], [urgent])
    sim.finish()


def test_nobody_is_preempted_while_that_would_not_make_room():
    sim = Simulation(num_pages=12, page_size=4)
    sim.add(prompt(0, 25), 4)
    sim.add(prompt(1, 5), 4, priority=1)
    sim.step()
    sim.add(prompt(2, 24), 2)
    sim.finish()

    assert preemptions(sim) == 0


def test_pages_that_a_more_urgent_sequence_shares_are_no_reason_to_preempt():
    sim = Simulation(num_pages=12, page_size=4)
    sim.add(prompt(0, 25), 4)
    sim.add(prompt(0, 25), 4, priority=1)
    sim.step()
    sim.add(prompt(2, 24), 2)
    sim.finish()

    assert preemptions(sim) == 0


def test_pages_that_the_victims_share_among_themselves_make_room():
    sim = Simulation(num_pages=12, page_size=4)
    for _ in range(2):
        sim.add(prompt(0, 25), 4, priority=1)
    sim.step()
    urgent = sim.add(prompt(2, 40), 2)

    assert ids(sim.step().admitted) == [urgent]
    sim.finish()


def test_a_long_prefill_pauses_for_an_urgent_prompt_and_loses_nothing():
    sim = Simulation(max_num_batched_tokens=8, enable_prefix_caching=False)
    long = sim.add(prompt(0, 60), priority=1)
    sim.step()
    urgent = sim.add(prompt(1, 11), 2)

    assert spans(sim.step()) == [(urgent, 0, 8, False)]
    assert spans(sim.step()) == [(urgent, 8, 11, True), (long, 8, 13, False)]
    sim.finish()
    assert sim.device.computed[long] == list(range(60))


def test_a_prefill_that_ends_as_it_makes_room_is_not_preempted_in_that_step():
    """Its last chunk fills pages of the urgent prompt's prefix, which then needs fewer."""
    sim = Simulation(num_pages=7, page_size=4, windows=(Window(4),), max_num_batched_tokens=16)
    sim.add(prompt(0, 6), 3, priority=-1)
    paused = sim.add(prompt(1, 14), 3, priority=1)
    sim.step()
    urgent = sim.add(prompt(1, 28), 2)

    assert spans(sim.step()) == [(paused, 10, 14, True)]
    assert ids(sim.step().admitted) == [urgent]
    sim.finish()


def test_aborted_sequences_leave_nothing_in_the_queue():
    def count_sequences():
        return sum(type(each) is Sequence for each in gc.get_objects())

    sim = Simulation(max_num_seqs=1)
    sim.add(prompt(0, 3), 5, priority=-1)
    sim.step()
    gc.collect()
    before = count_sequences()
    for sequence_id in [sim.add([1], priority=number % 500) for number in range(2000)]:
        sim.abort(sequence_id)

    assert count_sequences() == before
    assert sim.scheduler._waiting._priorities == []
    sim.finish()
