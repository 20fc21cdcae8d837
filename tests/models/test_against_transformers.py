"""In float32, every family gives transformers' greedy tokens however its steps are arranged."""

import pytest

from tests.support.engines import (
    assert_greedy_by_reference,
    generate,
    load_reference,
    random_prompts,
    reference_logits,
    start_engine,
)
from tests.support.marks import slow
from tests.support.tiny_models import SMOLLM, write_tiny_model
from tokenmill.checkpoint.hub import locate

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
STRETCHED = {"rope_theta": 500.0, "original_max_position_embeddings": 32}
ONE_FULL_LAYER = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 11}

MODELS = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama2, linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama3, tied": (
        "llama",
        {
            "rope_parameters": {"rope_type": "llama3"} | STRETCHED | LLAMA3,
            "tie_word_embeddings": True,
        },
    ),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama4": ("llama4_text", {}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral, window": ("mistral", {"sliding_window": 12}),
    "ministral": (
        "ministral",
        {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen2, yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | STRETCHED}),
    "qwen2, some windows": ("qwen2", ONE_FULL_LAYER | {"num_hidden_layers": 3}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3, biases, windows": ("qwen3", ONE_FULL_LAYER | {"attention_bias": True}),
}
TEXTS = [
    "The history of the printing press begins in the fifteenth century, when a goldsmith in Mainz "
    "combined movable metal type with a screw press and an ink made from oil. Within fifty years,",
    "def fibonacci(n):",
    "Q: Which planet is closest to the Sun, and how long does it take to go around it once?\nA:",
    "Once",
    "Here is a recipe for bread. You will need flour, water, salt and a little yeast. First,",
]
NEW_TOKENS = 20


@pytest.fixture(scope="module", params=[*MODELS, SMOLLM])
def case(request, tmp_path_factory):
    if request.param == SMOLLM:
        from transformers import AutoTokenizer

        folder = locate(SMOLLM, revision=None, weights=True)
        prompts = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    else:
        family, overrides = MODELS[request.param]
        folder = write_tiny_model(tmp_path_factory.mktemp(family), family, **overrides)
        prompts = random_prompts([41, 5, 24, 1, 17])
    return folder, prompts, load_reference(folder)


# The real model takes ten seconds a test, so CI gives it only some.
real_model_is_slow = pytest.mark.parametrize("case", [*MODELS, slow(SMOLLM)], indirect=True)


def check(engine, prompts, reference):
    answers = generate(engine, prompts, NEW_TOKENS)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.tokens) == NEW_TOKENS
        assert_greedy_by_reference(reference, prompt, answer)
    return answers


def test_alone_then_on_a_prefix_hit(case, device):
    folder, prompts, reference = case
    with start_engine(folder, device) as engine:
        (first,) = check(engine, prompts[:1], reference)
        (again,) = check(engine, prompts[:1], reference)
        (continued,) = check(engine, [prompts[0] + first.tokens + prompts[1]], reference)
    assert first.num_cached == 0
    assert again.num_cached == (len(prompts[0]) - 1) // 8 * 8
    assert continued.num_cached > len(prompts[0])


def check_mixed_batch(case, device, budget):
    folder, prompts, reference = case
    with start_engine(folder, device, max_num_batched_tokens=budget) as engine:
        check(engine, prompts, reference)


def test_mixed_batch_in_chunks(case, device):
    check_mixed_batch(case, device, budget=48)


@real_model_is_slow
def test_mixed_batch_in_chunks_shorter_than_a_page(case, device):
    check_mixed_batch(case, device, budget=7)


@real_model_is_slow
def test_forced_preemption(case, device):
    """K3"""
    folder, prompts, reference = case
    prompts = [prompt[:9] for prompt in prompts]
    limits = {"kv_cache_max_tokens": 48, "max_model_len": 32, "max_num_batched_tokens": 7}
    with start_engine(folder, device, block_size=4, **limits) as engine:
        check(engine, prompts, reference)
        stats = engine.stats()
    assert stats.preemptions > 0
    assert stats.free_pages == stats.total_pages


@real_model_is_slow
def test_prompt_logprobs_are_complete_on_a_repeat(case, device):
    """K4"""
    folder, prompts, reference = case
    prompt = prompts[0][:16]  # exactly two pages
    want = reference_logits(reference, prompt).log_softmax(dim=-1)
    want = {position: want[position - 1, prompt[position]].item() for position in range(1, 16)}
    with start_engine(folder, device, max_num_batched_tokens=7) as engine:
        for _ in range(2):
            (answer,) = generate(engine, [prompt], 2, prompt_logprobs=1)
            assert answer.prompt_logprobs == pytest.approx(want, abs=1e-3)
            assert_greedy_by_reference(reference, prompt, answer)
