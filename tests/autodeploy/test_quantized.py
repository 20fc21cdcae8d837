"""Checkpoints that real quantizers wrote, by the tolerances that native models meet."""

import pytest

from tests.quant.test_checkpoints import FP8_GAPS
from tests.support.checkpoints import WEIGHTS_ONLY, error_of
from tests.support.deployed import AUTODEPLOY
from tests.support.marks import slow


@pytest.mark.parametrize(
    "name", ["modelopt-llama-fp8-kvfp8", "modelopt-mixtral-fp8", "modelopt-llama4-fp8"]
)
def test_fp8(checkpoints, name, device):
    error = error_of(checkpoints / name, device, **AUTODEPLOY)
    assert 0.5 * FP8_GAPS[name] < error < 1.3 * FP8_GAPS[name]


@pytest.mark.parametrize(
    "name",
    [
        "modelopt-qwen3moe-nvfp4",
        *map(slow, ["modelopt-llama-nvfp4", "modelopt-llama4-fp8", "modelopt-mixtral-fp8"]),
        *map(slow, ["ct-llama-w4a16", "ct-qwen3-fp8-block", "hf-qwen3moe-fp8-finegrained"]),
        *map(slow, ["ct-deepseekv3-fp8-block", "modelopt-deepseekv3-nvfp4-kvfp8"]),
    ],
)
def test_weights_only(checkpoints, name, device):
    assert error_of(checkpoints / name, device, **AUTODEPLOY, **WEIGHTS_ONLY) < 1e-4
