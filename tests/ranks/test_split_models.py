"""Whole models split over real processes give the output of one rank."""

from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.checkpoints import (
    SAMPLES,
    WEIGHTS_ONLY,
    change_config,
    change_tensors,
    expected_of,
    tensors_of,
)
from tests.support.engines import generate, logits_by_position, random_prompts, start_engine
from tests.support.latent import write_tiny_deepseek
from tests.support.numerics import relative_error
from tests.support.ranks import on_engine, on_ranks
from tests.support.split import kernel_logits_on, logits_on
from tests.support.stored_modules import GROUP, gptq_module
from tests.support.tiny_models import GRANITE, SMOLLM, write_tiny_model
from tokenmill.checkpoint.hub import locate
from tokenmill.errors import SettingsError
from tokenmill.kernels.launch import forcing_triton
from tokenmill.models.factory import FAMILIES
from tokenmill.parallel.ranks import ALONE

BIASES = {"attention_bias": True, "mlp_bias": True}
# 33 tokens leave the last of four ranks nothing but padding.
FEATURES = {
    "deepseek_v2": BIASES | {"q_lora_rank": None, "n_shared_experts": 2},
    "deepseek_v3": {"attention_bias": True},
    "granite": BIASES | {"tie_word_embeddings": True},
    "granitemoe": {"tie_word_embeddings": True, "vocab_size": 33},
    "llama": BIASES | {"num_attention_heads": 8, "num_key_value_heads": 4},
    "ministral": {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"sliding_window": 12, "num_key_value_heads": 1},
    "qwen2": {"vocab_size": 33},
    "qwen3_moe": {"mlp_only_layers": [0], "attention_bias": True},
}
# The error that activation and KV quantization add by themselves; None if there is neither.
GAPS = {
    "ct-deepseekv3-fp8-block": 0.050,
    "ct-llama-fp8-dynamic": 0.037,
    "ct-llama-fp8-static-kvfp8": 0.055,
    "ct-llama-nvfp4": 0.16,
    "ct-llama-w4a16": None,
    "ct-qwen3-fp8-block": 0.080,
    "ct-qwen3-nvfp4a16": None,
    "ct-qwen3moe-fp8-dynamic": 0.030,
    "hf-qwen3-fp8-finegrained": 0.060,
    "hf-qwen3moe-fp8-finegrained": 0.035,
    "modelopt-deepseekv3-nvfp4-kvfp8": 0.24,
    "modelopt-llama-fp8-kvfp8": 0.061,
    "modelopt-llama-nvfp4": 0.14,
    "modelopt-llama4-fp8": 0.065,
    "modelopt-mixtral-fp8": 0.036,
    "modelopt-qwen3moe-nvfp4": 0.14,
}
OWN_SAMPLES = sorted(path.parent.name for path in SAMPLES.glob("*/config.json"))
WIDE = {"intermediate_size": 128, "moe_intermediate_size": 64}  # four ranks cut no 4-bit group
IDS = random_prompts([24], vocab_size=32)[0]


def sweep(names, quick):
    """Each on two ranks and on four. All but the `quick` pairs are slow."""
    pairs = [(name, count) for name in names for count in (2, 4)]
    assert set(quick) <= set(pairs)
    return [pytest.param(*p, marks=() if p in quick else pytest.mark.slow) for p in pairs]


def write_family(folder, family, **overrides):
    if family.startswith("deepseek"):
        return write_tiny_deepseek(folder, family[-2:], **overrides)
    return write_tiny_model(folder, family, **overrides)


def split_logits(count, folder, ids, device, **settings):
    """Every rank must have the same, to the last bit."""
    first, *others = on_ranks(count, logits_on, folder, ids, settings, device, device=device)
    assert all(each.equal(first) for each in others)
    return first


def assert_same_logits(count, folder, device, **settings):
    want = logits_on(ALONE, folder, IDS, settings, device)
    assert relative_error(split_logits(count, folder, IDS, device, **settings), want) < 1e-4


def assert_same_answers(count, folder, prompts, device, **settings):
    job = partial(generate, prompts=prompts, max_tokens=12)
    with start_engine(folder, device, enforce_eager=True, **settings) as engine:
        wanted = job(engine)
    del engine  # a real model is large
    answers = on_engine(count, folder, job, device=device, **settings)
    for answer, want in zip(answers, wanted, strict=True):
        assert answer.tokens == want.tokens
        assert answer.logprobs == pytest.approx(want.logprobs, abs=1e-3)


@pytest.mark.parametrize(
    "family, count",
    sweep(
        FAMILIES,
        [("granitemoe", 4), ("llama", 2), ("deepseek_v2", 2), ("qwen3_moe", 2), ("llama4_text", 2)],
    ),
)
def test_every_family(family, count, tmp_path, device):
    folder = write_family(tmp_path, family, **{"vocab_size": 251} | FEATURES.get(family, {}))
    prompts = random_prompts([41, 5, 24, 1], vocab_size=33)
    assert_same_answers(count, folder, prompts, device, max_num_batched_tokens=32)


@pytest.mark.parametrize(
    "name, count",
    sweep(GAPS, [("ct-deepseekv3-fp8-block", 2), ("modelopt-llama-nvfp4", 2)]),
)
def test_producers_checkpoints(checkpoints, name, count, device):
    expected = expected_of(checkpoints / name)
    run = partial(split_logits, count, checkpoints / name, expected["input_ids"].tolist(), device)
    assert relative_error(run(**WEIGHTS_ONLY), expected["logits_weight_only"]) < 1e-4
    if gap := GAPS[name]:
        assert relative_error(run(), expected["logits_weight_only"]) < 1.3 * gap


@pytest.mark.parametrize(
    "name, count", sweep(OWN_SAMPLES, [("ct-mixed", 2), ("modelopt-int4-awq", 2)])
)
def test_other_producers_and_releases(name, count, device):
    """A quarter of their MLP is 24 wide, which is less than a group of 4-bit weights."""
    expected = expected_of(SAMPLES / name)
    run = partial(split_logits, count, SAMPLES / name, expected["input_ids"].tolist(), device)
    if count == 4 and "fp8" not in name and name not in ("autogptq-rows", "ct-mixed"):
        with pytest.raises(SettingsError, match=r"leave 24 on each rank.* work: 1, 2$"):
            run()
    else:
        assert relative_error(run(**WEIGHTS_ONLY), expected["logits_weight_only"]) < 1e-4


@pytest.mark.parametrize("name, count", sweep(["qwen3_moe", "deepseek_v2"], [("deepseek_v2", 2)]))
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_quantizing_on_load(name, count, format, tmp_path, device):
    own = {"v_head_dim": 16} if name == "deepseek_v2" else {}
    folder = write_family(tmp_path, name, **FEATURES[name] | WIDE | own)
    assert_same_logits(count, folder, device, quantization=format, **WEIGHTS_ONLY)


@pytest.mark.parametrize("name, count", sweep(GAPS, [("hf-qwen3moe-fp8-finegrained", 2)]))
def test_random_weights(checkpoints, name, count, device):
    assert_same_logits(count, checkpoints / name, device, load_format="dummy", **WEIGHTS_ONLY)


@pytest.mark.parametrize("name, count", sweep(OWN_SAMPLES, [("autogptq-desc-act", 2)]))
def test_random_weights_in_other_formats(name, count, device):
    settings = {"load_format": "dummy", "hf_overrides": {"intermediate_size": 128}}
    assert_same_logits(count, SAMPLES / name, device, **settings | WEIGHTS_ONLY)


@pytest.mark.parametrize("name, count", sweep(["qwen2_moe"], [("qwen2_moe", 2)]))
def test_every_layer_in_an_activation_order_of_its_own(name, count, tmp_path, device):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
    folder = write_family(tmp_path, name, num_hidden_layers=1, **sizes)
    quantized, decoded = {}, {}
    torch.manual_seed(0)
    for order, (key, plain) in enumerate(tensors_of(folder).items()):
        if key.endswith("_proj.weight"):
            tensors, matrix = gptq_module(*plain.shape, zeros=True, order=order)
            quantized |= {key.replace("weight", role): each for role, each in tensors.items()}
            decoded[key] = matrix.float()
    change_tensors(folder, decoded)
    want = logits_on(ALONE, folder, IDS, {}, device)
    change_tensors(folder, dict.fromkeys(decoded) | quantized)
    gptq = {"quant_method": "gptq", "bits": 4, "format": "gptq_v2", "group_size": GROUP}
    change_config(folder, quantization_config=gptq | {"sym": False, "desc_act": True})

    assert relative_error(split_logits(count, folder, IDS, device), want) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3"])
def test_narrow_shares_through_the_kernels(family, tmp_path, kernel_device):
    """Each rank has one head, and experts that are 12 or 8 wide."""
    folder = write_family(tmp_path, family, vocab_size=33)
    with forcing_triton(False):
        want = logits_on(ALONE, folder, IDS[:3], {})
    found = on_ranks(4, kernel_logits_on, folder, IDS[:3], kernel_device, device=kernel_device)
    assert relative_error(found[0], want) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ct-deepseekv3-fp8-block", "modelopt-qwen3moe-nvfp4"])
def test_in_bfloat16(checkpoints, name, device):
    expected, settings = expected_of(checkpoints / name), WEIGHTS_ONLY | {"dtype": "bfloat16"}
    job = partial(logits_by_position, tokens=expected["input_ids"].tolist())
    got = on_engine(4, checkpoints / name, job, device=device, **settings)
    assert relative_error(got, expected["logits_weight_only"]) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, count",
    [(SMOLLM, 3), (GRANITE, 2), (GRANITE, 4)],
    ids=["smollm-3", "granite1b-2", "granite1b-4"],
)
def test_real_models(model, count, device):
    folder = locate(model, revision=None, weights=True)
    texts = ["The capital of Norway is", "def fibonacci(n):", "To bake bread, you will first need"]
    prompts = AutoTokenizer.from_pretrained(folder)(texts).input_ids
    assert_same_answers(count, folder, prompts, device, max_model_len=64, kv_cache_max_tokens=512)
