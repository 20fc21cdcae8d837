import random
from collections import deque
from dataclasses import replace

import pytest

from tokenmill.bench.figures import Measurement
from tokenmill.bench.floor import Ceilings, Floor, time_floor
from tokenmill.config.window import Window
from tokenmill.models.cost import ModelCost

# Seconds: 10 to read the weights, 0.1 to read a key; 3 a token, 0.5 the head, 0.01 a pair.
CEILINGS = Ceilings(read=100, matmul={"bfloat16": 100, "fp8": 200})
COST = ModelCost(
    weight_bytes=1000,
    layer_flops={"bfloat16": 100, "fp8": 400},
    head_flops=50,
    kv_bytes_per_token=10,
    attention_flops=2,
    windows=[None],
)


def floor(lengths, slots, cost=COST, cached=0):
    requests = [Measurement(prompt, output, cached, 0, 0, 0) for prompt, output in lengths]
    return time_floor(requests, slots=slots, cost=cost, dtype="bfloat16", ceilings=CEILINGS)


def assert_floor(actual, expected):
    assert vars(actual) == pytest.approx(vars(expected))


def test_one_request_pays_for_its_prefill_and_then_for_reading():
    # The prompt's tokens see 1 + 2 + 3 + 4 keys, and the two decodes 5 + 6.
    expected = Floor(memory=30 + 1.1, arithmetic=18 + 1.5 + 0.21, serial=12.6 + 21.1)

    assert_floor(floor([(4, 3)], slots=1), expected)
    assert expected.seconds == expected.serial


def test_a_batch_shares_the_weights_but_not_the_arithmetic():
    expected = Floor(memory=30 + 8 * 1.1, arithmetic=8 * 19.71, serial=33.7)

    assert_floor(floor(8 * [(4, 3)], slots=8), expected)


def test_fewer_slots_mean_more_readings_of_the_weights():
    assert floor(8 * [(4, 3)], slots=2).memory == pytest.approx(120 + 8 * 1.1)
    assert floor(8 * [(4, 3)], slots=1).seconds == pytest.approx(8 * 33.7)


def test_a_window_caps_the_keys_that_are_seen():
    windowed = floor([(4, 3)], slots=1, cost=replace(COST, windows=[Window(3)]))

    assert windowed.memory == pytest.approx(30 + 0.6)
    assert windowed.arithmetic == pytest.approx(19.5 + 0.09 + 0.06)


def test_each_layer_has_its_own_window():
    """The two decodes see 5 and 6 keys in one layer, and 1 and 2 in the other."""
    cost = replace(COST, windows=[None, Window(4, slides=False)])

    assert floor([(4, 3)], slots=1, cost=cost).memory == pytest.approx(30 + 0.1 * (11 + 3) / 2)
    shared = floor([(4, 3)], slots=1, cost=cost, cached=2)
    assert shared.memory == pytest.approx(30 + 0.1 * (7 + 3) / 2)


def test_cached_tokens_are_not_computed():
    assert floor([(4, 3)], slots=1, cached=2).arithmetic == pytest.approx(12 + 1.5 + 0.18)


def ideal_engine_seconds(lengths, slots, budget, window):
    """Step through a schedule token by token, each step running at the ceilings."""
    waiting, running, seconds = deque([*length, 0] for length in lengths), [], 0.0
    while waiting or running:
        while waiting and len(running) < slots:
            running.append(waiting.popleft())
        reading, arithmetic, left = 10.0, 0.0, budget
        for request in running:
            prompt, _, done = request
            stop = min(max(prompt, done + 1), done + left)
            keys = [min(position + 1, window or position + 1) for position in range(done, stop)]
            if keys:
                arithmetic += 3 * len(keys) + 0.01 * sum(keys) + 0.5 * (stop >= prompt)
                reading += 0.1 * keys[0] * (done >= prompt)
            request[2], left = stop, left - len(keys)
        running = [request for request in running if request[2] < request[0] + request[1] - 1]
        seconds += max(reading, arithmetic)
    return seconds


@pytest.mark.parametrize("window", [None, 5])
def test_no_schedule_beats_the_floor(window):
    draw, cost = random.Random(0).randint, replace(COST, windows=[window and Window(window)])
    for _ in range(200):
        lengths = [(draw(1, 20), draw(1, 20)) for _ in range(draw(1, 12))]
        slots = draw(1, len(lengths))
        seconds = ideal_engine_seconds(lengths, slots, draw(1, 40), window)

        assert floor(lengths, slots, cost).seconds <= seconds + 1e-9
