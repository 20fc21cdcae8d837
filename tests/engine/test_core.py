"""The scheduler and the runner together."""

import subprocess
import sys
import time

import pytest
import torch

from tests.support.engines import (
    assert_greedy_by_reference,
    drain,
    generate,
    load_reference,
    random_prompts,
    start_engine,
    submit,
)
from tests.support.tiny_models import write_tiny_model

TIGHT = {"kv_cache_max_tokens": 64, "max_model_len": 64, "max_num_batched_tokens": 7}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def test_next_step_is_launched_before_the_last_is_read(folder):
    with start_engine(folder) as engine:
        submit(engine, [1, 2, 3], 3)
        assert [len(engine.step().tokens) for _ in range(4)] == [0, 1, 1, 1]
        assert not engine.has_work


def test_an_urgent_sequence_overtakes_and_each_is_admitted_once(folder, device):
    prompts = random_prompts([20, 5])
    with start_engine(folder, device, max_num_seqs=1) as engine:
        (expected,) = generate(engine, prompts[:1], 6)
        patient, before = submit(engine, prompts[0], 6, priority=1), time.monotonic()
        reports = [engine.step() for _ in range(3)]
        assert before <= reports[0].launch_time <= reports[1].launch_time <= time.monotonic()
        urgent = submit(engine, prompts[1], 2)
        while engine.has_work:
            reports.append(engine.step())

    assert [each for report in reports for each in report.admitted] == [patient, urgent]
    tokens = [new for report in reports for new in report.tokens]
    assert [new.sequence_id for new in tokens] == [patient] * 3 + [urgent] * 2 + [patient] * 3
    assert [new.token for new in tokens if new.sequence_id == patient] == expected.tokens


def test_a_report_can_be_read_without_torch():
    code = "import sys, tokenmill.engine.report; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_seeded_draws_survive_company_and_preemption(folder, device):
    """T6, with penalties, whose counts must be rebuilt when the sequence resumes."""
    prompt, *others = random_prompts([6, 7, 5, 6])
    options = {"temperature": 1.0, "top_p": 0.9, "seed": 7, "frequency_penalty": 0.5}
    options |= {"repetition_penalty": 1.3}
    with start_engine(folder, device) as engine:
        (alone,) = generate(engine, [prompt], 40, **options)
    with start_engine(folder, device, **TIGHT) as engine:
        ids = [submit(engine, each, 30, temperature=1.0) for each in others]
        *_, crowded = drain(engine, [*ids, submit(engine, prompt, 40, **options)])
        assert engine.stats().preemptions > 1
    assert crowded.tokens == alone.tokens


def test_ids_beyond_the_tokenizer_are_never_sampled(folder, device):
    """T8"""
    with start_engine(folder, device, vocab_size=20) as engine:
        answers = generate(engine, random_prompts([4] * 8), 10)
        answers += generate(engine, random_prompts([4] * 8), 10, temperature=2.0)
    assert max(token for answer in answers for token in answer.tokens) < 20


def test_rows_and_pages_of_an_aborted_sequence_serve_the_next(folder, device):
    aborted, waiting = random_prompts([20, 11])
    with start_engine(folder, device, max_num_seqs=1, **TIGHT) as engine:
        first, second = submit(engine, aborted, 30), submit(engine, waiting, 10)
        for _ in range(5):
            engine.step()
        engine.abort(first)
        (answer,) = drain(engine, [second])
        assert engine.stats().free_pages == engine.stats().total_pages
    assert_greedy_by_reference(load_reference(folder), waiting, answer)


def test_equal_prompts_share_pages_within_one_step(folder, device):
    (prompt,) = random_prompts([35])
    with start_engine(folder, device) as engine:
        answers = generate(engine, [prompt] * 3, 5)
    assert [answer.num_cached for answer in answers] == [0, 32, 32]
    for answer in answers:
        assert_greedy_by_reference(load_reference(folder), prompt, answer)


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
def test_callers_default_dtype_changes_nothing(folder, default, device):
    (prompt,) = random_prompts([200])  # long enough to be split
    torch.set_default_dtype(default)
    try:
        with start_engine(folder, device) as engine:
            (answer,) = generate(engine, [prompt], 4)
            (sampled,) = generate(
                engine, [prompt], 4, temperature=1.0, top_p=0.9, presence_penalty=1
            )
    finally:
        torch.set_default_dtype(torch.float32)
    assert_greedy_by_reference(load_reference(folder), prompt, answer)
    with start_engine(folder, device) as engine:
        (want,) = generate(engine, [prompt], 4, temperature=1.0, top_p=0.9, presence_penalty=1)
    assert sampled.tokens == want.tokens


def test_more_sequences_than_one_slice_of_logits(folder, device):
    prompts, reference = random_prompts([2] * 600), load_reference(folder)
    with start_engine(folder, device, max_num_seqs=600, max_num_batched_tokens=1000) as engine:
        answers = generate(engine, prompts, 3)
    for index in (0, 499, 511, 512, 599):
        assert_greedy_by_reference(reference, prompts[index], answers[index])
