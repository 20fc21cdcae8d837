"""The mixture-of-experts families, and Granite, against transformers in float32."""

import pytest

from tests.support.engines import (
    assert_greedy_by_reference,
    generate,
    load_reference,
    logits_by_position,
    random_prompts,
    reference_logits,
    start_engine,
)
from tests.support.numerics import relative_error
from tests.support.tiny_models import write_tiny_model

WINDOWS = {"use_sliding_window": True, "sliding_window": 7}
MODELS = {
    "mixtral": ("mixtral", {"head_dim": None}),
    "mixtral, window, all chosen": ("mixtral", {"sliding_window": 7, "num_experts_per_tok": 6}),
    "qwen2_moe": ("qwen2_moe", {}),
    "qwen2_moe, every other layer": (
        "qwen2_moe",
        WINDOWS | {"decoder_sparse_step": 2, "norm_topk_prob": True, "qkv_bias": False},
    ),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, "head_dim": 32}),
    "qwen3_moe, a dense layer": ("qwen3_moe", WINDOWS | {"mlp_only_layers": [1]}),
    "granitemoe": ("granitemoe", {"tie_word_embeddings": True}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_greedy_tokens(tmp_path, name, device):
    family, overrides = MODELS[name]
    folder = write_tiny_model(tmp_path, family, **overrides)
    reference, prompts = load_reference(folder), random_prompts([23, 1, 9])

    with start_engine(folder, device, max_num_batched_tokens=16) as engine:
        answers = generate(engine, prompts, 6)
        logits = logits_by_position(engine, prompts[0])

    assert relative_error(logits, reference_logits(reference, prompts[0])) < 1e-4
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy_by_reference(reference, prompt, answer)
