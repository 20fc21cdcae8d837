"""Checkpoints that real quantizers wrote, against the logits of those quantizers."""

import pytest
import torch

from tests.support.checkpoints import (
    SAMPLES,
    WEIGHTS_ONLY,
    build_model,
    copy_checkpoint,
    error_of,
    expected_of,
    logits_of,
    quantization_of,
    tensors_of,
)
from tests.support.engines import logits_by_position, start_engine
from tests.support.numerics import relative_error
from tokenmill.checkpoint.reader import CheckpointReader
from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.kernels.fp8 import FP8, Fp8Input
from tokenmill.kernels.launch import hardware
from tokenmill.quant.loading import StoredLinear

# The error that each one's activation and KV quantization add by themselves.
FP8_GAPS = {
    "modelopt-llama-fp8-kvfp8": 0.061,
    "ct-llama-fp8-dynamic": 0.037,
    "ct-llama-fp8-static-kvfp8": 0.055,
    "ct-qwen3-fp8-block": 0.080,
    "hf-qwen3-fp8-finegrained": 0.060,
    "modelopt-llama4-fp8": 0.065,
    "modelopt-mixtral-fp8": 0.036,
    "ct-qwen3moe-fp8-dynamic": 0.030,
    "hf-qwen3moe-fp8-finegrained": 0.035,
}
NVFP4_GAPS = {"modelopt-llama-nvfp4": 0.14, "ct-llama-nvfp4": 0.16, "modelopt-qwen3moe-nvfp4": 0.14}
SHARED = [*FP8_GAPS, *NVFP4_GAPS, "ct-qwen3-nvfp4a16", "ct-llama-w4a16"]
OWN_SAMPLES = sorted(path.parent.name for path in SAMPLES.glob("*/config.json"))


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("bfloat16", 0.03)])
@pytest.mark.parametrize("name", SHARED)
def test_weights_only(checkpoints, name, dtype, tolerance, device):
    """Q7: in FP8, q, k and v have unequal scales, as have gate and up."""
    assert error_of(checkpoints / name, device, dtype=dtype, **WEIGHTS_ONLY) < tolerance


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FP8_GAPS)
def test_fp8_activations(checkpoints, name, dtype, device):
    expected = expected_of(checkpoints / name)
    got = logits_of(checkpoints / name, device, dtype=dtype)

    error = relative_error(got, expected["logits_weight_only"])
    assert error < 1.3 * FP8_GAPS[name]
    if hardware(torch.device(device)).has_fp8:
        assert error > 0.5 * FP8_GAPS[name]
        if dtype == "float32" and "logits_fake_quant" in expected:
            assert min(map(relative_error, got, expected["logits_fake_quant"])) < 1e-4


@pytest.mark.parametrize("name", NVFP4_GAPS)
def test_nvfp4_activations_are_quantized_on_blackwell_alone(checkpoints, name, device):
    is_blackwell = device == "cuda" and torch.cuda.get_device_capability()[0] >= 10
    tolerance = 1.3 * NVFP4_GAPS[name] if is_blackwell else 0.03
    assert error_of(checkpoints / name, device, dtype="bfloat16") < tolerance


@pytest.mark.parametrize("name", OWN_SAMPLES)
def test_other_producers_and_releases(name, device):
    assert error_of(SAMPLES / name, device, enforce_eager=True, **WEIGHTS_ONLY) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", OWN_SAMPLES)
def test_other_producers_in_half_precision(name):
    assert error_of(SAMPLES / name, "cuda", dtype="float16", **WEIGHTS_ONLY) < 0.01


def test_activations_follow_each_modelopt_recipe():
    def wanted(name):
        return build_model(SAMPLES / name).layers[0].self_attn.qkv_proj.wanted_input

    assert wanted("modelopt-fp8-blocks") is None
    assert wanted("modelopt-fp8-rows") == Fp8Input()
    for name in ("modelopt-mixed", "modelopt-0.23-fp8", "modelopt-0.31-fp8"):
        stored = tensors_of(SAMPLES / name)["model.layers.0.self_attn.q_proj.input_scale"]
        assert wanted(name).scale.item() == stored.item()


@pytest.mark.parametrize("name", ["modelopt-0.23-fp8", "modelopt-0.31-fp8"])
def test_older_modelopt_raises_cache_scales_to_one(name):
    (spec,) = build_model(SAMPLES / name).cache_specs
    assert (spec.dtype, spec.fixed_scales) == (FP8, (1.0, 1.0))


def test_config_json_of_modelopt_0_31_is_enough_without_a_method(tmp_path):
    folder = copy_checkpoint(SAMPLES / "modelopt-0.31-fp8", tmp_path)
    (folder / "hf_quant_config.json").unlink()
    assert quantization_of(folder) == quantization_of(SAMPLES / "modelopt-0.31-fp8")


@pytest.mark.parametrize(
    "name, weights, cache",
    [
        ("ct-llama-fp8-static-kvfp8", "fp8", "fp8"),
        ("hf-qwen3-fp8-finegrained", "fp8", "float32"),
        ("modelopt-llama-nvfp4", "nvfp4", "float32"),
        ("ct-llama-w4a16", "int4", "float32"),
        ("modelopt-mixtral-fp8", "fp8", "float32"),
    ],
)
def test_random_weights_take_the_formats_of_the_real_ones(checkpoints, name, weights, cache):
    with (
        start_engine(checkpoints / name) as real,
        start_engine(checkpoints / name, load_format="dummy") as random,
    ):
        assert (random.info.weight_format, random.info.kv_cache_format) == (weights, cache)
        assert random.info.cost.layer_flops == real.info.cost.layer_flops
        # The scales of random INT4 weights have the model's dtype.
        assert random.info.cost.weight_bytes == pytest.approx(real.info.cost.weight_bytes, rel=0.02)
        assert logits_by_position(random, [1, 2, 3]).std() > 0.5


@pytest.mark.parametrize(
    "name, format, has_fp8_cache",
    [
        ("modelopt-mixtral-fp8", "fp8", False),
        ("modelopt-llama4-fp8", "fp8", False),
        ("modelopt-deepseekv3-nvfp4-kvfp8", "nvfp4", True),
        ("modelopt-qwen25vl-fp8", "fp8", False),
        ("modelopt-qwen3moe-nvfp4", "nvfp4", False),
        ("ct-qwen3moe-fp8-dynamic", "fp8", False),
        ("ct-deepseekv3-fp8-block", "fp8", False),
        ("hf-qwen3moe-fp8-finegrained", "fp8", False),
    ],
)
def test_linear_layers_of_other_architectures(checkpoints, name, format, has_fp8_cache):
    """Q8: experts are quantized; routers and the vision tower are not."""
    quantization = quantization_of(checkpoints / name)
    assert (quantization.kv_cache == "fp8") == has_fp8_cache
    matrices = {
        key.removesuffix(".weight"): each
        for key, each in tensors_of(checkpoints / name).items()
        if key.endswith(".weight") and each.dim() == 2 and "embed_tokens" not in key
    }
    with TensorFiles(checkpoints / name) as files:
        reader = CheckpointReader(files, torch.device("cpu"), torch.float32, lambda _: None)
        for module, stored in matrices.items():
            inputs = stored.shape[1] * (2 if stored.dtype == torch.uint8 else 1)
            loaded = StoredLinear(reader, quantization, {module: len(stored)}, inputs)
            assert loaded.load().format == (format if stored.itemsize == 1 else "float32")
            # transformers leaves its routers out of the list.
            assert not loaded.remark or (name.startswith("hf") and module.endswith(".gate"))
