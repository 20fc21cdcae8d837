"""Prefix reuse and eviction, on pages of four tokens."""

from array import array
from hashlib import sha256

import pytest

from tests.scheduler.simulation import Simulation
from tokenmill.config.window import Window

A, B, C, D = ([token] * 4 for token in range(100, 104))
TAIL = [7]


def test_a_prompt_of_whole_pages_still_computes_its_last_page():
    """K4."""
    sim = Simulation()

    assert [sim.reused(prompt) for prompt in (A + B, A + B, A + B + TAIL)] == [0, 4, 8]
    stats = sim.scheduler.stats()
    assert (stats.prompt_tokens_queried, stats.prompt_tokens_hit) == (25, 12)


def test_prompt_logprobs_take_no_hit_but_leave_one():
    """K4."""
    sim = Simulation()

    assert [sim.reused(A + B + TAIL, prompt_logprobs=0) for _ in range(2)] == [0, 0]
    assert sim.reused(A + B + TAIL) == 8


def test_resuming_reuses_scored_pages_without_counting_them_as_cached():
    """K4."""
    sim = Simulation(num_pages=5)
    sim.add(A, 3)
    victim = sim.add(B + C + D, 3, prompt_logprobs=0)
    sim.finish()

    stats = sim.scheduler.stats()
    assert (stats.preemptions, stats.prompt_tokens_queried, stats.prompt_tokens_hit) == (1, 16, 0)
    assert sim.device.computed[victim].count(0) == 1


def test_a_prompt_is_scored_in_full_wherever_preemption_cuts_it():
    """K4: the first sequence keeps the whole prompt cached, ready to be skipped."""
    for num_pages in range(16, 26):
        sim = Simulation(num_pages=num_pages, page_size=1, max_num_batched_tokens=2)
        sim.add(A + B, 8)
        sim.add(A + B, 1, prompt_logprobs=0)
        sim.finish()


def test_a_page_is_reused_only_after_the_same_prefix():
    sim = Simulation()
    sim.reused(A + B + TAIL)
    sim.reused(C + D + TAIL)

    assert sim.reused(A + D + TAIL) == 4
    assert sim.reused(B + TAIL) == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_the_next_chat_turn_reuses_generated_tokens(overlap):
    sim = Simulation(overlap=overlap)
    sim.reused(A + TAIL, 8)

    assert sim.reused(A + TAIL + sim.tokens(0) + B) == 12


def test_choices_admitted_together_share_their_prompt():
    sim = Simulation()
    for seed in range(4):
        sim.add(A + B + TAIL, 3, seed=seed)

    assert [chunk.start for chunk in sim.step().chunks] == [0, 8, 8, 8]
    assert sim.scheduler.stats().free_pages == sim.num_pages - 2 - 4
    sim.finish()


def test_blank_pages_are_used_before_cached_ones():
    sim = Simulation(num_pages=3)
    sim.reused(A + B + TAIL)
    for token in range(5):
        sim.reused([token])

    assert sim.reused(A + B + TAIL) == 8


def test_the_least_recently_used_page_is_evicted():
    sim = Simulation(num_pages=3)
    for page in (A, B, A, C):
        sim.reused(page + TAIL)

    assert [sim.reused(page + TAIL) for page in (A, C, B)] == [4, 4, 0]


@pytest.mark.parametrize("groups", [1, 2])
def test_tails_are_evicted_before_heads(groups):
    sim = Simulation(num_pages=4 * groups, windows=(None,) * groups)
    sim.reused(A + B + C + TAIL)
    sim.reused(D + TAIL)

    assert sim.reused(A + B + C + TAIL) == 8


def test_a_windowed_group_needs_only_the_pages_in_its_window():
    sim = Simulation(num_pages=9, windows=(None, Window(5)), max_num_batched_tokens=4)
    sim.reused(A + B + C + D + A + TAIL)  # the windowed group's first pages get evicted

    assert sim.reused(A + B + C + D + A + TAIL) == 20
    assert sim.reused(A + B + TAIL) == 0


def test_nothing_is_reused_after_a_reset_or_when_disabled():
    sim = Simulation()
    sim.add(A + B + TAIL, 9)
    sim.step()
    sim.scheduler.reset_prefix_cache()
    assert sim.reused(A + B + TAIL) == 0

    sim = Simulation(enable_prefix_caching=False)
    assert [sim.reused(A + B + TAIL) for _ in range(2)] == [0, 0]


def test_only_equal_salts_share_pages():
    sim = Simulation()
    salts = [b"", b"one", b"two", b"one", b"", b"two", bytes(32)]

    assert [sim.reused(A + B + TAIL, salt=salt) for salt in salts] == [0, 0, 0, 8, 8, 8, 0]


@pytest.mark.parametrize(
    "start", [bytes(32), sha256().digest(), sha256(sha256().digest()).digest()]
)
def test_a_salt_cannot_stand_in_for_the_first_page_of_a_chain(start):
    sim = Simulation()
    sim.reused(A + B + TAIL)
    link = start + array("I", A).tobytes()

    assert [sim.reused(B + TAIL, salt=salt) for salt in (link, sha256(link).digest())] == [0, 0]
