"""FP8 checkpoints against their producer's logits, and quantizing while loading."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import (
    load_reference,
    logits_by_position,
    random_prompts,
    reference_logits,
    start_engine,
)
from tests.support.numerics import relative_error
from tests.support.tiny_models import write_tiny_model

GAP = 0.061  # the error that this checkpoint's activation and KV quantization add by themselves


@pytest.fixture(scope="module")
def folder(checkpoints):
    return checkpoints / "modelopt-llama-fp8-kvfp8"


@pytest.fixture(scope="module")
def expected(folder):
    return {name: each[0] for name, each in load_file(folder / "expected.safetensors").items()}


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)


def run(folder, expected, device="cpu", **settings):
    with start_engine(folder, device, **settings) as engine:
        return logits_by_position(engine, expected["input_ids"].tolist())


def edit_tensors(folder, edit):
    tensors = edit(load_file(folder / "model.safetensors"))
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("chunk", [7, 256])
def test_activations_and_cache_in_fp8(folder, expected, dtype, chunk, device):
    got = run(folder, expected, device, dtype=dtype, max_num_batched_tokens=chunk)

    assert 0.5 * GAP < relative_error(got, expected["logits_weight_only"]) < 1.3 * GAP
    if dtype == "float32":  # Q1: a wrong KV scale leaves no position this close
        assert min(map(relative_error, got, expected["logits_fake_quant"])) < 1e-4


def test_cache_follows_the_checkpoint(folder):
    stored = load_file(folder / "model.safetensors")
    with start_engine(folder) as engine:
        assert (engine.info.weight_format, engine.info.kv_cache_format) == ("fp8", "fp8")
        for layer, kv in enumerate(engine._runner.cache.layers):
            attention = f"model.layers.{layer}.self_attn"
            assert kv.keys.dtype == kv.values.dtype == torch.float8_e4m3fn
            assert kv.key_scale == stored[f"{attention}.k_proj.k_scale"].item()
            assert kv.value_scale == stored[f"{attention}.v_proj.v_scale"].item()


@pytest.mark.parametrize("kept", ["hf_quant_config.json", "config.json"])
def test_either_config_is_enough(folder, copy, expected, kept):
    if kept == "config.json":
        copy.chmod(0o700)
        (copy / "hf_quant_config.json").unlink()
    else:
        config = json.loads((copy / "config.json").read_text())
        del config["quantization_config"]
        (copy / "config.json").write_text(json.dumps(config))
    assert torch.equal(run(copy, expected), run(folder, expected))


def test_missing_cache_scales_give_way_to_token_scales(copy, expected, caplog):
    copy.chmod(0o700)
    edit_tensors(
        copy, lambda all: {k: v for k, v in all.items() if k[-7:] not in ("k_scale", "v_scale")}
    )
    with start_engine(copy) as engine:
        assert engine._runner.cache.layers[0].key_token_scales is not None
    assert "tensors such as k_scale are missing" in caplog.text
    assert relative_error(run(copy, expected), expected["logits_weight_only"]) < 1.3 * GAP


def rounded_to_fp8(x):
    scale = x.abs().amax(dim=-1, keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize("activations", [False, True])
def test_quantizing_on_load_matches_a_simulation(tmp_path, activations, device):
    folder = write_tiny_model(tmp_path, "qwen2")
    (prompt,) = random_prompts([40])
    reference = load_reference(folder)
    for module in reference.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = rounded_to_fp8(module.weight.data)
            if activations:
                module.register_forward_pre_hook(lambda _, inputs: rounded_to_fp8(inputs[0]))

    with start_engine(
        folder, device, quantization="fp8", quantize_activations=activations
    ) as engine:
        got = logits_by_position(engine, prompt)

    errors = sorted(map(relative_error, got, reference_logits(reference, prompt)))
    # One activation that rounds the other way disturbs every later position.
    assert errors[0 if activations else -1] < 1e-4
    assert errors[-1] < 0.1


def test_uncalibrated_fp8_cache_holds_keys_beyond_448(tmp_path, device):
    """Q2. Keys are 1,000 times their usual size, and queries that much smaller."""
    folder = write_tiny_model(tmp_path, "qwen2")
    factors = {"k_proj": 1e3, "q_proj": 1e-3}
    edit_tensors(
        folder, lambda all: {k: v * factors.get(k.split(".")[-2], 1) for k, v in all.items()}
    )
    (prompt,) = random_prompts([40])

    with start_engine(folder, device, kv_cache_dtype="fp8") as engine:
        got = logits_by_position(engine, prompt)

    assert 1e-3 < relative_error(got, reference_logits(load_reference(folder), prompt)) < 0.1
