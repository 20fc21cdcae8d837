"""K3, F2: priorities, preemption, constraints, aborts and shortages of memory together."""

import random

import pytest

from tests.engine.test_constraints import TIGHT, Model, is_empty, matching
from tests.engine.test_out_of_memory import fail_logits
from tests.support.engines import drain, random_prompts, submit
from tokenmill.text.constraint import Constraint

MOST_STEPS = 50_000  # those that only wait for a grammar included
KINDS = [
    {},
    {"temperature": 1, "seed": 5, "frequency_penalty": 0.5},
    {"constraint": Constraint(allowed_token_ids=(5, 6, 7), banned=((5, 5), (6, 6)))},
    matching("([0-3][X-Z]){6}"),
    matching("[a-f]{3,20}") | {"temperature": 1, "seed": 9, "min_tokens": 6},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("overlap", [True, False])
def test_each_sequence_gets_the_tokens_that_it_gets_in_peace(model, overlap):
    rng = random.Random(overlap)
    prompts = random_prompts([rng.randint(1, 30) for _ in range(4)])
    requests = [(prompt, kind) for prompt in prompts for kind in KINDS]
    with model.start() as engine:
        in_peace = drain(engine, [submit(engine, prompt, 16, **kind) for prompt, kind in requests])

    to_send = list(zip(requests, in_peace, strict=True))
    rng.shuffle(to_send)
    expected, tokens, aborted = {}, {}, set()
    with model.start(**TIGHT, async_scheduling=overlap) as engine:
        fail_logits(engine, "cpu", lambda rows: rows > 1 and rng.random() < 0.1)
        for _ in range(MOST_STEPS):
            if to_send and rng.random() < 0.3:
                (prompt, kind), answer = to_send.pop()
                new_id = submit(engine, prompt, 16, priority=rng.randrange(3), **kind)
                expected[new_id], tokens[new_id] = answer.tokens, []
            if to_send and tokens and rng.random() < 0.05:
                aborted.add(victim := rng.choice(list(tokens)))
                engine.abort(victim)
            report = engine.step()
            assert not report.failures
            for new in report.tokens:
                assert new.sequence_id not in aborted
                tokens[new.sequence_id].append(new.token)
            if not (to_send or engine.has_work):
                break
        assert is_empty(engine) and engine.stats().preemptions

    for sequence_id, got in tokens.items():
        assert got == expected[sequence_id][: len(got) if sequence_id in aborted else None]
