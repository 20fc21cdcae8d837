"""Whole models through the Triton kernels, in the interpreter where there is no GPU."""

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support.checkpoints import build_model
from tests.support.engines import (
    assert_greedy_by_reference,
    generate,
    load_reference,
    logits_by_position,
    random_prompts,
    start_engine,
)
from tests.support.numerics import relative_error
from tests.support.tiny_models import SMOLLM, write_tiny_model
from tokenmill.checkpoint.hub import locate
from tokenmill.kernels.launch import forcing_triton
from tokenmill.models.cost import ModelCost


def test_tiny_model_in_mixed_steps(tmp_path, kernel_device):
    windows = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 6}
    folder = write_tiny_model(tmp_path, "qwen3", attention_bias=True, **windows)
    prompts = random_prompts([3, 15])
    with start_engine(folder, kernel_device, max_num_batched_tokens=7, block_size=4) as engine:
        answers = generate(engine, prompts, 4)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy_by_reference(load_reference(folder), prompt, answer)


def test_experts_beside_a_shared_one(tmp_path, kernel_device):
    folder = write_tiny_model(tmp_path, "qwen2_moe", num_hidden_layers=1)
    (prompt,) = random_prompts([5])
    with start_engine(folder, kernel_device) as engine:
        (answer,) = generate(engine, [prompt], 2)
        cost = engine.info.cost
    assert_greedy_by_reference(load_reference(folder), prompt, answer)
    with forcing_triton(False):  # stacks cost what single experts do
        assert cost == ModelCost.of(build_model(folder))


def test_fp8_checkpoint_matches_its_producer(checkpoints, kernel_device):
    folder = checkpoints / "modelopt-llama-fp8-kvfp8"
    expected = load_file(folder / "expected.safetensors")
    with start_engine(folder, kernel_device) as engine:
        got = logits_by_position(engine, expected["input_ids"][0, :3].tolist())
    assert min(map(relative_error, got, expected["logits_fake_quant"][0])) < 1e-4


@pytest.mark.slow
def test_smollm(kernel_device):
    folder = locate(SMOLLM, revision=None, weights=True)
    prompt = AutoTokenizer.from_pretrained(folder)("The capital of France is").input_ids
    with start_engine(folder, kernel_device) as engine:
        (answer,) = generate(engine, [prompt], 4)
    assert_greedy_by_reference(load_reference(folder), prompt, answer)
