"""DeepSeek checkpoints that real quantizers wrote, against the logits of those quantizers."""

import pytest
import torch

from tests.support.checkpoints import (
    WEIGHTS_ONLY,
    build_model,
    change_tensors,
    copy_checkpoint,
    expected_of,
    tensors_of,
)
from tests.support.engines import generate, start_engine
from tests.support.latent import force_form
from tests.support.marks import slow
from tests.support.numerics import relative_error
from tokenmill.kernels.fp8 import FP8
from tokenmill.kernels.launch import hardware

NVFP4, FP8_BLOCKS = "modelopt-deepseekv3-nvfp4-kvfp8", "ct-deepseekv3-fp8-block"
GAPS = {NVFP4: 0.24, FP8_BLOCKS: 0.050}  # the error of quantized activations and KV alone


def computed_logits(engine, tokens):
    """Of each position of one prompt that the engine did not find in its cache."""
    runner, hidden = engine._runner, []
    run = runner._run

    def noting(step, *args):
        states, places = run(step, *args)
        hidden.append(states[: sum(len(span.token_ids) for span in step.chunks)].clone())
        return states, places

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_run", noting)
        generate(engine, [tokens], 1)
    with torch.inference_mode():
        return runner.model.lm_head(torch.cat(hidden)).float().cpu()


def logits_of(folder, device, **settings):
    with start_engine(folder, device, **settings) as engine:
        return computed_logits(engine, expected_of(folder)["input_ids"].tolist())


@pytest.fixture(params=["absorbed", "expanded"])
def form(request, monkeypatch):
    force_form(monkeypatch, request.param)


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("bfloat16", 0.03)])
@pytest.mark.parametrize("name", GAPS)
def test_weights_only(checkpoints, name, dtype, tolerance, device):
    got = logits_of(checkpoints / name, device, dtype=dtype, **WEIGHTS_ONLY)
    assert relative_error(got, expected_of(checkpoints / name)["logits_weight_only"]) < tolerance


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", GAPS)
def test_as_the_checkpoint_says(checkpoints, name, dtype, device):
    expected, got = (
        expected_of(checkpoints / name),
        logits_of(checkpoints / name, device, dtype=dtype),
    )
    assert relative_error(got, expected["logits_weight_only"]) < 1.3 * GAPS[name]
    if (name, dtype) == (FP8_BLOCKS, "float32") and hardware(torch.device(device)).has_fp8:
        assert min(map(relative_error, got, expected["logits_fake_quant"])) < 1e-4


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("chunk", [slow(1), 7, 16, 48])
def test_fp8_latents_in_chunks_and_on_a_prefix_hit(checkpoints, chunk, device):
    """M1"""
    expected = expected_of(checkpoints / NVFP4)
    tokens, want = expected["input_ids"].tolist(), expected["logits_weight_only"]
    settings = {"max_num_batched_tokens": chunk, "quantize_activations": False}
    with start_engine(checkpoints / NVFP4, device, **settings) as engine:
        assert engine.info.cost.kv_bytes_per_token == 3 * (128 + 32 + 4)
        for kv in engine._runner.cache.layers:
            assert (kv.values.dtype, kv.values.shape[1:]) == (FP8, (1, 8, 128))
            assert (kv.keys.dtype, kv.keys.shape[1:]) == (FP8, (1, 8, 32))
        fresh = computed_logits(engine, tokens)
        engine.reset_prefix_cache()
        prefix = computed_logits(engine, tokens[:24])
        suffix = computed_logits(engine, tokens)

    assert len(suffix) == 24
    assert 0.01 < relative_error(fresh, want) < 0.05
    assert relative_error(torch.cat([prefix, suffix]), want) < 0.05


def test_scales_of_expanded_keys_and_values_are_passed_over(checkpoints, tmp_path, caplog):
    folder = copy_checkpoint(checkpoints / NVFP4, tmp_path)
    specs = build_model(folder).cache_specs
    names = [name for name in tensors_of(folder) if name.endswith(("k_scale", "v_scale"))]
    for other in (torch.tensor(100.0), None):
        change_tensors(folder, dict.fromkeys(names, other))
        assert build_model(folder).cache_specs == specs
    assert len(names) == 6 and "WARNING" not in caplog.text
