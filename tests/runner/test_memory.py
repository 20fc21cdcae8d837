import json
import logging

import pytest
import torch
from transformers import AutoConfig

from tests.support.engines import drain, generate, random_prompts, start_engine, submit
from tests.support.tiny_models import TINY, write_tiny_model
from tokenmill.config.settings import Settings, resolve_settings
from tokenmill.errors import SettingsError
from tokenmill.models.cost import ModelCost
from tokenmill.models.factory import NativeFactory
from tokenmill.runner import memory
from tokenmill.runner.memory import GIB, Needs, cache_budget
from tokenmill.runner.runner import LOGIT_ROWS

BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, head size, float32
NEEDS = Needs(weights=20, workspace=5)


def test_context_shrinks_to_what_the_cache_holds(tmp_path, caplog, device):
    """S5"""
    folder = write_tiny_model(tmp_path, max_position_embeddings=10_000_000)
    cache = {"kv_cache_memory_bytes": 50_000 * BYTES_PER_TOKEN}

    with start_engine(folder, device, **cache) as engine:
        assert engine.info.max_model_len == engine.info.kv_cache_tokens == 50_000
    assert "The context is 50000 tokens" in caplog.text
    with pytest.raises(SettingsError, match="set max_model_len=50000"):
        start_engine(folder, device, max_model_len=50_001, **cache)


def test_windowed_model_outruns_its_cache(tmp_path):
    folder = write_tiny_model(tmp_path, "mistral", sliding_window=16)
    with start_engine(folder, kv_cache_max_tokens=48, max_num_batched_tokens=16) as engine:
        (answer,) = generate(engine, random_prompts([200]), 56)
    assert len(answer.tokens) == 56


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"max_model_len": 257}, "context is 256"),
        ({"kv_cache_memory_bytes": 10}, "no memory"),
        ({"kv_cache_memory_bytes": 2**55}, "does not fit in the free memory"),
        ({"hf_overrides": {"intermediate_size": 2**36}}, r"weights need 98304\.00 GiB"),
    ],
)
def test_impossible_capacity(tmp_path, settings, message):
    with pytest.raises(SettingsError, match=message):
        start_engine(write_tiny_model(tmp_path), **settings)


@pytest.mark.parametrize("free, cache", [(80, 25), (40, 25), (20, 15)])
def test_other_processes_count_only_when_they_leave_too_little(free, cache):
    """S7"""
    assert cache_budget(Settings(gpu_memory_utilization=0.5), NEEDS, free, total=100) == cache


def test_tensorrt_fraction_is_of_free_memory():
    assert cache_budget(Settings(free_gpu_memory_fraction=0.5), NEEDS, free=45, total=100) == 20


@pytest.mark.parametrize("cap, tokens", [(400, 400), (10**9, 1000)])
def test_tensorrt_byte_limit_is_a_cap(tmp_path, cap, tokens):
    limit = {"kv_cache_config": {"max_gpu_total_bytes": cap * BYTES_PER_TOKEN}}
    sizes = {
        "kv_cache_max_bytes": resolve_settings(limit).kv_cache_max_bytes,
        "kv_cache_memory_bytes": 1000 * BYTES_PER_TOKEN,
    }
    with start_engine(write_tiny_model(tmp_path), **sizes) as engine:
        assert engine.info.kv_cache_tokens == tokens


def test_prompt_logprobs_come_in_slices(tmp_path):
    """S8"""
    folder = write_tiny_model(tmp_path, max_position_embeddings=4096)
    rows = []
    with start_engine(folder, max_num_batched_tokens=2048) as engine:
        engine._runner.model.lm_head.register_forward_hook(lambda _, x, out: rows.append(len(out)))
        (answer,) = generate(engine, random_prompts([3000]), 1, prompt_logprobs=5)
    assert list(answer.prompt_logprobs) == list(range(1, 3000))
    assert max(rows) == LOGIT_ROWS


@pytest.fixture
def wide_model(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 151_936}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config = TINY | shape | heads | {"model_type": "llama", "max_position_embeddings": 16_384}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def start_wide(folder, **settings):
    defaults = {"max_num_seqs": None, "max_num_batched_tokens": None, "block_size": 32}
    budget = {"gpu_memory_utilization": 14 * GIB / torch.cuda.mem_get_info()[1]}
    dummy = {"load_format": "dummy", "dtype": "bfloat16"}
    return start_engine(folder, "cuda", **defaults | budget | dummy | settings)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "fp8", "nvfp4"])
def test_worst_steps_stay_inside_the_budget(wide_model, quantization, caplog, record_property):
    """S6 and S8: full steps of many sizes, with every sampling feature at once."""
    caplog.set_level(logging.INFO, "tokenmill")
    before = memory.held_bytes()
    torch.cuda.reset_peak_memory_stats()
    everything = {
        "temperature": 0.8,
        "top_p": 0.9,
        "top_k": 50,
        "presence_penalty": 1,
        "logprobs": 20,
    }
    with start_wide(wide_model, quantization=quantization) as engine:
        short = random_prompts([3] * 2040)
        ids = [submit(engine, prompt, 6, **everything) for prompt in short]
        ids.append(submit(engine, *random_prompts([16_000]), 2, prompt_logprobs=20))
        drain(engine, ids)
        for length in range(2100, 8192, 467):
            generate(engine, random_prompts([length], seed=length), 1, prompt_logprobs=0)
        budget = engine.info.memory_budget_bytes

    peak = torch.cuda.max_memory_reserved() - before + memory.DRIVER_BYTES
    record_property("peak and budget", (peak / GIB, budget / GIB))
    assert 0.8 * budget < peak <= budget <= 14 * GIB
    assert "Memory budget 14.00 GiB: weights" in caplog.text
    assert memory.held_bytes() - before < GIB // 4  # closing gave it back


@pytest.mark.gpu
def test_start_survives_memory_taken_meanwhile(wide_model, monkeypatch):
    """S7: between reading what is free and allocating it, all but 8 GiB go to someone else."""
    real, totals = torch.cuda.mem_get_info, []

    def once_out_of_date(settings, needs, free, total):
        totals.append(total)
        return cache_budget(settings, needs, 2 * total if len(totals) == 1 else 8 * GIB, 4 * total)

    monkeypatch.setattr(memory, "cache_budget", once_out_of_date)
    with start_wide(wide_model, gpu_memory_utilization=0.9) as engine:
        assert len(generate(engine, random_prompts([10]), 2)[0].tokens) == 2
        assert engine.info.memory_budget_bytes < real()[1]
    assert len(totals) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["fp8", "nvfp4"])
@torch.inference_mode()  # as in an engine
def test_repacking_leaves_no_holes_among_the_weights(tmp_path, quantization):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    config = AutoConfig.for_model("llama", vocab_size=256, num_key_value_heads=8, **shape)
    settings = Settings(load_format="dummy", quantization=quantization)
    held, used = memory.held_bytes(), torch.cuda.memory_allocated()

    model = NativeFactory(tmp_path, config, settings).build(torch.device("cuda"), torch.bfloat16)

    unused = (memory.held_bytes() - held) - (torch.cuda.memory_allocated() - used)
    assert unused < 0.02 * ModelCost.of(model).weight_bytes
