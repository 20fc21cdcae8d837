import math
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tokenmill.config.sampling import SamplingParams
from tokenmill.kernels.launch import forcing_triton
from tokenmill.kernels.logprobs import top_logprobs
from tokenmill.kernels.transfer import upload
from tokenmill.runner.sampler import Sampler
from tokenmill.scheduler.sequence import Sequence, SequenceSpec

VOCAB = 45


@pytest.fixture(params=["reference", "kernels"])
def backend(request, kernel_device):
    """The device, once with each implementation."""
    with forcing_triton(request.param == "kernels"):
        yield kernel_device


def sequence(row, *, prompt=(1, 2, 3), output=(), seed=0, eos_ids=(), **params):
    params = SamplingParams(**params).inherit({})
    result = Sequence(SequenceSpec(row, list(prompt), params, 100_000, seed, frozenset(eos_ids)))
    result.row = row
    result.tokens += output
    return result


def generate(sampler, sequences, logits, steps):
    """Decode with the same logits, [width], at every step. Returns all outputs so far."""
    batch = logits.repeat(len(sequences), 1)
    rows = np.array([each.row for each in sequences], np.int32)
    for _ in range(steps):
        positions = np.array([len(each.tokens) - 1 for each in sequences], np.int32)
        tokens = sampler.sample(
            batch, upload(rows, logits.device), upload(positions, logits.device), rows
        )
        for each, token in zip(sequences, tokens.tolist(), strict=True):
            each.tokens.append(token)
    assert (batch == logits).all()
    return [each.tokens[len(each.spec.prompt) :] for each in sequences]


def run(sequences, logits, steps, vocab_size=VOCAB):
    sampler = Sampler(max_rows=8, vocab_size=vocab_size, device=logits.device)
    sampler.admit(sequences)
    return generate(sampler, sequences, logits, steps)


def greedy_by_the_book(spec, logits, steps):
    params, output = spec.params, []
    for _ in range(steps):
        scores = logits.cpu().float().clone()
        for token, bias in (params.logit_bias or {}).items():
            scores[token] += bias
        repetition = RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))
        scores = repetition(torch.tensor([spec.prompt + output]), scores[None])[0]
        for token, count in Counter(output).items():
            scores[token] -= params.presence_penalty + params.frequency_penalty * count
        if len(output) < params.min_tokens:
            scores[[*spec.eos_ids, *params.stop_token_ids]] = -math.inf
        output.append(int(scores.argmax()))
    return output


@pytest.mark.parametrize("shift", [0, -6])
def test_each_row_gets_its_own_bias_penalties_and_mask(shift, backend):
    logits = torch.randn(VOCAB).to(backend) + shift
    first, second, third = logits.topk(3).indices.tolist()
    settings = [
        {},
        {"repetition_penalty": 1.4},
        {"presence_penalty": 0.8},
        {"frequency_penalty": 0.3},
        {"logit_bias": {first: -100, 7: 1.5}},
        {"min_tokens": 4, "eos_ids": [first], "stop_token_ids": [second]},
        {"repetition_penalty": 2, "frequency_penalty": -0.1, "logit_bias": {third: 9, 7: 7}},
        {"min_tokens": 2, "eos_ids": [7], "logit_bias": {7: 100}, "presence_penalty": 2},
    ]
    sequences = [
        sequence(7 - index, prompt=[first, third, first], temperature=0, **setting)
        for index, setting in enumerate(settings)
    ]
    expected = [greedy_by_the_book(each.spec, logits, 8) for each in sequences]
    assert run(sequences, logits, 8) == expected


def test_the_longest_lists_of_biases_and_stop_tokens_fit(backend):
    logits = torch.zeros(3000, device=backend)
    logits[:160] = 50
    longest = sequence(
        0,
        temperature=0,
        min_tokens=1,
        eos_ids=range(32),
        stop_token_ids=range(32, 160),
        logit_bias={1976 + index: index / 100 for index in range(1024)},
    )
    assert run([longest], logits, 2, vocab_size=3000) == [[2999, 0]]


def test_a_seed_draws_the_same_alone_in_company_and_after_preemption(backend):
    """T6"""
    logits = torch.randn(VOCAB).to(backend)
    params = {"seed": 7, "top_p": 0.9, "repetition_penalty": 1.5, "frequency_penalty": 1.0}
    [alone] = run([sequence(0, **params)], logits, 8)
    other, in_company = run([sequence(0, **params | {"seed": 8}), sequence(5, **params)], logits, 8)
    [resumed] = run([sequence(3, output=alone[:4], **params)], logits, 4)
    assert alone == in_company == resumed != other


@pytest.mark.parametrize("params", [{}, {"presence_penalty": 0.01}])
def test_a_reused_row_forgets_its_last_owner(params, backend):
    logits = torch.arange(VOCAB, device=backend) / 10
    sampler = Sampler(max_rows=2, vocab_size=VOCAB, device=backend)
    old = sequence(0, prompt=[44], repetition_penalty=9, logit_bias={3: 100}, top_k=2)
    sampler.admit([old])
    generate(sampler, [old], logits, 1)
    new = [
        sequence(0, temperature=0, **params),
        sequence(1, temperature=0, logit_bias={5: 100}),
    ]
    sampler.admit(new)
    assert generate(sampler, new, logits, 2) == [[44, 44], [5, 5]]


def test_extreme_settings_act_as_greedy_beside_a_sampled_row(backend):
    """T7"""
    logits = torch.randn(VOCAB).to(backend)
    extremes = [{"temperature": 1e-6}, {"temperature": 1e-300}, {"top_p": 1e-300}, {"min_p": 1}]
    sequences = [sequence(row, **params) for row, params in enumerate(extremes)]
    *greedy, plain, huge_k = run([*sequences, sequence(6), sequence(7, top_k=10**9)], logits, 4)
    assert greedy == [[int(logits.argmax())] * 4] * 4
    assert plain == huge_k
    assert len(set(plain)) > 1


def test_top_k_of_one_is_greedy_even_in_a_tie():
    assert run([sequence(0, top_k=1)], torch.zeros(VOCAB), 5) == [[0] * 5]


@pytest.mark.parametrize("width", [VOCAB + 1, 128])
def test_ids_beyond_the_tokenizer_are_ignored_everywhere(width, backend):
    """T8"""
    logits = torch.zeros(width, device=backend)
    logits[VOCAB:], logits[9] = 1000, 100
    beyond = {"prompt": [48 + 9], "logit_bias": {VOCAB: 100}, "eos_ids": [99], "min_tokens": 1}
    assert run([sequence(0)], logits, 1) == [[9]]
    neighbours = [
        sequence(0, repetition_penalty=1000, **beyond),
        sequence(1, repetition_penalty=1000),
    ]
    assert run(neighbours, logits, 1) == [[9], [9]]


def test_counts_saturate_instead_of_wrapping(backend):
    logits = torch.zeros(VOCAB, device=backend)
    logits[4] = -30_000
    repeater = sequence(0, output=[4] * 40_000, temperature=0, frequency_penalty=-1)
    assert run([repeater], logits, 3)[0][-3:] == [4, 4, 4]


def test_num_logprobs_is_the_largest_asked_among_the_rows():
    sampler = Sampler(max_rows=4, vocab_size=VOCAB, device="cpu")
    sampler.admit([sequence(0), sequence(1, logprobs=0), sequence(2, logprobs=5)])
    asked = [sampler.num_logprobs(np.array(rows, int)) for rows in ([], [0], [0, 1], [2, 1])]
    assert asked == [None, None, 0, 5]


def test_warm_up_leaves_running_sequences_alone(backend):
    logits = -torch.arange(VOCAB, device=backend) / 10
    sampler = Sampler(max_rows=1, vocab_size=VOCAB, device=backend)
    running = [sequence(0, temperature=0, presence_penalty=2)]
    sampler.admit(running)
    sampler.warm_up(logits.repeat(2, 1))
    assert generate(sampler, running, logits, 2) == [[0, 1]]


def test_upload_copies_strided_and_read_only_arrays(device):
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    whole, transposed = upload(array, torch.device(device)), upload(array.T, torch.device(device))
    repeated = upload(np.broadcast_to(array[0], (1, 3)), torch.device(device))
    array[:] = 0
    assert whole.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert transposed.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert transposed.is_contiguous()
    assert repeated.tolist() == [[0, 1, 2]]


@pytest.mark.gpu
def test_after_warm_up_nothing_compiles_or_waits_for_the_device(monkeypatch):
    """S4"""
    import triton

    logits = torch.randn(17, 128_256, device="cuda").bfloat16()
    sampler = Sampler(max_rows=32, vocab_size=128_256, device="cuda")
    numbers = torch.arange(32, dtype=torch.int32, device="cuda")
    sampler.warm_up(logits)
    top_logprobs(logits, numbers[:17], 5)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call)
    )

    torch.cuda.set_sync_debug_mode("error")
    try:
        for params in ({"top_p": 0.9}, {"repetition_penalty": 1.2, "logit_bias": {1: 2}}):
            sampler.admit([sequence(row, output=[5, 5], **params) for row in range(32)])
            for start, n in [(0, 1), (1, 16), (3, 17)]:
                rows = numbers[start : start + n]
                sampler.sample(logits[:n], rows, rows, np.arange(start, start + n))
                top_logprobs(logits[:n], rows, n)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled
