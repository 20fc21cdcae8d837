"""Q4: FP8 checkpoints through a whole engine's kernels, as older cards would choose them."""

import logging

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import generated_logits, logits_by_position, start_engine
from tests.support.numerics import relative_error
from tokenmill.kernels.fp8_matmul import cuda_cores
from tokenmill.kernels.launch import posing_as

# The error that each checkpoint's activation and KV quantization add by themselves.
GAPS = {
    "modelopt-llama-fp8-kvfp8": 0.061,
    "ct-llama-fp8-static-kvfp8": 0.055,
    "ct-llama-fp8-dynamic": 0.037,
    "ct-qwen3-fp8-block": 0.080,
    "hf-qwen3-fp8-finegrained": 0.060,
}
PATHS = {80: "decoded from bytes", 89: "on CUDA cores"}


def load_expected(folder):
    return {name: each[0] for name, each in load_file(folder / "expected.safetensors").items()}


def last_logits(engine, expected, length):
    return generated_logits(engine, [expected["input_ids"][:length].tolist()], 1)[1][0][0]


@pytest.mark.parametrize("name", ["modelopt-llama-fp8-kvfp8", "ct-qwen3-fp8-block"])
def test_before_ada_only_the_weights_are_quantized(checkpoints, name, kernel_device, caplog):
    expected = load_expected(checkpoints / name)
    caplog.set_level(logging.INFO, "tokenmill")
    settings = {"kv_cache_dtype": "model", "max_num_batched_tokens": 4, "max_num_seqs": 1}
    with posing_as(80), start_engine(checkpoints / name, kernel_device, **settings) as engine:
        got = last_logits(engine, expected, 4)
        assert "fp8" not in engine.info.cost.layer_flops  # or bench would time FP8 matmuls
    assert relative_error(got, expected["logits_weight_only"][3]) < 1e-4
    assert PATHS[80] in caplog.text


@pytest.mark.parametrize(
    "capability, name", [(89, "modelopt-llama-fp8-kvfp8"), (90, "ct-qwen3-fp8-block")]
)
def test_quantized_activations_match_the_producer(
    checkpoints, name, capability, kernel_device, monkeypatch
):
    if kernel_device == "cpu":  # the interpreter's time goes by the number of programs
        monkeypatch.setattr(cuda_cores, "choose_tiles", lambda *_: cuda_cores.Tiles(128, warps=1))
    expected = load_expected(checkpoints / name)
    settings = {"max_num_batched_tokens": 4, "max_num_seqs": 2}
    with (
        posing_as(capability),
        start_engine(checkpoints / name, kernel_device, **settings) as engine,
    ):
        got = logits_by_position(engine, expected["input_ids"][:2].tolist())
    assert min(map(relative_error, got, expected["logits_fake_quant"])) < 1e-4


@pytest.mark.parametrize("name", GAPS)
@pytest.mark.parametrize("capability", PATHS)
def test_every_position_of_every_sample(checkpoints, name, capability, device, caplog):
    """On a CPU the references run, on the weights as that card would prepare them."""
    folder, on_gpu = checkpoints / name, device == "cuda"
    expected = load_expected(folder)
    tokens = expected["input_ids"].tolist()
    caplog.set_level(logging.INFO, "tokenmill")
    settings = {"dtype": "bfloat16", "max_num_batched_tokens": 256, "enforce_eager": True}
    with posing_as(capability), start_engine(folder, device, **settings) as engine:
        runs = [logits_by_position(engine, tokens)]
        if on_gpu:  # one request at a time, of which the prefix cache leaves a few tokens
            lengths = range(1, len(tokens) + 1)
            runs.append(torch.stack([last_logits(engine, expected, n) for n in lengths]))
            assert PATHS[capability] in caplog.text

    is_weights_only = capability == 80 and "kvfp8" not in name
    for got in runs:
        error = relative_error(got, expected["logits_weight_only"])
        assert error < (0.03 if is_weights_only else 1.3 * GAPS[name])
