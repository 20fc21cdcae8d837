"""From stored tensors to layers: variants made from the samples, and faults put into them."""

import json
import logging
import re

import pytest
import torch

from tests.support.checkpoints import (
    SAMPLES,
    WEIGHTS_ONLY,
    build_model,
    change_config,
    change_quantization,
    change_tensors,
    copy_checkpoint,
    error_of,
    logits_of,
    tensors_of,
)
from tests.support.engines import (
    load_reference,
    logits_by_position,
    random_prompts,
    reference_logits,
    start_engine,
)
from tests.support.numerics import relative_error
from tests.support.tiny_models import write_tiny_model
from tokenmill.checkpoint.config import load_config
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError
from tokenmill.kernels.fp8 import FP8
from tokenmill.layers.linear import Linear
from tokenmill.models.factory import NativeFactory

(PROMPT,) = random_prompts([24])
ATTENTION, UP = "model.layers.0.self_attn", "model.layers.0.mlp.up_proj"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture
def copy(checkpoints, tmp_path):
    def of(name):
        parent = SAMPLES if (SAMPLES / name).is_dir() else checkpoints
        return copy_checkpoint(parent / name, tmp_path)

    return of


def linears_of(reference):
    modules = reference.model.layers.named_modules(prefix="model.layers")
    return {name: each for name, each in modules if isinstance(each, torch.nn.Linear)}


def in_fp8(linear, block, scale_dtype=torch.float32):
    """Round the layer's weight -> the codes and scales to store."""
    codes, scales = torch.empty_like(linear.weight, dtype=FP8), []
    for row in range(0, linear.out_features, block[0]):
        scales.append([])
        for column in range(0, linear.in_features, block[1]):
            where = slice(row, row + block[0]), slice(column, column + block[1])
            values = linear.weight.data[where]
            scale = values.abs().max() / 448
            if scale_dtype == torch.float8_e8m0fnu:
                scale = scale.log2().ceil().exp2()
            codes[where] = (values / scale).nan_to_num().clamp(-448, 448).to(FP8)
            values.copy_(codes[where].float() * scale)
            scales[-1].append(scale)
    return codes, torch.tensor(scales).to(scale_dtype)


def in_nvfp4(linear, largest):
    """Likewise, with the nearest code found by search."""
    overall = largest / (6 * 448)
    blocks = linear.weight.data.unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(dim=2) / (6 * overall)).to(FP8)
    steps = (scales.float() * overall)[..., None]
    codes = ((blocks / steps)[..., None] - FP4).abs().argmin(dim=-1)
    blocks.copy_(FP4[codes] * steps)
    codes = codes.flatten(1).to(torch.uint8)
    return codes[:, ::2] + 16 * codes[:, 1::2], scales, overall


def assert_matches(folder, reference, device="cpu", **settings):
    with start_engine(folder, device, **WEIGHTS_ONLY | settings) as engine:
        got = logits_by_position(engine, PROMPT)
    assert relative_error(got, reference_logits(reference, PROMPT)) < 1e-4


def test_nvfp4_in_both_spellings_gives_the_same_output(checkpoints, copy, device):
    """Q6"""
    original, respelled = checkpoints / "modelopt-llama-nvfp4", copy("modelopt-llama-nvfp4")
    changes = {}
    for name, each in tensors_of(original).items():
        module, _, role = name.rpartition(".")
        if each.dtype == torch.uint8:
            changes |= {name: None, f"{module}.weight_packed": each}
        elif role in ("weight_scale_2", "input_scale"):
            changes |= {name: None, f"{module}.{role.split('_')[0]}_global_scale": 1 / each.view(1)}
    change_tensors(respelled, changes)
    config = json.loads((checkpoints / "ct-llama-nvfp4" / "config.json").read_text())
    change_quantization(respelled, **config["quantization_config"])

    got, want = (logits_of(each, device, **WEIGHTS_ONLY) for each in (respelled, original))
    assert relative_error(got, want) < 1e-5
    got, want = (build_model(each).layers[0].mlp.down_proj.weight for each in (respelled, original))
    assert got.input_scale.item() == pytest.approx(want.input_scale.item())


@pytest.mark.parametrize("tied", [False, True])
def test_parts_of_a_layer_in_different_formats(tmp_path, tied, device):
    """Q7 and Q8: unequal scales where parts are fused, biases where they cannot be."""
    folder = write_tiny_model(tmp_path, "qwen2")
    reference = load_reference(folder)
    algorithms = {
        "layers.0.self_attn.q_proj": "FP8",
        "layers.0.self_attn.v_proj": "NVFP4",
        "layers.0.mlp.gate_proj": "NVFP4",
        "layers.0.mlp.up_proj": "NVFP4",
        "layers.1.self_attn.q_proj": "FP8",
        "layers.1.self_attn.k_proj": "FP8",
        "layers.1.mlp.gate_proj": "NVFP4",
        "layers.1.mlp.up_proj": "FP8",
    }
    algorithms = {f"model.{k}": each for k, each in algorithms.items()} | {"lm_head": "FP8"}
    changes = {}
    for index, (name, algorithm) in enumerate(algorithms.items()):
        linear = reference.get_submodule(name)
        if algorithm == "FP8":
            codes, scales = in_fp8(linear, linear.weight.shape)
        else:
            largest = linear.weight.data.abs().max() * (1 + index)
            codes, scales, changes[f"{name}.weight_scale_2"] = in_nvfp4(linear, largest)
        changes |= {f"{name}.weight": codes, f"{name}.weight_scale": scales}
        changes[f"{name}.input_scale"] = torch.tensor(0.02)
    change_tensors(folder, changes)
    layers = {name: {"quant_algo": each} for name, each in algorithms.items()}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    change_config(folder, quantization_config=config, tie_word_embeddings=tied)

    assert_matches(folder, reference, device)
    with start_engine(folder, device) as engine:
        assert engine.info.weight_format == "fp8+nvfp4"
        got = logits_by_position(engine, PROMPT)
    assert relative_error(got, reference_logits(reference, PROMPT)) < 0.2


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu])
def test_fp8_blocks_may_be_partial_and_their_scales_powers_of_two(tmp_path, scale_dtype, device):
    folder = write_tiny_model(tmp_path, hidden_size=160, intermediate_size=272, head_dim=40)
    reference, changes = load_reference(folder), {}
    if scale_dtype == torch.float32:
        reference.get_submodule(UP).weight.data[:128, 128:] = 0  # whose scale is then zero
    for name, linear in linears_of(reference).items():
        codes, scales = in_fp8(linear, (128, 128), scale_dtype)
        changes |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
    change_tensors(folder, changes)
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    if scale_dtype != torch.float32:
        config["scale_fmt"] = "ue8m0"
    change_config(folder, quantization_config=config)
    assert_matches(folder, reference, device)


@pytest.mark.parametrize("algorithm", ["FP8_BLOCK_SCALES", "FP8_PB_WO"])
def test_modelopt_takes_over_layers_in_block_fp8(checkpoints, copy, algorithm):
    original, folder = checkpoints / "hf-qwen3-fp8-finegrained", copy("hf-qwen3-fp8-finegrained")
    change_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": algorithm})
    want = logits_of(original, quantize_activations=algorithm == "FP8_BLOCK_SCALES")
    assert torch.equal(logits_of(folder), want)


@pytest.mark.parametrize("nibble", [8, 0])
def test_symmetric_gptq_is_centred_whatever_fills_its_zero_points(copy, nibble):
    """Published files that claim version 1 hold the 8 of version 2, in place of 7."""
    folder, changes = copy("autogptq-rows"), {}
    for name, each in tensors_of(folder).items():
        if name.endswith("qzeros"):
            changes[name] = each.view(torch.uint8).fill_(0x11 * nibble).view(torch.int32)
    change_tensors(folder, changes)
    assert error_of(folder) < 1e-4


def test_gptq_zero_points_that_vary_count_though_the_config_says_symmetric(copy):
    folder = copy("gptqmodel-v1")
    change_quantization(folder, sym=True)
    assert error_of(folder) < 1e-4


def test_the_gptq_version_may_be_in_quantize_config_alone(copy):
    folder = copy("gptqmodel-v2")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    (folder / "quantize_config.json").write_text(json.dumps(config))
    change_quantization(folder, checkpoint_format=None)
    assert error_of(folder) < 1e-4


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_autofp8_holds_the_numbers_of_modelopt(checkpoints, copy, activations):
    original, folder = checkpoints / "modelopt-llama-fp8-kvfp8", copy("modelopt-llama-fp8-kvfp8")
    (folder / "hf_quant_config.json").unlink()
    config = {"quant_method": "fp8", "activation_scheme": activations, "kv_cache_scheme": "static"}
    change_config(folder, quantization_config=config | {"ignored_layers": ["lm_head"]})
    if activations == "static":
        assert torch.equal(logits_of(folder), logits_of(original))
    else:
        change_tensors(folder, {k: None for k in tensors_of(folder) if k.endswith("input_scale")})
        assert build_model(folder).layers[0].mlp.down_proj.wanted_input.scale is None
        assert error_of(folder, **WEIGHTS_ONLY) < 1e-4


@pytest.mark.parametrize(
    "stored, scales",
    [
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 3.0}, (0.5, 3.0)),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 3.0}, (0.5, 3.0)),
        ({"kv_scale": 0.25}, (0.25, 0.25)),
        ({"k_scale": [[[0.5]], [[2.0]]], "v_scale": [[[3.0]], [[1.0]]], "q_scale": 9}, (2.0, 3.0)),
    ],
)
def test_cache_scales_under_every_name(copy, stored, scales):
    folder = copy("ct-llama-fp8-static-kvfp8")
    changes = {"k_scale": None, "v_scale": None} | {k: torch.tensor(v) for k, v in stored.items()}
    change_tensors(folder, {f"{ATTENTION}.{role}": each for role, each in changes.items()})
    assert build_model(folder).cache_specs[0].fixed_scales == scales


def test_a_plain_layer_that_the_config_does_not_exclude_is_plain_and_logged(copy, caplog):
    """Q8: the exclusion lists of older releases name only the output layer."""
    folder, module = copy("modelopt-llama-fp8-kvfp8"), f"{ATTENTION}.o_proj"
    tensors = tensors_of(folder)
    plain = tensors[f"{module}.weight"].float() * tensors[f"{module}.weight_scale"]
    changes = {"weight": plain, "weight_scale": None, "input_scale": None}
    change_tensors(folder, {f"{module}.{role}": each for role, each in changes.items()})
    with caplog.at_level(logging.WARNING, "tokenmill"):
        assert error_of(folder, **WEIGHTS_ONLY) < 1e-4

    (line,) = [each for each in caplog.messages if each.startswith("self_attn.o_proj: ")]
    assert "1 of 2 float32, not quantized (as stored, though the config implies fp8)" in line
    assert "1 of 2 FP8" in line


def test_a_quantized_layer_that_the_config_excludes_is_read_as_quantized(copy):
    """Q8"""
    folder = copy("ct-llama-w4a16")
    change_quantization(folder, ignore=["lm_head", "re:.*down_proj"])
    assert error_of(folder) < 1e-4
    assert "implies no quantization" in build_model(folder).layers[0].mlp.down_proj.remark


def test_a_line_for_each_kind_of_layer(checkpoints, caplog):
    with caplog.at_level(logging.INFO, "tokenmill"):
        build_model(checkpoints / "ct-llama-nvfp4")
    lines = dict(each.split(": ", 1) for each in caplog.messages)
    assert lines.pop("quantization source") == "config"
    assert lines.pop("lm_head") == "float32, not quantized"
    kinds = ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]
    assert list(lines) == kinds
    assert all(text.startswith("NVFP4") for text in lines.values())


def test_int4_keeps_only_the_zero_points_and_orders_that_it_needs():
    simple = build_model(SAMPLES / "autogptq-rows").layers[0].self_attn.qkv_proj.weight
    assert simple.zeros is None and simple.order is None
    ordered = build_model(SAMPLES / "autogptq-desc-act").layers[0]
    assert [part.shape[0] for part in ordered.self_attn.qkv_proj.weight.parts] == [96, 32]
    assert ordered.mlp.gate_up_proj.weight.order is not None


def first_set_to(value):
    def edit(tensor):
        floats = tensor.float()
        floats.view(-1)[0] = value
        return floats.to(tensor.dtype)

    return edit


def removed(_):
    return None


def halved(tensor):
    return tensor[: len(tensor) // 2]


NAN, INFINITE, ZERO = (first_set_to(each) for each in (torch.nan, torch.inf, 0))


@pytest.mark.parametrize(
    "sample, role, edit",
    [
        ("modelopt-llama-fp8-kvfp8", "weight_scale", removed),
        ("modelopt-llama-fp8-kvfp8", "weight_scale", ZERO),
        ("modelopt-llama-fp8-kvfp8", "weight_scale", NAN),
        ("modelopt-llama-fp8-kvfp8", "weight_scale", lambda scale: scale.expand(384)),
        ("modelopt-llama-fp8-kvfp8", "input_scale", removed),
        ("modelopt-llama-fp8-kvfp8", "input_scale", INFINITE),
        ("modelopt-llama-fp8-kvfp8", "weight", removed),
        ("modelopt-llama-fp8-kvfp8", "weight", torch.Tensor.bfloat16),
        ("modelopt-llama-fp8-kvfp8", "weight", lambda codes: codes.view(torch.float8_e5m2)),
        ("ct-llama-fp8-dynamic", "weight_scale", INFINITE),
        ("ct-llama-fp8-dynamic", "weight_scale", lambda scales: scales[:1]),
        ("hf-qwen3-fp8-finegrained", "weight_scale_inv", removed),
        ("hf-qwen3-fp8-finegrained", "weight_scale_inv", torch.Tensor.t),
        ("modelopt-llama-nvfp4", "weight_scale", NAN),
        ("modelopt-llama-nvfp4", "weight_scale", torch.Tensor.float),
        ("modelopt-llama-nvfp4", "weight_scale_2", removed),
        ("modelopt-llama-nvfp4", "weight", halved),
        ("ct-llama-nvfp4", "weight_global_scale", ZERO),
        ("ct-llama-nvfp4", "weight_global_scale", first_set_to(1e-42)),
        ("ct-llama-nvfp4", "input_global_scale", removed),
        ("ct-llama-w4a16", "weight_packed", removed),
        ("ct-llama-w4a16", "weight_shape", lambda shape: shape - 1),
        ("ct-llama-w4a16", "weight_scale", NAN),
        ("ct-asymmetric", "weight_zero_point", removed),
        ("ct-actorder", "weight_zero_point", first_set_to(9)),
        ("ct-actorder", "weight_g_idx", removed),
        ("ct-mxfp4", "weight_scale", first_set_to(255)),
        ("ct-mxfp4", "weight_scale", first_set_to(90)),
        ("awq", "qzeros", halved),
        ("awq", "scales", INFINITE),
        ("autogptq-desc-act", "g_idx", first_set_to(7)),
        ("autogptq-desc-act", "qweight", torch.Tensor.t),
        ("autogptq-desc-act", "bias", first_set_to(1)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_faulty_tensor_is_named(copy, sample, role, edit):
    folder, name = copy(sample), f"{UP}.{role}"
    change_tensors(folder, {name: edit(tensors_of(folder)[name])})
    with pytest.raises(ModelError, match=rf"{re.escape(name)}\b"):
        build_model(folder)


@pytest.mark.parametrize("role", ["k_scale", "v_scale"])
def test_half_of_a_pair_of_cache_scales_is_refused(copy, role):
    folder = copy("ct-llama-fp8-static-kvfp8")
    change_tensors(folder, {f"{ATTENTION}.{role}": None})
    with pytest.raises(ModelError, match=f"no tensor {ATTENTION}.{role}"):
        build_model(folder)


@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.parametrize("sample", ["ct-llama-fp8-dynamic", "ct-llama-nvfp4", "awq"])
def test_quantized_tensors_without_a_config_are_refused(copy, sample, quantization):
    folder = copy(sample)
    change_config(folder, quantization_config=None)
    with pytest.raises(ModelError, match=r"q_proj.\w+ is stored as .* no quantization config"):
        build_model(folder, quantization=quantization)


@pytest.mark.parametrize(
    "config, unit", [({"quant_algo": "NVFP4"}, 16), ({"quant_method": "awq", "bits": 4}, 8)]
)
def test_a_width_that_the_format_cannot_hold_is_refused(tmp_path, config, unit):
    folder = write_tiny_model(tmp_path, intermediate_size=100)
    change_config(folder, quantization_config=config)
    with pytest.raises(ModelError, match=f"down_proj has 100 inputs, .* multiple of {unit}"):
        build_model(folder, load_format="dummy")


@pytest.mark.parametrize("inner", [112, 104])
def test_nvfp4_while_loading_matches_a_simulation(tmp_path, inner, device, caplog):
    folder = write_tiny_model(tmp_path, "qwen2", intermediate_size=inner)
    reference = load_reference(folder)
    for layer in reference.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        fused = [attention.q_proj, attention.k_proj, attention.v_proj], [mlp.gate_proj, mlp.up_proj]
        for parts in (*fused, [attention.o_proj], [mlp.down_proj]):
            largest = max(part.weight.data.abs().max() for part in parts)
            for part in parts:
                if part.in_features % 16 == 0:
                    in_nvfp4(part, largest)

    with caplog.at_level(logging.INFO, "tokenmill"):
        assert_matches(folder, reference, device, quantization="nvfp4", quantize_activations=True)
    left_plain = "mlp.down_proj: float32, not quantized (NVFP4 needs a multiple of 16 inputs"
    assert (left_plain in caplog.text) == (inner == 104)


@pytest.mark.parametrize("name", ["ct-llama-fp8-dynamic", "ct-llama-nvfp4", "ct-llama-w4a16"])
def test_the_least_size_of_the_weights_is_a_close_bound(checkpoints, name):
    config = load_config(checkpoints / name, overrides=None, trust_remote_code=False)
    least = NativeFactory(checkpoints / name, config, Settings()).least_weight_bytes(torch.float32)
    linears = [m for m in build_model(checkpoints / name).modules() if isinstance(m, Linear)]
    assert 0.95 < least / sum(each.weight.nbytes for each in linears) <= 1


@pytest.mark.parametrize("name", ["ct-llama-fp8-dynamic", "ct-llama-nvfp4", "ct-llama-w4a16"])
def test_quantized_weights_outlive_their_files(copy, name):
    folder = copy(name)
    with start_engine(folder) as engine:
        before = logits_by_position(engine, PROMPT[:4])
        path = folder / "model.safetensors"
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
        assert torch.equal(logits_by_position(engine, PROMPT[:4]), before)
