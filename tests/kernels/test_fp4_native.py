"""The weight class for Blackwell: when it is chosen, how it guards itself, and whole models."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import logits_by_position, start_engine
from tests.support.numerics import ROUNDING, relative_error
from tokenmill.kernels.fp4_matmul import FEW_TOKENS, fp4_linear, fp4_linear_reference
from tokenmill.kernels.launch import forcing_triton
from tokenmill.quant.formats import nvfp4_native
from tokenmill.quant.formats.nvfp4 import Nvfp4Weight
from tokenmill.quant.formats.nvfp4_native import native_nvfp4

pytest.importorskip("triton")
from tests.support.fp4_dot import pose_as, provide_block_scaled_dot


@pytest.fixture
def blackwell(kernel_device, monkeypatch):
    provide_block_scaled_dot(monkeypatch, kernel_device)
    pose_as(100, monkeypatch)
    return kernel_device


def calibrated(outputs, inputs, device):
    weight = Nvfp4Weight.quantize(torch.randn(outputs, inputs, device=device))
    return replace(weight, input_scale=torch.tensor([2e-3], device=device))


def by_the_reference(weight, x, bias):
    tensors = (weight.input_scale, weight.codes, weight.block_scales, weight.row_scales)
    return fp4_linear_reference(x, *tensors, bias)


@pytest.mark.slow
def test_sound_kernels_pass_their_trial(blackwell, kernel_dtype, caplog, monkeypatch):
    monkeypatch.setattr(nvfp4_native, "_DECODED_ROWS", 64)
    weight = calibrated(160, 320, blackwell).shard(slice(16, 160), slice(32, 304))
    native = native_nvfp4(weight, kernel_dtype)
    assert caplog.messages == []
    assert (native.shape, native.format) == ((144, 272), "nvfp4")

    x = torch.randn(5, 272, device=blackwell).to(kernel_dtype)
    bias = torch.randn(144, device=blackwell).to(kernel_dtype)
    want = by_the_reference(weight, x, bias)
    assert relative_error(native.multiply(x, bias), want) < ROUNDING[kernel_dtype]


def test_sound_kernels_pass_where_the_faulty_ones_fail(blackwell):
    assert native_nvfp4(calibrated(128, 64, blackwell), torch.float16) is not None


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(28672, 4096), (8192, 28672)])
def test_large_layers_pass_their_trial_and_stay_packed(shape, monkeypatch, caplog):
    provide_block_scaled_dot(monkeypatch, "cuda")
    pose_as(100, monkeypatch)
    weight = calibrated(*shape, "cuda")
    native = native_nvfp4(weight, torch.bfloat16)
    assert caplog.messages == []
    assert native.nbytes == weight.nbytes


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_older_gpus_are_left_to_decoding(capability, monkeypatch, caplog):
    pose_as(capability, monkeypatch)
    with forcing_triton(True):
        assert native_nvfp4(calibrated(16, 16, "cpu"), torch.float16) is None
    assert caplog.messages == []


def test_a_cpu_is_left_to_decoding(caplog):
    assert native_nvfp4(calibrated(16, 16, "cpu"), torch.float32) is None
    assert caplog.messages == []


def test_each_shape_and_dtype_has_one_trial(blackwell, monkeypatch):
    trials = []
    monkeypatch.setattr(nvfp4_native, "_run_trial", lambda *key: trials.append(key[:2]))
    layers = [((16, 32), torch.float16), ((32, 32), torch.float16), ((16, 32), torch.float32)]
    for shape, dtype in 2 * layers:
        assert native_nvfp4(calibrated(*shape, blackwell), dtype) is not None
    assert trials == layers


def swapped_nibbles(x, input_scale, codes, *rest):
    return fp4_linear(x, input_scale, codes << 4 | codes >> 4, *rest)


def subnormal_scales_flushed(x, input_scale, codes, block_scales, *rest):
    bits = block_scales.view(torch.uint8)
    return fp4_linear(x, input_scale, codes, (bits * (bits > 7)).view(block_scales.dtype), *rest)


def one_global_scale(x, input_scale, codes, block_scales, row_scales, bias):
    first = row_scales[:1].repeat(len(row_scales))
    return fp4_linear(x, input_scale, codes, block_scales, first, bias)


def bias_dropped(*arguments):
    return fp4_linear(*arguments[:-1], None)


def one_nan_among_few_tokens(x, *rest):
    out = fp4_linear(x, *rest)
    if len(x) <= FEW_TOKENS:
        out[0, 0] = torch.nan
    return out


def second_tile_of_tokens_unwritten(x, *rest):
    out = fp4_linear(x, *rest)
    out[128:] = 0
    return out


def compiler_crash(*arguments):
    raise RuntimeError("pages of source\nPassManager::run failed")


@pytest.mark.parametrize(
    "fault",
    [
        swapped_nibbles,
        subnormal_scales_flushed,
        one_global_scale,
        bias_dropped,
        one_nan_among_few_tokens,
        second_tile_of_tokens_unwritten,
        compiler_crash,
    ],
)
def test_faulty_kernels_give_way_with_one_warning(fault, blackwell, monkeypatch, caplog):
    monkeypatch.setattr(nvfp4_native, "fp4_linear", fault)
    for outputs in (128, 128, 64):
        assert native_nvfp4(calibrated(outputs, 64, blackwell), torch.float16) is None

    (warning,) = caplog.records
    cause = "PassManager::run failed" if fault is compiler_crash else "outputs differ"
    assert warning.levelname == "WARNING"
    assert "128 x 64" in warning.message and cause in warning.message
    assert "\n" not in warning.message


# What FP4 activations add.
GAPS = {"modelopt-llama-nvfp4": 0.14, "ct-llama-nvfp4": 0.16, "modelopt-qwen3moe-nvfp4": 0.14}


def assert_matches_the_producer(folder, device):
    expected = {name: each[0] for name, each in load_file(folder / "expected.safetensors").items()}
    with start_engine(folder, device) as engine:
        got = logits_by_position(engine, expected["input_ids"].tolist())
    gap = GAPS[folder.name]
    assert 0.5 * gap < relative_error(got, expected["logits_weight_only"]) < 1.3 * gap
    assert min(map(relative_error, got, expected["logits_fake_quant"])) < 1e-4


@pytest.mark.parametrize("name", GAPS)
def test_reference_matches_the_producers(name, checkpoints, monkeypatch):
    monkeypatch.setattr(Nvfp4Weight, "prepare", lambda self, dtype, activations: self)
    monkeypatch.setattr(Nvfp4Weight, "multiply", by_the_reference)
    assert_matches_the_producer(checkpoints / name, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", GAPS)
def test_engine_on_the_kernels_matches_the_producers(name, checkpoints, monkeypatch):
    provide_block_scaled_dot(monkeypatch, "cuda")
    pose_as(100, monkeypatch)
    assert_matches_the_producer(checkpoints / name, "cuda")
