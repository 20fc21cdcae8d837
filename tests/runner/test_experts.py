"""Experts in a whole engine on a GPU: graphs, compiling and memory."""

import json

import pytest
import torch

from tests.support.engines import (
    forbid_waiting,
    generate,
    generated_logits,
    random_prompts,
    start_engine,
)
from tests.support.numerics import relative_error
from tests.support.tiny_models import TINY, write_tiny_model
from tokenmill.runner import memory

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("quantization", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_after_ready_nothing_compiles_and_no_launch_waits(
    tmp_path, family, quantization, monkeypatch
):
    import triton

    sizes = {"num_experts": 60} if family == "qwen3_moe" else {"intermediate_size": 64}
    folder = write_tiny_model(tmp_path, family, max_position_embeddings=4096, **sizes)
    settings = {"dtype": "bfloat16", "max_num_batched_tokens": 3000, "enforce_eager": True}
    compiled = []
    with start_engine(folder, "cuda", quantization=quantization, **settings) as engine:
        forbid_waiting(engine, monkeypatch)
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
        for length in (1, 2, 3, 5, 13, 16, 47, 130, 170, 257, 333, 700, 1500, 3001):
            (answer,) = generate(engine, random_prompts([length]), 2)
            assert len(answer.tokens) == 2
    assert [each["repr"] for each in compiled] == []


def test_padded_graphs_give_the_logits_of_eager_steps(tmp_path):
    """Padding is token 0, here all NaN."""
    folder = write_tiny_model(tmp_path, "qwen2_moe")
    prompts = [[token or 1 for token in prompt] for prompt in random_prompts([3, 9, 2, 4, 1])]
    with start_engine(folder, "cuda", enforce_eager=True) as engine:
        answers, want = generated_logits(engine, prompts, 5)
    assert all(0 not in answer.tokens for answer in answers)
    with start_engine(folder, "cuda") as engine, torch.inference_mode():
        engine._runner.model.embed_tokens.weight[0] = torch.nan
        _, got = generated_logits(engine, prompts, 5)
    assert relative_error(torch.cat(got), torch.cat(want)) < 1e-5


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_memory_stays_inside_the_budget_when_all_tokens_take_one_expert(tmp_path, quantization):
    """S6. A router of zeros makes every token choose the first experts."""
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_local_experts": 8}
    config = TINY | shape | {"model_type": "mixtral", "max_position_embeddings": 16_384}
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = {"max_num_seqs": 512, "max_num_batched_tokens": 12_000, "dtype": "bfloat16"}
    before = memory.held_bytes()

    with start_engine(
        tmp_path, "cuda", load_format="dummy", quantization=quantization, **settings
    ) as engine:
        torch.cuda.reset_peak_memory_stats()
        with torch.inference_mode():
            for layer in engine._runner.model.layers:
                layer.mlp.experts.router.zero_()
        answers = generate(engine, random_prompts([12_000, 9000, 5000] + [11] * 500), 3)
        peak = torch.cuda.max_memory_reserved() - before
        assert peak + memory.DRIVER_BYTES <= engine.info.memory_budget_bytes
    assert all(len(answer.tokens) == 3 for answer in answers)
