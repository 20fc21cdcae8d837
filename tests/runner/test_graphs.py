"""Graphs, padding, and kernels that are all compiled before the engine is ready."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.engines import (
    assert_greedy_by_reference,
    drain,
    forbid_waiting,
    generate,
    load_reference,
    random_prompts,
    start_engine,
    submit,
)
from tests.support.tiny_models import write_tiny_model
from tokenmill.runner.graphs import StepGraphs, decode_shape, graph_shapes


@pytest.mark.parametrize("tokens, sequences", [(2048, 2048), (2048, 5), (7, 32), (1, 1), (0, 8)])
def test_a_graph_holds_every_step_up_to_the_limit(tokens, sequences):
    shapes = graph_shapes(tokens, sequences)
    assert len(shapes) == len(set(shapes)) < 70
    for size in range(1, tokens + 1):
        most = min(size, sequences)
        assert any(s.tokens >= size and min(s.decodes, s.chunks) >= most for s in shapes)
        assert any(s.decodes >= most and not s.chunks for s in shapes)


@pytest.mark.gpu
def test_capture_outlives_the_garbage_of_earlier_graphs():
    x, shapes = torch.ones(4, 8, device="cuda"), [decode_shape(4)]
    earlier = [StepGraphs()]
    earlier[0].capture(shapes, lambda shape: x + 1)

    def forward(shape):
        if torch.cuda.is_current_stream_capturing():
            cycle = [earlier.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(10 * gc.get_threshold()[0])]  # enough to start a collection
        return x * 2

    graphs = StepGraphs()
    graphs.capture(shapes, forward)
    x.fill_(3)
    assert graphs.replay(shapes[0]).eq(6).all()


class PaddedWithoutGraphs:
    """Pads steps as graphs do, so that a CPU can test padding."""

    def __init__(self, runner):
        self.replay = runner._forward

    def pad(self, shape):
        fitting = [
            each for each in graph_shapes(128, 32) if (each.chunks > 0) == (shape.chunks > 0)
        ]
        return min(each for each in fitting if each.tokens >= shape.tokens)


@pytest.mark.parametrize("kv_cache_dtype", ["model", "fp8"])
def test_padding_and_unused_pages_reach_nothing(tmp_path, kv_cache_dtype, device):
    """K5: five sequences in steps padded to 8 and to 32. Padding is token 0, here all NaN."""
    folder = write_tiny_model(tmp_path)
    prompts = [[token or 1 for token in prompt] for prompt in random_prompts([3, 9, 2, 4, 1])]
    settings = {"kv_cache_dtype": kv_cache_dtype, "kv_cache_max_tokens": 256}
    with start_engine(folder, device, enforce_eager=True, **settings) as engine:
        want = generate(engine, prompts, 6, logit_bias={0: -100})

    with start_engine(folder, device, **settings) as engine, torch.inference_mode():
        runner = engine._runner
        if device == "cpu":
            runner._graphs = PaddedWithoutGraphs(runner)
        runner.model.embed_tokens.weight[0] = torch.nan
        for kv in runner.cache.layers:
            kv.keys.view(torch.uint8).fill_(0xFF)  # NaN in every format
            kv.values.view(torch.uint8).fill_(0xFF)
        got = generate(engine, prompts, 6, logit_bias={0: -100})
        written = ~runner.cache.layers[0].keys.float().isnan()

    assert [each.tokens for each in got] == [each.tokens for each in want]
    for ours, eager in zip(got, want, strict=True):
        assert ours.logprobs == pytest.approx(eager.logprobs, abs=1e-3)
    assert written[:, 0, :, 0].sum() == sum(len(prompt) + 5 for prompt in prompts)


@pytest.mark.parametrize(
    "settings",
    [{"enforce_eager": True}, {"max_cudagraph_capture_size": 4}, {"async_scheduling": False}],
    ids=str,
)
def test_graphs_and_overlap_can_be_cut_down(tmp_path, settings, device):
    """S3"""
    folder, prompts = write_tiny_model(tmp_path), random_prompts([30, 2, 9, 4, 5, 6])
    with start_engine(folder, device, **settings) as engine:
        answers = drain(engine, [submit(engine, each, 3 + len(each)) for each in prompts])
    reference = load_reference(folder)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy_by_reference(reference, prompt, answer)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    "settings",
    [{}, {"enforce_eager": True, "quantization": "fp8", "kv_cache_dtype": "fp8"}],
    ids=str,
)
def test_after_ready_nothing_compiles_and_no_launch_waits(tmp_path, settings, monkeypatch):
    """S4"""
    import triton

    folder = write_tiny_model(tmp_path, vocab_size=1001, max_position_embeddings=2048)
    limits = {"max_num_seqs": 600, "max_num_batched_tokens": 1000, "max_cudagraph_capture_size": 64}
    sampled = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "logit_bias": {1: 1}}
    penalized = {"repetition_penalty": 1.2, "logprobs": 7, "prompt_logprobs": 3}
    compiled = []
    with start_engine(folder, "cuda", dtype="bfloat16", **limits | settings) as engine:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        forbid_waiting(engine, monkeypatch)
        for count in (1, 2, 9, 16, 17, 33, 65, 129, 513, 600):
            for options in ({"logprobs": None}, sampled, penalized):
                generate(
                    engine, random_prompts([count] + [2] * (count - 1), seed=count), 3, **options
                )
    assert compiled == []


@pytest.mark.gpu
def test_second_start_compiles_nothing(tmp_path):
    """S3"""
    folder, cache = write_tiny_model(tmp_path / "model"), tmp_path / "kernels"

    def start(length):
        settings = f"skip_tokenizer_init=True, max_num_seqs=4, max_model_len={length}"
        subprocess.run(
            [sys.executable, "-c", f"from tokenmill import LLM; LLM({str(folder)!r}, {settings})"],
            env=os.environ | {"TRITON_CACHE_DIR": str(cache)},
            cwd=Path(__file__).parents[2],
            check=True,
        )
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*.cubin")}

    first = start(100)
    assert len(first) > 5
    assert start(200) == first
