"""`tokenmill quantize` on models that see."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.vision import (
    random_image,
    write_tiny_idefics3,
    write_tiny_llama4,
    write_tiny_qwen_vl,
)
from tokenmill import LLM, SamplingParams
from tokenmill.tools.quantize import job

CPU = ("--device", "cpu", "--dtype", "float32")
TOWER = re.compile("visual|vision_model|connector|multi_modal_projector")


@pytest.fixture(scope="module", params=[write_tiny_qwen_vl, write_tiny_idefics3, write_tiny_llama4])
def model(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    for name in ("CALIBRATION_TOKENS", "QUALITY_TOKENS", "SEQUENCE_TOKENS"):
        monkeypatch.setattr(job, name, 128)


def scores_after_an_image(folder, **settings):
    prompt = {"prompt": "What is this?", "multi_modal_data": {"image": random_image(60, 56)}}
    with LLM(folder, device="cpu", dtype="float32", **settings) as llm:
        [result] = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
    pairs = zip(result.prompt_token_ids[-8:], result.prompt_logprobs[-8:], strict=True)
    return torch.tensor([position[token].logprob for token, position in pairs])


@pytest.mark.parametrize("weights", ["fp8", "nvfp4"])
def test_only_the_language_model_changes(tokenmill, model, tmp_path, weights):
    out = tmp_path / "out"
    code, shown, err = tokenmill("quantize", model, out, "--format", weights, *CPU, "--no-quality")

    assert code == 0, err
    assert "the vision tower and lm_head kept" in shown
    before, after = (load_file(each / "model.safetensors") for each in (model, out))
    tower = set(filter(TOWER.search, before))
    assert tower and tower == set(filter(TOWER.search, after))
    assert all(torch.equal(before[name], after[name]) for name in tower)
    assert {path.name for path in out.iterdir()} == {path.name for path in model.iterdir()}
    want = scores_after_an_image(model, quantization=weights)
    torch.testing.assert_close(scores_after_an_image(out), want, atol=1e-4, rtol=0)
    assert (want - scores_after_an_image(model)).abs().max() > 1e-2


def test_scales_are_calibrated_and_transformers_is_told_to_skip_the_tower(
    tokenmill, model, tmp_path
):
    out = tmp_path / "out"
    code, shown, err = tokenmill(
        "quantize", model, out, "--format", "fp8", "--kv-cache", "fp8", *CPU
    )

    assert code == 0, err
    assert "KL divergence" in shown
    layers = AutoConfig.from_pretrained(model).text_config.num_hidden_layers
    assert sum(name.endswith(".k_scale") for name in load_file(out / "model.safetensors")) == layers
    assert scores_after_an_image(out).isfinite().all()
    ignore = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    patterns = [each.removeprefix("re:") for each in ignore if each.startswith("re:")]
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(model))
    for name, module in theirs.named_modules():
        if isinstance(module, torch.nn.Linear):
            assert any(re.match(each, name) for each in patterns) == bool(TOWER.search(name)), name


def test_a_calibration_text_with_an_image_is_refused(tokenmill, tmp_path):
    message = {"role": "user", "content": [{"type": "image", "path": "a.png"}]}
    (tmp_path / "text.jsonl").write_text(json.dumps({"messages": [message]}))
    flags = "--format", "nvfp4", "--calibration", "text.jsonl"
    assert "line 1: has an image" in tokenmill("quantize", "no-model", "out", *flags).err
