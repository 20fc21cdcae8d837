"""Q8: each expert's format is settled by its tensors, and routers stay plain."""

import logging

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
from tests.support.tiny_models import write_tiny_model
from tokenmill.kernels.fp8 import FP8
from tokenmill.models.formats import weight_format

MIXTRAL = "modelopt-mixtral-fp8"


def warnings_of(folder, caplog):
    with caplog.at_level(logging.INFO, "tokenmill"):
        build_model(folder)
    assert "mlp.experts.gate_up_proj: " in caplog.text
    return [each.message for each in caplog.records if each.levelno > logging.INFO]


def decode_fp8(folder, part_of_name):
    """Store some of ModelOpt's per-tensor FP8 modules plain."""
    tensors, changes = tensors_of(folder), {}
    for name, scale in tensors.items():
        if part_of_name in name and (module := name.removesuffix(".weight_scale")) != name:
            changes[f"{module}.weight"] = tensors[f"{module}.weight"].float() * scale
            changes |= {name: None, f"{module}.input_scale": None}
    assert changes
    change_tensors(folder, changes)


@pytest.mark.parametrize(
    "name",
    [MIXTRAL, "modelopt-qwen3moe-nvfp4", "ct-qwen3moe-fp8-dynamic", "hf-qwen3moe-fp8-finegrained"],
)
def test_the_producers_own_lists_bring_no_warning(checkpoints, name, caplog):
    assert not warnings_of(checkpoints / name, caplog)


@pytest.mark.parametrize(
    "plain, entries",
    [
        ("1.block_sparse_moe.experts", ["model.layers.1.block_sparse_moe*"]),
        ("1.block_sparse_moe.experts", ["model.layers.1.mlp.experts"]),
        ("1.block_sparse_moe.experts", ["*.1.mlp.experts.gate_up_proj", "*.1.*.down_proj"]),
        ("experts.2.", ["*.mlp.experts.2"]),
        (".w2.", ["*.experts.down_proj"]),
        (".w1.", ["*.gate_proj"]),
    ],
)
def test_excluded_experts(checkpoints, tmp_path, caplog, plain, entries):
    folder = copy_checkpoint(checkpoints / MIXTRAL, tmp_path)
    decode_fp8(folder, plain)
    change_quantization(folder, ignore=["*.mlp.gate", *entries])
    assert not warnings_of(folder, caplog)


@pytest.mark.parametrize("plain", ["1.block_sparse_moe.experts", "experts.2.", ".w1."])
def test_plain_experts_that_the_list_leaves_out(checkpoints, tmp_path, caplog, plain, device):
    folder = copy_checkpoint(checkpoints / MIXTRAL, tmp_path)
    decode_fp8(folder, plain)
    assert "though the config implies fp8" in warnings_of(folder, caplog)[0]
    assert error_of(folder, device, enforce_eager=True, **WEIGHTS_ONLY) < 1e-4


def test_nvfp4_experts_beside_fp8_attention(tmp_path):
    folder = write_tiny_model(tmp_path, "mixtral")
    layers = {
        "*.self_attn.*": "FP8",
        "model.layers.0.mlp.experts": "NVFP4",
        "model.layers.1.mlp.experts": "FP8",
        **{f"model.layers.1.block_sparse_moe.experts.{n}.down_proj": "NVFP4" for n in range(6)},
    }
    listed = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    change_config(folder, quantization_config=config)

    model = build_model(folder, load_format="dummy")

    experts = [layer.mlp.experts for layer in model.layers]
    formats = [(each.gate_up.format, each.down.format) for each in experts]
    assert formats == [("nvfp4", "nvfp4"), ("fp8", "nvfp4")]
    assert weight_format(model) == "fp8+nvfp4"


def test_a_router_that_is_stored_quantized_is_decoded(checkpoints, tmp_path):
    folder = copy_checkpoint(checkpoints / MIXTRAL, tmp_path)
    gate, scale = "model.layers.1.block_sparse_moe.gate", torch.tensor(2**-10)
    codes = (tensors_of(folder)[f"{gate}.weight"] / scale).to(FP8)
    stored = {"weight": codes, "weight_scale": scale, "input_scale": scale}
    change_tensors(folder, {f"{gate}.{role}": tensor for role, tensor in stored.items()})
    assert build_model(folder).layers[1].mlp.experts.router.equal(codes.float() * scale)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_routers_are_not_quantized_on_load_or_at_random(tmp_path, format):
    folder = write_tiny_model(tmp_path, "qwen2_moe")
    stored = tensors_of(folder)
    block = build_model(folder, quantization=format).layers[1].mlp
    assert (block.experts.gate_up.format, block.experts.down.format) == (format, format)
    assert block.experts.router.equal(stored["model.layers.1.mlp.gate.weight"])
    assert block.shared_experts.gate.equal(stored["model.layers.1.mlp.shared_expert_gate.weight"])

    plain = build_model(folder, load_format="dummy").layers[0].mlp.experts.router
    change_config(folder, quantization_config={"quant_algo": format})
    assert build_model(folder, load_format="dummy").layers[0].mlp.experts.router.equal(plain)
