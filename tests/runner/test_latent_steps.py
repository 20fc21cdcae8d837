"""Graphs, padding and memory in the steps of a model with latent attention."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.runner.test_graphs import PaddedWithoutGraphs
from tests.support.engines import (
    drain,
    forbid_waiting,
    generate,
    random_prompts,
    start_engine,
    submit,
)
from tests.support.latent import force_form, write_tiny_deepseek
from tests.support.tiny_models import TINY
from tokenmill.kernels.latent import slices
from tokenmill.runner import memory
from tokenmill.runner.memory import GIB


@pytest.mark.parametrize("kv_cache_dtype", ["model", "fp8"])
def test_graphs_padding_and_unused_pages_change_nothing(
    tmp_path, kv_cache_dtype, device, monkeypatch
):
    """K5: padding is token 0, here all NaN."""
    force_form(monkeypatch, "absorbed")
    folder = write_tiny_deepseek(tmp_path)
    prompts = [[token or 1 for token in prompt] for prompt in random_prompts([3, 9, 2, 4, 1])]
    settings = {"kv_cache_dtype": kv_cache_dtype, "kv_cache_max_tokens": 256}
    with start_engine(folder, device, enforce_eager=True, **settings) as engine:
        want = generate(engine, prompts, 6, logit_bias={0: -100})

    with start_engine(folder, device, **settings) as engine, torch.inference_mode():
        runner = engine._runner
        if device == "cpu":
            runner._graphs = PaddedWithoutGraphs(runner)
        monkeypatch.setattr(runner, "_forward", None)  # so every step is a graph's
        runner.model.embed_tokens.weight[0] = torch.nan
        for kv in runner.cache.layers:
            kv.keys.view(torch.uint8).fill_(0xFF)  # NaN in every format
            kv.values.view(torch.uint8).fill_(0xFF)
        got = generate(engine, prompts, 6, logit_bias={0: -100})
        written = ~runner.cache.layers[0].values.float().isnan()

    assert [each.tokens for each in got] == [each.tokens for each in want]
    for ours, eager in zip(got, want, strict=True):
        assert ours.logprobs == pytest.approx(eager.logprobs, abs=1e-3)
    assert written[:, 0, :, 0].sum() == sum(len(prompt) + 5 for prompt in prompts)


def test_warm_up_expands_a_full_slice_and_writes_no_page(tmp_path, monkeypatch):
    """M3"""
    projected, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda x, y, out: projected.append(len(mm(x, y, out=out))))
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 2}
    with start_engine(write_tiny_deepseek(tmp_path), **limits) as engine, torch.inference_mode():
        latents = engine._runner.cache.layers[0].values.fill_(7)
        engine._runner.warm_up()
    assert projected == [slices.SLICE_KEYS] * 2
    assert (latents == 7).all()


@pytest.fixture
def wide_attention(tmp_path):
    """DeepSeek-V3's attention, in a model that is otherwise small."""
    config = TINY | {
        "model_type": "deepseek_v3",
        "hidden_size": 1024,
        "intermediate_size": 1024,
        "moe_intermediate_size": 256,
        "first_k_dense_replace": 1,
        "n_routed_experts": 32,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def start_wide(folder, **settings):
    dummy = {"load_format": "dummy", "dtype": "bfloat16", "block_size": 32}
    return start_engine(folder, "cuda", **dummy | settings)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("kv_cache_dtype", ["model", "fp8"])
def test_after_ready_nothing_compiles_and_no_launch_waits(
    wide_attention, kv_cache_dtype, monkeypatch
):
    """S4"""
    import triton

    limits = {"max_num_seqs": 40, "max_num_batched_tokens": 1500, "max_model_len": 10_000}
    compiled, expanded = [], []
    with start_wide(wide_attention, kv_cache_dtype=kv_cache_dtype, **limits) as engine:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        forbid_waiting(engine, monkeypatch)
        planner = engine._runner._expansions
        plan = planner.plan
        monkeypatch.setattr(planner, "plan", lambda *step: expanded.append(step) or plan(*step))
        for count in (1, 2, 9, 17, 39):
            generate(engine, random_prompts([count] + [2] * (count - 1), seed=count), 3)
        assert expanded == []
        for count, length in [(0, 701), (1, 9001), (17, 3333), (39, 1024)]:
            generate(engine, random_prompts([5] * count + [length], seed=length), 4)
    assert compiled == []
    assert len(expanded) > 8


@pytest.mark.gpu
def test_long_cached_prefix_stays_inside_the_budget(wide_attention, record_property):
    """M3 and S6: a short suffix, many of them, and a long chunk, on 100,000 cached tokens."""
    before = memory.held_bytes()
    torch.cuda.reset_peak_memory_stats()
    limits = {"max_num_seqs": 64, "max_num_batched_tokens": 8192, "kv_cache_max_tokens": 200_000}
    (prefix,) = random_prompts([100_000])
    with start_wide(wide_attention, kv_cache_dtype="fp8", **limits) as engine:
        warm_up_peak = torch.cuda.max_memory_allocated()
        generate(engine, [prefix], 1)
        for lengths in ([5], [128] * 64, [8192], [20, 4000, 100, 3000]):
            suffixes = random_prompts(lengths, seed=sum(lengths) + len(lengths))
            answers = drain(engine, [submit(engine, prefix + each, 2) for each in suffixes])
            assert all(each.num_cached == 100_000 and len(each.tokens) == 2 for each in answers)
        budget = engine.info.memory_budget_bytes

    peak = torch.cuda.max_memory_reserved() - before + memory.DRIVER_BYTES
    record_property("peak and budget", (peak / GIB, budget / GIB))
    assert peak <= budget
    assert torch.cuda.max_memory_allocated() < 1.02 * warm_up_peak


@pytest.mark.slow
def test_others_decode_in_every_step_of_the_long_prompt_benchmark(tmp_path):
    script, results = Path(__file__).parents[2] / "benchmarks" / "long_prompt.py", tmp_path / "out"
    subprocess.run([sys.executable, script, "--toy", "--json", results], check=True)
    runs = json.loads(results.read_text())
    assert [run["prompt_tokens"] for run in runs] == [512, 2048, 512]
    assert [run["tokens_decoded_meanwhile"] for run in runs] == [2 * 3, 2 * 9, 2 * 1]
