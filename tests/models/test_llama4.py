"""Llama 4's attention and experts, against transformers in float32."""

import json
from functools import partial

import pytest
import torch

from tests.support.checkpoints import (
    WEIGHTS_ONLY,
    change_config,
    change_tensors,
    copy_checkpoint,
    tensors_of,
)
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
from tests.support.vision import write_tiny_llama4
from tokenmill.checkpoint.config import load_config
from tokenmill.errors import ModelError
from tokenmill.runner import memory

(PROMPT,) = random_prompts([29])  # past three chunks, and five periods of the queries' scale
STRETCHED = {"rope_theta": 100.0, "original_max_position_embeddings": 32, "factor": 8.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "Scout": {"rope_parameters": STRETCHED | LLAMA3, "moe_layers": [0, 1, 2]},
    "Maverick": {"use_qk_norm": False, "moe_layers": None, "interleave_moe_layer_step": 2},
    "no chunks or sharpening": {
        "layer_types": ["full_attention"] * 3,
        "attn_temperature_tuning": False,
    },
    "two choices, biases": {"num_experts_per_tok": 2, "attention_bias": True},
    "norms after yarn": {"rope_parameters": STRETCHED | {"rope_type": "yarn"}, "rms_norm_eps": 0.3},
    "square experts": {"intermediate_size": 64, "attention_chunk_size": 5},
}
write = partial(write_tiny_model, family="llama4_text")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write(tmp_path_factory.mktemp("llama4"))


def logits_of(folder, device="cpu", **settings):
    with start_engine(folder, device, **settings) as engine:
        return logits_by_position(engine, PROMPT)


def error_against(original, folder, device="cpu", **settings):
    want = reference_logits(load_reference(original), PROMPT)
    return relative_error(logits_of(folder, device, **settings), want)


@pytest.mark.parametrize("name", MODELS)
def test_logits(tmp_path, name, device):
    """L2"""
    folder = write(tmp_path, **MODELS[name])
    assert error_against(folder, folder, device, max_num_batched_tokens=11) < 1e-4


def test_prefill_prefix_and_decode_cross_chunks(plain, device):
    """L1. On a GPU these steps are graphs."""
    reference, cached = load_reference(plain), []
    with start_engine(plain, device, block_size=4) as engine:
        for length in (5, 9, 14, 21):
            (answer,) = generate(engine, [PROMPT[:length]], 13)
            assert_greedy_by_reference(reference, PROMPT[:length], answer)
            cached.append(answer.num_cached)
    assert cached == [0, 4, 8, 12]


def test_pages_of_past_chunks_are_freed(plain):
    """Keeping every page of all three layers, the pool would hold 48 tokens."""
    limits = {"kv_cache_max_tokens": 48, "max_num_batched_tokens": 4, "max_model_len": 100}
    with start_engine(plain, block_size=4, **limits) as engine:
        (answer,) = generate(engine, [PROMPT], 71)
        assert (len(answer.tokens), engine.stats().preemptions) == (71, 0)
    assert_greedy_by_reference(load_reference(plain), PROMPT, answer)


@pytest.mark.parametrize("asked, context", [(None, 8192), (20_000, 20_000)])
def test_the_context_keeps_page_tables_small_unless_it_is_set(plain, asked, context, monkeypatch):
    """Three tables of 4 rows, with 4 bytes for each page of 16 tokens."""
    monkeypatch.setattr(memory, "TABLE_BYTES", 3 * 4 * 8192 // 4)
    settings = {"max_model_len": asked, "max_num_seqs": 4, "kv_cache_max_tokens": 30_000}
    longer = {"max_position_embeddings": 10_485_760}
    with start_engine(plain, hf_overrides=longer, block_size=16, **settings) as engine:
        assert engine.info.max_model_len == context


def test_through_the_kernels(tmp_path, kernel_device):
    folder = write(tmp_path, num_hidden_layers=2, no_rope_layers=[1, 0], moe_layers=[0])
    with start_engine(folder, kernel_device) as engine:
        (answer,) = generate(engine, [PROMPT[:7]], 3)
    assert_greedy_by_reference(load_reference(folder), PROMPT[:7], answer)


def test_the_best_expert_is_told_apart_where_sigmoids_are_all_one(plain, tmp_path, device):
    folder, name = copy_checkpoint(plain, tmp_path), "model.layers.0.feed_forward.router.weight"
    change_tensors(folder, {name: 100 * tensors_of(plain)[name]})
    assert error_against(folder, folder, device) < 1e-4


def test_metas_fp8_layout(tmp_path, device):
    """Multimodal, with each routed expert stored singly, and all else unquantized."""
    original = write_tiny_llama4(tmp_path / "original")
    folder, tensors = copy_checkpoint(original, tmp_path / "copy"), tensors_of(original)
    stored, decoded = {}, {}
    for name in (name for name in tensors if ".experts." in name):
        experts, _, projection = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        scales = tensors[name].mT.abs().amax(dim=2, keepdim=True) / 448
        codes = (tensors[name].mT / scales).to(torch.float8_e4m3fn)
        stored[name], decoded[name] = None, (codes.float() * scales).mT
        for suffix, stack in {"weight": codes, "weight_scale": scales}.items():
            for expert, matrix in enumerate(stack):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    stored[f"{experts}.{expert}.{part}.{suffix}"] = rows
    change_tensors(folder, stored)
    change_tensors(original, decoded)
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": [name.removesuffix(".weight") for name in tensors if tensors[name].dim() == 2],
    }
    change_config(folder, quantization_config=quantization)
    assert error_against(original, folder, device, **WEIGHTS_ONLY) < 1e-4


@pytest.mark.parametrize("keeps_config", [True, False])
def test_a_language_model_cut_out_of_the_multimodal_one(tmp_path, keeps_config):
    original = write_tiny_llama4(tmp_path / "original")
    folder, config = copy_checkpoint(original, tmp_path / "copy"), original / "config.json"
    change_tensors(folder, {name: None for name in tensors_of(folder) if "language" not in name})
    if not keeps_config:
        (folder / config.name).write_text(json.dumps(json.loads(config.read_text())["text_config"]))
    change_config(folder, architectures=["Llama4ForCausalLM"])
    assert error_against(original, folder, language_model_only=keeps_config) < 1e-4


def test_stacked_nvfp4_is_packed_and_scaled_along_its_middle_axis(plain, tmp_path, device):
    """L3"""
    packed, decoded = (copy_checkpoint(plain, tmp_path / each) for each in ("packed", "decoded"))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, stack in tensors_of(plain).items():
        if stack.dim() < 3:
            continue
        experts, inputs, outputs = stack.shape
        codes = torch.randint(16, stack.shape, dtype=torch.uint8)
        scales = (4 * torch.rand(experts, inputs // 16, outputs)).to(torch.float8_e4m3fn)
        values = torch.cat([magnitudes, -magnitudes])[codes.long()]
        change_tensors(decoded, {name: values * scales.float().repeat_interleave(16, 1) * 0.02})
        stored = {
            name: codes[:, 0::2] | codes[:, 1::2] << 4,
            f"{name}_weight_scale": scales,
            f"{name}_weight_scale_2": torch.tensor(0.02),
            f"{name}_input_scale": torch.tensor(0.01),
        }
        change_tensors(packed, stored)
    config = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (packed / "hf_quant_config.json").write_text(json.dumps(config))
    assert error_against(decoded, packed, device, **WEIGHTS_ONLY) < 1e-4


def test_a_stack_that_is_not_transposed_is_refused(plain, tmp_path):
    folder, name = copy_checkpoint(plain, tmp_path), "model.layers.0.feed_forward.experts.down_proj"
    change_tensors(folder, {name: tensors_of(plain)[name].mT})
    with pytest.raises(
        ModelError, match=r"shape \[6, 64, 48\], but the config implies \[6, 48, 64"
    ):
        start_engine(folder)


def test_config_as_first_published(tmp_path):
    original = write(tmp_path / "new", num_hidden_layers=4, no_rope_layers=None)
    folder = copy_checkpoint(original, tmp_path / "old")
    change_config(folder, attn_temperature_tuning=4, no_rope_layers=[], layer_types=None)
    assert error_against(original, folder) < 1e-4


def test_overrides_reach_the_lists_of_layers(plain):
    def lists(**overrides):
        config = load_config(plain, overrides=overrides, trust_remote_code=False)
        chunked = [kind == "chunked_attention" for kind in config.layer_types]
        return config.no_rope_layers, chunked, config.moe_layers

    assert lists(num_hidden_layers=2) == ([1, 0], [1, 0], [0, 1])
    assert lists(num_hidden_layers=4) == ([1, 1, 1, 0], [1, 1, 1, 0], [0, 1, 2, 3])
    assert lists(no_rope_layers=[0, 0, 1]) == ([0, 0, 1], [0, 0, 1], [0, 1])
    steps = {"no_rope_layer_interval": 3, "interleave_moe_layer_step": 3}
    assert lists(**steps) == ([1, 1, 0], [1, 1, 0], [2])


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"attention_chunk_size": 0}, "attention_chunk_size is 0"),
        ({"floor_scale": 0}, "floor_scale is 0"),
        ({"no_rope_layers": [1], "layer_types": ["full_attention"] * 3}, "lists 1 of 3 layers"),
        ({"layer_types": ["sliding_attention"] * 3}, "has 'sliding_attention'"),
        ({"num_experts_per_tok": 7}, "only 6 experts"),
    ],
)
def test_an_impossible_config_is_refused(plain, overrides, message):
    with pytest.raises(ModelError, match=message):
        start_engine(plain, hf_overrides=overrides)
