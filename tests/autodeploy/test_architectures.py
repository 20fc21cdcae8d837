"""X1 and X3: what each architecture answers, and how much of it is rewritten."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, MiniMaxM2ForCausalLM

from benchmarks.architectures import tiny_config
from tests.support.deployed import (
    answer_all,
    assert_as_transformers,
    start_deployed,
    write_architecture,
)
from tests.support.engines import (
    assert_greedy_by_reference,
    forbid_waiting,
    generate,
    load_reference,
    random_prompts,
    reference_logits,
    start_engine,
)
from tests.support.tiny_models import GRANITE, SMOLLM
from tokenmill.checkpoint.hub import locate

BOTH_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
# Its config's changes, and the matches of: positions, attention, MLPs, siblings, residual norms.
ARCHITECTURES = {
    "gemma2": ({"query_pre_attn_scalar": 20}, [0, 2, 2, 0, 4]),
    "gemma3_text": (BOTH_KINDS, [0, 2, 2, 0, 4]),
    "phi3": ({"sliding_window": 2047}, [0, 2, 2, 0, 4]),
    "gpt_neox": ({}, [0, 0, 2, 0, 0]),
    "olmo2": ({}, [0, 0, 2, 2, 1]),
    "gpt_oss": ({}, [0, 2, 0, 0, 4]),
    "gpt2": ({"scale_attn_by_inverse_layer_idx": True}, [0, 2, 2, 0, 0]),
    "qwen3": ({}, [0, 2, 2, 0, 4]),
    "mixtral": ({}, [0, 2, 0, 0, 4]),
    "llama4_text": ({"no_rope_layer_interval": 2}, [1, 0, 0, 2, 4]),
    "cohere": ({}, [0, 0, 2, 2, 0]),
    "olmo": ({"clip_qkv": 8.0}, [0, 0, 2, 2, 0]),  # a clamp is never fused away
}


def median_error(engine, folder):
    (prompt,) = random_prompts([30], 250)
    (answer,) = generate(engine, [prompt], 16)
    scores = reference_logits(load_reference(folder), prompt + answer.tokens).log_softmax(dim=1)
    want = scores[len(prompt) - 1 :].gather(1, torch.tensor(answer.tokens)[:, None])[:, 0]
    return (torch.tensor(answer.logprobs) - want).abs().median()


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_it_answers_as_transformers_does(tmp_path, model_type, device):
    changes, matches = ARCHITECTURES[model_type]
    folder = write_architecture(tmp_path, model_type, **changes)
    with start_deployed(folder, device, max_model_len=64) as engine:
        assert [*engine._runner.model.matches.values()] == matches
        assert engine._runner.model.fits_in_graphs
        assert_as_transformers(folder, answer_all(engine))


def test_the_kernels_answer_alike(tmp_path, kernel_device):
    folder, (prompt,) = write_architecture(tmp_path, "gpt_oss", head_dim=16), random_prompts([10])
    with start_deployed(folder, kernel_device, max_model_len=64) as engine:
        (answer,) = generate(engine, [prompt], 2)
    assert_greedy_by_reference(load_reference(folder), prompt, answer)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_in_bfloat16_under_graphs_no_step_waits(tmp_path, monkeypatch, model_type):
    folder = write_architecture(tmp_path, model_type, **ARCHITECTURES[model_type][0])
    with start_deployed(folder, "cuda", dtype="bfloat16", max_model_len=64) as engine:
        forbid_waiting(engine, monkeypatch)
        assert median_error(engine, folder) < 0.05


def test_in_bfloat16_a_routers_bias_stays_in_float32(tmp_path, monkeypatch, device):
    # Which models build a tensor in their dtype and ask to keep it differs from version to version.
    kept = ["e_score_correction_bias"]
    monkeypatch.setattr(MiniMaxM2ForCausalLM, "_keep_in_fp32_modules_strict", kept)
    folder = write_architecture(tmp_path, "minimax_m2")
    tensors = load_file(folder / "model.safetensors")
    for name, bias in tensors.items():
        if name.endswith(kept[0]):
            bias.fill_(1024)[:2] += 1.5  # which decides the routing, and which bfloat16 drops
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with start_deployed(folder, device, dtype="bfloat16", max_model_len=64) as engine:
        assert median_error(engine, folder) < 0.05


def test_random_weights_for_a_model_that_stores_single_numbers(tmp_path):
    tiny_config("apertus", 1).save_pretrained(tmp_path)
    with start_deployed(tmp_path, load_format="dummy", max_model_len=64) as engine:
        (answer,) = generate(engine, [[5, 6, 7]], 2)
    assert answer.finish_reason == "length" and all(-20 < each < 0 for each in answer.logprobs)


def test_ngram_drafts_past_the_end_of_a_table_of_positions(tmp_path):
    folder, prompt = write_architecture(tmp_path, "gpt2", n_positions=16), [5, 6] * 5
    speculation = {"method": "ngram", "adaptive_depth": False, "num_speculative_tokens": 5}
    with start_deployed(folder, speculative_config=speculation) as engine:
        (answer,) = generate(engine, [prompt], 6)
    assert_greedy_by_reference(load_reference(folder), prompt, answer)


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
def test_a_real_model_answers_as_its_native_file_does(name):
    folder, answers = locate(name, revision=None, weights=True), []
    prompts = AutoTokenizer.from_pretrained(folder)(["The sky is blue because", "def f(x):"])
    for impl in ("native", "autodeploy"):
        with start_engine(folder, model_impl=impl, max_model_len=64) as engine:
            answers.append(generate(engine, prompts["input_ids"], 16))
        del engine
    for native, deployed in zip(*answers, strict=True):
        assert deployed.tokens == native.tokens
        assert deployed.logprobs == pytest.approx(native.logprobs, abs=1e-3)


@pytest.mark.slow
def test_gpt2_keeps_the_tokens_that_it_is_known_for():
    """They are stored, as the reference can change too."""
    folder = locate("openai-community/gpt2", revision=None, weights=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode("I enjoy walking with my cute dog")
    with start_engine(folder) as engine:
        (answer,) = generate(engine, [prompt], 14)
    assert tokenizer.decode(answer.tokens) == ", but I'm not sure if I'll ever be able to walk"
    assert_greedy_by_reference(load_reference(folder), prompt, answer)
