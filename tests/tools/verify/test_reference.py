"""What the engine is compared with, against answers that owe nothing to tokenmill."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import SAMPLES, change_tensors, expected_of, quantization_of
from tests.support.marks import slow
from tests.support.numerics import relative_error
from tests.support.tiny_models import write_tiny_model
from tokenmill.checkpoint.config import load_config
from tokenmill.errors import ModelError
from tokenmill.tools.verify.job import verify_model
from tokenmill.tools.verify.loading import load_stock
from tokenmill.tools.verify.measure import measure
from tokenmill.tools.verify.report import format_verification
from tokenmill.tools.verify.rounding import Numbers, rounded
from tokenmill.tools.verify.serving import Served
from tokenmill.tools.verify.stock import Stock

FLOAT32, CPU = Numbers(torch.float32), torch.device("cpu")
QUICK_SAMPLES = {"awq", "gptqmodel-v1", "modelopt-int4-awq"}


def load(folder):
    config = load_config(folder, overrides=None, trust_remote_code=False)
    return load_stock(folder, config, quantization_of(folder), torch.float32, False)


def check_against_the_producer(folder):
    expected = expected_of(folder)
    logits = Stock(load(folder)[0], CPU).logits(expected["input_ids"].tolist(), FLOAT32)
    assert relative_error(logits, expected["logits_weight_only"]) < 1e-4, folder.name


@pytest.mark.parametrize(
    "name",
    [
        each.name if each.name in QUICK_SAMPLES else slow(each.name)
        for each in sorted(SAMPLES.iterdir())
        if (each / "expected.safetensors").exists()
    ],
)
def test_each_packing_is_decoded(name):
    check_against_the_producer(SAMPLES / name)


@pytest.mark.parametrize("name", ["modelopt-llama4-fp8", "hf-qwen3moe-fp8-finegrained"])
def test_stacked_experts_are_decoded(checkpoints, name):
    check_against_the_producer(checkpoints / name)


@pytest.mark.slow
def test_every_producers_checkpoint_is_decoded_and_passes(checkpoints):
    for config in sorted(checkpoints.glob("*/config.json")):
        check_against_the_producer(config.parent)
        done = verify_model(str(config.parent), {"device": "cpu"}, None, 80)
        assert done.matches, format_verification(done)


def test_16_bit_weights_stay_so_and_give_the_logits_of_float32(tmp_path):
    """The square root of 48, which scales the embeddings, has no exact form in bfloat16."""
    folder = write_tiny_model(tmp_path / "wide", "gemma2", hidden_size=48)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(tmp_path)
    whole = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, attn_implementation="eager"
    )
    model, tokens = load(tmp_path)[0], list(range(20))

    logits = Stock(model, CPU).logits(tokens, FLOAT32)

    assert relative_error(logits, whole(torch.tensor([tokens])).logits[0].detach()) < 1e-6
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


def test_a_weight_that_transformers_lacks_is_named(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    change_tensors(write_tiny_model(tmp_path), {name: None})
    model, missing = load(tmp_path)
    served = Served([1, 2, 3], 0, [], *torch.empty(3, 0), has_failed=False)
    with pytest.raises(ModelError, match=f"no tensor for {name}"):
        measure(Stock(model, CPU), served, FLOAT32, missing)


def test_nvfp4_is_imitated_on_its_own_grid():
    given = [6, -5.1, 4.9, 3.4, 2.6, 2.4, 1.8, 1.3, 1.2, 0.7, 0.3, 0.2, -0.3, -1.7, -3.6, 0]
    grid = [6, -6, 4, 3, 3, 2, 2, 1.5, 1, 0.5, 0.5, 0, -0.5, -1.5, -4, 0]
    scales = torch.tensor([[1.0], [0.25]])
    got = rounded((torch.tensor(given) * scales).flatten(), "nvfp4")
    torch.testing.assert_close(got, (torch.tensor(grid) * scales).flatten())
