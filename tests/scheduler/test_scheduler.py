"""Batching, admission and preemption. `finish()` also compares every output with a plain run."""

import pytest

from tests.scheduler.simulation import Simulation, plain_run
from tests.support.windows import chunks_of
from tokenmill.config.window import Window
from tokenmill.errors import RequestError
from tokenmill.scheduler.geometry import longest_sequence


def prompt(number, length):
    """Prompts with different numbers share nothing."""
    return range(1000 * number, 1000 * number + length)


def ids(sequences):
    return [sequence.spec.id for sequence in sequences]


def spans(plan):
    return [(c.sequence.spec.id, c.start, c.stop, c.samples) for c in plan.chunks]


def test_decodes_come_first_and_prefill_chunks_fill_the_step():
    sim = Simulation(max_num_batched_tokens=8)
    for number, length in enumerate([3, 14, 9]):
        sim.add(prompt(number, length), 5)

    plans = [sim.step() for _ in range(3)]

    assert [plan.decode_lengths for plan in plans] == [[], [4], [5]]
    assert [spans(plan) for plan in plans] == [
        [(0, 0, 3, True), (1, 0, 5, False)],
        [(1, 5, 12, False)],
        [(1, 12, 14, True), (2, 0, 5, False)],
    ]
    sim.finish()


@pytest.mark.parametrize("max_num_seqs, step_tokens", [(32, 7), (3, 64)])
def test_the_smaller_limit_bounds_the_batch(max_num_seqs, step_tokens):
    sim = Simulation(num_pages=512, max_num_seqs=max_num_seqs, max_num_batched_tokens=step_tokens)
    for number in range(32):
        sim.add(prompt(number, 1 + number % 9), 30)
    sim.finish()

    assert max(len(plan.decodes) for plan in sim.plans) == min(max_num_seqs, step_tokens)


def test_a_row_is_reused_while_its_last_token_is_in_flight():
    sim = Simulation(max_num_seqs=1)
    first, second = sim.add(prompt(0, 3)), sim.add(prompt(1, 3))
    sim.step()

    assert ids(sim.launch().admitted) == [second]
    assert sim.tokens(first) == []
    sim.finish()


@pytest.mark.parametrize("is_eos, is_stop_id", [(True, False), (False, True), (True, True)])
def test_a_stop_drops_the_token_in_flight_and_names_only_a_stop_id(is_eos, is_stop_id):
    sim = Simulation()
    sim.add(prompt(0, 5))
    [token], _ = plain_run(sim.specs[0], (None,))
    stopped = sim.add(
        prompt(0, 5), 9, eos_ids=[token] * is_eos, stop_token_ids=[token] * is_stop_id
    )
    sim.finish()

    assert ids(sim.plans[1].decodes) == [stopped]
    [new] = sim.outputs[stopped]
    assert (new.finish_reason, new.stop_token) == ("stop", None if is_eos else token)


def test_abort_frees_everything_at_once_in_any_state():
    sim = Simulation(max_num_batched_tokens=8)
    decoding, prefilling, waiting = (sim.add(prompt(n, 4 + 20 * n), 9) for n in range(3))
    sim.step()
    sim.launch()
    assert (sim.scheduler.stats().running, sim.scheduler.stats().waiting) == (2, 1)

    for sequence_id in (decoding, prefilling, waiting, waiting, 99):
        sim.abort(sequence_id)

    assert not sim.scheduler.has_work
    assert sim.scheduler.stats().free_pages == sim.num_pages
    assert sim.scheduler.plan() is None
    sim.finish()


def test_uncapped_chats_run_together():
    """K1: each of them could fill the pool alone."""
    sim = Simulation(num_pages=64, page_size=4, max_num_batched_tokens=256)
    for number in range(16):
        sim.add(prompt(number, 6), 250)
    sim.step()

    assert len(sim.step().decodes) == 16


def test_a_sequence_larger_than_the_pool_is_refused_at_once():
    """K2."""
    sim = Simulation(num_pages=4, page_size=4)
    with pytest.raises(RequestError, match=r"10 tokens plus 7 .* at most 16 tokens"):
        sim.add(prompt(0, 10), 7)
    assert not sim.scheduler.has_work

    sim.add(prompt(0, 10), 6)
    sim.finish()


def test_a_large_request_is_not_overtaken_by_a_stream_of_small_ones():
    """K2."""
    sim = Simulation(num_pages=8, page_size=4)
    sim.add(prompt(0, 4), 8)
    large = sim.add(prompt(1, 30), 2)
    for number in range(2, 20):
        sim.add(prompt(number, 2), 2)
        sim.step()

    assert len(sim.tokens(large)) == 2
    sim.finish()
    assert [i for plan in sim.plans for i in ids(plan.admitted)] == list(range(20))


def test_a_prompt_waits_until_all_of_it_fits():
    sim = Simulation(num_pages=8, page_size=4, max_num_batched_tokens=8)
    sim.add(prompt(0, 6), 10)
    sim.add(prompt(1, 28))

    assert ids(sim.step().admitted) == [0]
    sim.finish()
    assert sim.scheduler.stats().preemptions == 0


def test_admission_leaves_room_for_running_decodes_to_grow():
    sim = Simulation(num_pages=6, page_size=4)
    sim.add(prompt(0, 4), 4)
    sim.add(prompt(1, 4), 4)
    sim.add(prompt(2, 16), 4)
    sim.finish()

    assert sim.scheduler.stats().preemptions == 0


@pytest.mark.parametrize("caching", [False, True])
def test_the_newest_is_preempted_and_keeps_its_token_in_flight(caching):
    """K3."""
    sim = Simulation(num_pages=4, page_size=4, enable_prefix_caching=caching)
    old, new = sim.add(prompt(0, 8), 6), sim.add(prompt(1, 6), 6)
    sim.step()

    assert ids(sim.launch().decodes) == [old]
    assert sim.tokens(new) == []
    sim.collect()
    assert len(sim.tokens(new)) == 1
    sim.finish()
    assert sim.scheduler.stats().preemptions == 1


def test_a_preempted_sequence_does_not_resume_before_its_token_is_known():
    """K3: its pages are all still cached, so only the missing token holds it back."""
    sim = Simulation(num_pages=3, page_size=4)
    sim.add(prompt(0, 4), 2)
    sim.add(prompt(1, 4), 3)
    sim.add(prompt(1, 4), 3)
    sim.finish()

    assert sim.scheduler.stats().preemptions > 0


@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_in_the_middle_of_a_prompt(overlap):
    """K3."""
    sim = Simulation(num_pages=8, page_size=2, max_num_batched_tokens=3, overlap=overlap)
    sim.add(prompt(0, 2), 14)
    victim = sim.add(prompt(1, 13), 3, prompt_logprobs=0)
    while not sim.scheduler.stats().preemptions:
        sim.step()

    assert 0 < len(sim.device.computed[victim]) < 13
    sim.finish()


@pytest.mark.parametrize("window", [Window(8), chunks_of(8), chunks_of(7)])
def test_a_window_lets_a_sequence_outgrow_the_pool(window):
    sim = Simulation(num_pages=5, page_size=4, windows=(window,), max_num_batched_tokens=8)
    sim.add(prompt(0, 70), 70)
    sim.finish()

    assert sim.scheduler.stats().preemptions == 0


@pytest.mark.parametrize(
    "num_pages, windows, expected",
    [
        (0, (None,), 0),
        (10, (None,), 40),
        (100, (None,), 99),
        (11, (None, None), 20),
        (4, (Window(8),), 16),  # 7 old and 8 new positions can lie on five pages
        (5, (Window(8),), 99),
        (15, (None, Window(8)), 40),
    ],
)
def test_longest_sequence_is_what_one_sequence_can_reach(num_pages, windows, expected):
    assert longest_sequence(num_pages, 4, windows, 8, limit=99) == expected
    if expected:
        sim = Simulation(num_pages=num_pages, windows=windows, max_num_batched_tokens=8)
        sim.add(prompt(0, expected - 3), 3)
        sim.finish()
