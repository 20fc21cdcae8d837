"""F2: a step that runs out of memory is taken again, smaller."""

from itertools import count

import pytest
import torch

from tests.support.engines import drain, generate, random_prompts, start_engine, submit
from tests.support.tiny_models import write_tiny_model
from tokenmill.text.constraint import Constraint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def exhaust_memory(device):
    torch.empty(2**60, dtype=torch.uint8, device=device)


def fail_logits(engine, device, when):
    """Steps run out of memory in the output layer, which no graph holds, `when(rows)`."""

    def hook(_, inputs):
        if when(len(inputs[0])):
            exhaust_memory(device)

    return engine._runner.model.lm_head.register_forward_pre_hook(hook)


def run_mixed_traffic(engine):
    long, short = random_prompts([50, 9])
    sampled = {"temperature": 1.0, "seed": 3, "frequency_penalty": 0.5}
    ids = [
        submit(engine, short, 8, **sampled),
        submit(engine, long, 5, prompt_logprobs=0),
        submit(engine, long, 5),
        submit(engine, short, 8, constraint=Constraint(allowed_token_ids=(5, 6, 7)), **sampled),
    ]
    return drain(engine, ids)


@pytest.mark.parametrize("overlap", [True, False])
def test_answers_are_the_same_wherever_memory_runs_out(folder, overlap, device, caplog):
    settings = {"max_num_batched_tokens": 32, "async_scheduling": overlap}
    with start_engine(folder, device, **settings) as engine:
        expected = run_mixed_traffic(engine)
    for failing in [{0}, {1}, {2}, {3}, {4}, {5}, {7}, {2, 3, 9}]:
        caplog.clear()
        with start_engine(folder, device, **settings) as engine:
            calls = count()
            fail_logits(engine, device, lambda _: next(calls) in failing)  # noqa: B023
            answers = run_mixed_traffic(engine)
            assert engine.stats().free_pages == engine.stats().total_pages
        assert caplog.text.count("ran out of memory") == len(failing)
        for got, want in zip(answers, expected, strict=True):
            assert got.tokens == want.tokens
            assert got.logprobs == pytest.approx(want.logprobs, abs=1e-3)
            assert got.prompt_logprobs == pytest.approx(want.prompt_logprobs, abs=1e-3)


def test_pages_that_a_failed_step_never_wrote_are_not_reused(folder, device, monkeypatch):
    (prompt,) = random_prompts([40])
    with start_engine(folder, device) as engine:
        (expected,) = generate(engine, [prompt], 4)
    with start_engine(folder, device) as engine:
        sequence_id = submit(engine, prompt, 4)
        with monkeypatch.context() as patch:
            patch.setattr(engine._runner, "forward", lambda plan: exhaust_memory(device))
            assert engine.step().admitted == []
        assert engine.step().admitted == [sequence_id]
        (answer,) = drain(engine, [sequence_id])
    assert (answer.tokens, answer.num_cached) == (expected.tokens, 0)


def test_a_lasting_shortage_is_served_in_steps_that_fit(folder, device):
    prompts = random_prompts([3] * 20)
    with start_engine(folder, device) as engine:
        expected = generate(engine, prompts, 30)
        fail_logits(engine, device, lambda rows: rows > 6)
        answers = generate(engine, prompts, 30)
    assert [each.tokens for each in answers] == [each.tokens for each in expected]


def test_running_out_in_the_smallest_step_is_the_engines_fault(folder, device):
    with start_engine(folder, device) as engine:
        fail_logits(engine, device, lambda rows: True)
        with pytest.raises(RuntimeError, match="allocate"):
            generate(engine, random_prompts([40, 3]), 4)


def test_other_errors_are_not_retried(folder, monkeypatch):
    with start_engine(folder) as engine:
        submit(engine, [1, 2, 3], 4)
        monkeypatch.setattr(engine._runner, "forward", lambda plan: torch.ones(2) @ torch.ones(3))
        with pytest.raises(RuntimeError, match="size"):
            engine.step()
