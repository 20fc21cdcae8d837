"""S9: experts load however they are stored, and a fault names the tensor as the file has it."""

import re

import pytest
import torch

from tests.support.checkpoints import (
    WEIGHTS_ONLY,
    build_model,
    change_config,
    change_quantization,
    change_tensors,
    copy_checkpoint,
    error_of,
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
from tokenmill.errors import ModelError

(PROMPT,) = random_prompts([9])
EXPERTS = "model.layers.1.mlp.experts"
GRANITE = "model.layers.1.block_sparse_moe"
BLOCK_FP8 = "hf-qwen3moe-fp8-finegrained"


def stack(folder, role, suffix, *, join=torch.cat):
    """Replace the tensors `experts.N.*_proj.role` by `experts.*_proj` and `suffix`."""
    tensors, changes = tensors_of(folder), {}
    for name in tensors:
        if not name.endswith(f"experts.0.down_proj.{role}"):
            continue
        prefix = name.rpartition(".0.down_proj")[0]
        count = sum(bool(re.fullmatch(rf"{prefix}.\d+.down_proj.{role}", n)) for n in tensors)
        for stacked, parts in {"gate_up": ["gate", "up"], "down": ["down"]}.items():
            names = [[f"{prefix}.{n}.{part}_proj.{role}" for part in parts] for n in range(count)]
            experts = [join([tensors[each] for each in own]) for own in names]
            changes[f"{prefix}.{stacked}_proj{suffix}"] = torch.stack(experts)
            changes |= dict.fromkeys(each for own in names for each in own)
    assert changes
    change_tensors(folder, changes)


def rename(folder, **words):
    tensors = tensors_of(folder)
    renamed = {".".join(words.get(w, w) for w in name.split(".")): t for name, t in tensors.items()}
    assert renamed.keys() != tensors.keys()
    change_tensors(folder, dict.fromkeys(tensors) | renamed)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("single", "stacked", "granite")}
    write_tiny_model(folders["single"], "qwen3_moe")
    stack(write_tiny_model(folders["stacked"], "qwen3_moe"), "weight", "")
    write_tiny_model(folders["granite"], "granitemoe")
    return folders


@pytest.mark.parametrize(
    "family, layout",
    [
        ("mixtral", "as in memory"),
        ("qwen2_moe", "as in memory"),
        ("granitemoe", "as in memory"),
        ("mixtral", {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}),
        ("mixtral", {"block_sparse_moe": "mlp"}),
    ],
    ids=str,
)
def test_other_layouts(tmp_path, family, layout, device):
    folder = write_tiny_model(tmp_path, family)
    reference = load_reference(folder)
    want = reference_logits(reference, PROMPT)
    if isinstance(layout, dict):
        rename(folder, **layout)
    else:
        change_tensors(folder, dict.fromkeys(tensors_of(folder)) | reference.state_dict())
        assert any(name.endswith("experts.gate_up_proj") for name in tensors_of(folder))

    with start_engine(folder, device, enforce_eager=True) as engine:
        assert relative_error(logits_by_position(engine, PROMPT), want) < 1e-4


@pytest.mark.parametrize("weights_too", [False, True])
def test_stacked_block_scales(checkpoints, tmp_path, weights_too, device):
    folder = copy_checkpoint(checkpoints / BLOCK_FP8, tmp_path)
    stack(folder, "weight_scale_inv", "_scale_inv")
    if weights_too:
        stack(folder, "weight", "")
    assert error_of(folder, device, enforce_eager=True, **WEIGHTS_ONLY) < 1e-4


def test_stacked_nvfp4_with_scales_of_each_part_each_expert_and_all(checkpoints, tmp_path):
    folder = copy_checkpoint(checkpoints / "modelopt-qwen3moe-nvfp4", tmp_path)
    stack(folder, "weight", "")
    stack(folder, "weight_scale", "_weight_scale")
    stack(folder, "weight_scale_2", "_weight_scale_2", join=torch.stack)
    stack(folder, "input_scale", "_input_scale", join=max)
    change_tensors(folder, {f"{EXPERTS}.down_proj_input_scale": torch.tensor(0.01)})
    assert error_of(folder, **WEIGHTS_ONLY) < 1e-4


@pytest.mark.parametrize(
    "layout, name, shape, fault",
    [
        ("single", f"{EXPERTS}.0.gate_proj.weight", None, "no tensor {}$"),
        ("single", f"{EXPERTS}.5.down_proj.weight", None, "no tensor {}$"),
        ("single", "model.layers.1.mlp.gate.weight", None, "no tensor {}$"),
        ("single", f"{EXPERTS}.6.up_proj.weight", (48, 64), "account for: {}$"),
        ("single", f"{EXPERTS}.2.up_proj.bias", (48,), "account for: {}$"),
        ("single", f"{EXPERTS}.2.up_proj.weight", (64, 48), r"{} has .* implies \[48, 64\]"),
        ("stacked", f"{EXPERTS}.gate_up_proj", None, "no tensor {}$"),
        ("stacked", f"{EXPERTS}.down_proj", None, "no tensor {}$"),
        ("stacked", f"{EXPERTS}.3.up_proj.weight", (48, 64), "account for: {}$"),
        ("stacked", f"{EXPERTS}.down_proj_bias", (6, 64), "account for: {}$"),
        ("stacked", f"{EXPERTS}.down_proj", (7, 64, 48), "{} has .* config has 6 experts"),
        ("stacked", f"{EXPERTS}.down_proj", (5, 64, 48), "{} has .* config has 6 experts"),
        ("stacked", f"{EXPERTS}.down_proj", (6,), r"{} has .* implies \[6, 64, 48\]"),
        ("stacked", f"{EXPERTS}.gate_up_proj", (6, 97, 64), "{} has .* split evenly"),
        ("stacked", f"{EXPERTS}.gate_up_proj", (6, 64, 96), r"{} has .* implies \[6, 96, 64\]"),
        ("granite", f"{GRANITE}.input_linear.weight", None, "no tensor {}$"),
        ("granite", f"{GRANITE}.router.layer.weight", None, "no tensor {}$"),
        ("granite", f"{GRANITE}.output_linear.weight", (6, 64, 40), r"{} has .* \[6, 64, 48\]"),
    ],
)
def test_a_fault_names_the_stored_tensor(originals, tmp_path, layout, name, shape, fault):
    folder = copy_checkpoint(originals[layout], tmp_path)
    change_tensors(folder, {name: shape and torch.ones(shape)})
    with pytest.raises(ModelError, match=fault.format(re.escape(name))):
        build_model(folder)


@pytest.mark.parametrize(
    "weights_too, name, tensor, fault",
    [
        (True, "down_proj_scale_inv", None, "no tensor {}$"),
        (False, "2.up_proj.weight", None, "no tensor {}$"),
        (False, "down_proj_scale_inv", torch.full((4, 2, 1), torch.nan), "{} holds a scale"),
        (False, "gate_up_proj_scale_inv", torch.ones(4, 4, 2), r"{} has .* implies \[4, 2, 2\]"),
    ],
)
def test_a_fault_among_stacked_scales(checkpoints, tmp_path, weights_too, name, tensor, fault):
    folder = copy_checkpoint(checkpoints / BLOCK_FP8, tmp_path)
    stack(folder, "weight_scale_inv", "_scale_inv")
    if weights_too:
        stack(folder, "weight", "")
    change_tensors(folder, {f"{EXPERTS}.{name}": tensor})
    with pytest.raises(ModelError, match=fault.format(f"{EXPERTS}.{name}")):
        build_model(folder)


def test_a_block_that_spans_gate_and_up_is_refused(originals, tmp_path):
    """Two blocks of 64 rows cover 2 x 48, but the first holds rows of both."""
    folder = copy_checkpoint(originals["stacked"], tmp_path)
    change_config(folder, quantization_config={"quant_method": "fp8"})
    change_quantization(folder, weight_block_size=[64, 64])
    name = f"{EXPERTS}.gate_up_proj"
    codes = tensors_of(folder)[name].to(torch.float8_e4m3fn)
    change_tensors(folder, {name: codes, f"{name}_scale_inv": torch.ones(6, 2, 1)})
    with pytest.raises(ModelError, match=f"{name}_scale_inv has blocks of 64 rows"):
        build_model(folder)


def test_the_zero_biases_of_old_gptq_releases_are_passed_over(originals, tmp_path):
    folder = copy_checkpoint(originals["single"], tmp_path)
    biases = {f"{EXPERTS}.1.up_proj.bias": 48, "model.layers.1.mlp.gate.bias": 6}
    change_tensors(folder, {name: torch.zeros(size) for name, size in biases.items()})
    build_model(folder)
