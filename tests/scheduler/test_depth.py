"""D4: the depth that adapts, on a simulated clock."""

import random
from collections import Counter, deque

import pytest

from tokenmill.scheduler.depth import AdaptiveDepths

MOST = 5


def bound_by_memory(sequences, depth):
    return 1 + 0.09 * depth


def bound_by_arithmetic(sequences, depth):
    return 1 + 0.8 * depth


def like_a_gpu(sequences, depth):
    return max(1, sequences * (1 + depth) / 150) + 0.09 * depth


def best_speed(cost, accuracy, sequences=1):
    return max(
        sum(accuracy**place for place in range(1 + depth)) / cost(sequences, depth)
        for depth in range(1 + MOST)
    )


def run(depths, cost, accuracy, steps, sequences=1, context=100):
    """Tokens a second for one sequence, and the depths. News comes a step late, and is noisy."""
    rng, lengths = random.Random(0), [context] * sequences
    in_flight, chosen = deque(), []
    tokens = seconds = 0
    for _ in range(steps):
        depth = depths.choose(lengths, room=10_000, is_timed=True)
        counts = [
            next((place for place in range(depth) if rng.random() >= accuracy), depth)
            for _ in lengths
        ]
        taken = cost(sequences, depth)
        chosen.append(depth)
        tokens, seconds = tokens + 1 + sum(counts) / sequences, seconds + taken
        noise = 5 if rng.random() < 0.02 else rng.uniform(0.99, 1.01)
        in_flight.append((depth, counts, taken * noise))
        if len(in_flight) > 1:
            depth, counts, taken = in_flight.popleft()
            if depth:
                depths.note_accepted(depth, counts)
            depths.note_time(lengths, depth, taken)
    return tokens / seconds, chosen


@pytest.mark.parametrize("sequences", [1, 16, 128])
@pytest.mark.parametrize("cost", [bound_by_memory, bound_by_arithmetic, like_a_gpu])
def test_useless_drafts_cost_little_even_in_the_first_steps(cost, sequences):
    depths = AdaptiveDepths(MOST)
    assert run(depths, cost, 0.0, 200, sequences)[0] > 0.95 / cost(sequences, 0)
    assert run(depths, cost, 0.0, 1000, sequences)[0] > 0.985 / cost(sequences, 0)


@pytest.mark.parametrize("accuracy", [0.15, 0.4, 0.7, 0.95])
@pytest.mark.parametrize("sequences", [1, 48, 128])
@pytest.mark.parametrize("cost", [bound_by_memory, bound_by_arithmetic, like_a_gpu])
def test_it_comes_near_the_best_fixed_depth(cost, sequences, accuracy):
    speed, _ = run(AdaptiveDepths(MOST), cost, accuracy, 1500, sequences)
    assert speed > 0.95 * best_speed(cost, accuracy, sequences)


def test_it_soon_follows_acceptance_down_and_up_again():
    depths = AdaptiveDepths(MOST)
    usual = [
        Counter(run(depths, bound_by_memory, accuracy, 150)[1][75:]).most_common(1)[0][0]
        for accuracy in (0.95, 0.0, 0.95)
    ]
    assert usual == [MOST, 0, MOST]


@pytest.mark.parametrize("cost, accuracy", [(bound_by_memory, 0.5), (bound_by_arithmetic, 0.95)])
def test_a_crowd_that_drafted_badly_does_not_hold_back_those_after_it(cost, accuracy):
    depths = AdaptiveDepths(MOST)
    run(depths, bound_by_memory, 0.0, 1000, sequences=128)
    run(depths, cost, accuracy, 800)
    assert run(depths, cost, accuracy, 200)[0] > 0.93 * best_speed(cost, accuracy)


def test_each_load_has_its_own_depth():
    depths = AdaptiveDepths(MOST)
    loads = [(1, 100, bound_by_memory), (64, 100, bound_by_arithmetic)]
    loads.append((1, 100_000, bound_by_arithmetic))
    for sequences, context, cost in loads:
        run(depths, cost, 0.6, 300, sequences, context)
    chosen = [depths.choose([length] * n, 10_000, is_timed=False) for n, length, _ in loads]
    assert chosen[0] >= 2 and chosen[1:] == [0, 0]


def test_the_room_in_a_step_caps_it():
    depths = AdaptiveDepths(MOST)
    run(depths, bound_by_memory, 1.0, 100, sequences=4)
    assert [depths.choose([100] * 4, room, is_timed=False) for room in (0, 3, 9)] == [0, 0, 2]
