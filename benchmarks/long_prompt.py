"""Long prompts on DeepSeek-V3's widths, with NVFP4 weights and an FP8 cache, while others decode.

    PYTHONPATH=src python benchmarks/long_prompt.py [--json FILE]

With a GPU this runs three layers of random weights; without one, a toy of the same structure.
Working memory is the peak of what torch has handed out, less what it had before the prompt came:
the weights, the cache and the engine's lasting state.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tokenmill.bench.driver import bench_sampling
from tokenmill.bench.workload import random_requests
from tokenmill.checkpoint.config import load_config
from tokenmill.config.settings import Settings
from tokenmill.engine.core import Engine
from tokenmill.scheduler.sequence import SequenceSpec

# The widths are the defaults of transformers' class.
V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 163_840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10_000.0,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "kv_cache_scheme": "FP8",
        "ignore": ["lm_head", "*.mlp.gate"],
    },
}
TOY_WIDTHS = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
DECODER_PROMPT = 128
DECODER_TOKENS = 1024  # more than any of them makes before it is ended


@dataclass(frozen=True)
class Setup:
    config: dict[str, Any]
    chunk: int  # the prompts are two and eight times as long
    decoders: int
    repeats: int


@dataclass(frozen=True)
class Prefill:
    prompt_tokens: int
    step_tokens: int
    seconds: float  # to its first token
    working_bytes: int | None  # on a GPU
    tokens_decoded_meanwhile: int


class Traffic:
    """Steps an engine on this thread, so that nothing else allocates."""

    def __init__(self, engine: Engine, decoders: int) -> None:
        self._engine, self._decoders = engine, decoders
        self._ids = count()
        self._on_gpu = engine.info.device.startswith("cuda")

    def prefill(self, length: int) -> Prefill:
        others = {self._add(DECODER_PROMPT, DECODER_TOKENS) for _ in range(self._decoders)}
        silent = set(others)
        while silent:
            silent.difference_update(self._step())
        resting = 0
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            resting = torch.cuda.memory_allocated()

        own = self._add(length, 1)
        started = time.perf_counter()
        self._step()  # reports the step before the prompt's first
        reported: list[int] = []
        while own not in reported:
            reported += self._step()
        seconds = time.perf_counter() - started
        working = torch.cuda.max_memory_allocated() - resting if self._on_gpu else None

        for each in others:
            self._engine.abort(each)
        while self._engine.has_work:
            self._step()
        step_tokens = self._engine.info.max_num_batched_tokens
        return Prefill(length, step_tokens, seconds, working, len(reported) - 1)

    def _add(self, length: int, new_tokens: int) -> int:
        number = next(self._ids)
        (request,) = random_requests([(length, new_tokens)], self._engine.info.vocab_size, number)
        spec = SequenceSpec(number, request.prompt, bench_sampling(), new_tokens, 0, frozenset())
        self._engine.add(spec)
        return number

    def _step(self) -> list[int]:
        return [token.sequence_id for token in self._engine.step().tokens]


def measure(folder: Path, setup: Setup, step_tokens: int, lengths: list[int]) -> Iterator[Prefill]:
    """One engine. For each length, the run of median time."""
    settings = Settings(
        load_format="dummy",
        max_num_batched_tokens=step_tokens,
        max_num_seqs=setup.decoders + 1,
        max_model_len=max(*lengths, DECODER_PROMPT + DECODER_TOKENS) + 1,
        enable_prefix_caching=False,
    )
    config = load_config(folder, overrides=None, trust_remote_code=False)
    with closing(Engine(folder, config, settings)) as engine:
        print(engine.info, flush=True)
        traffic = Traffic(engine, setup.decoders)
        for length in lengths:
            runs = [traffic.prefill(length) for _ in range(setup.repeats)]
            median = statistics.median_low(run.seconds for run in runs)
            run = next(run for run in runs if run.seconds == median)
            print(describe(run), flush=True)
            yield run


def describe(run: Prefill) -> str:
    memory = "" if run.working_bytes is None else f", {run.working_bytes / 2**30:.2f} GiB working"
    return (
        f"{run.prompt_tokens} tokens in steps of {run.step_tokens}: {run.seconds:.3f} s{memory}, "
        f"{run.tokens_decoded_meanwhile} tokens decoded meanwhile"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--toy", action="store_true", help="run the toy even on a GPU")
    arguments = parser.parse_args()
    if torch.cuda.is_available() and not arguments.toy:
        setup = Setup(V3, chunk=8192, decoders=32, repeats=3)
    else:
        setup = Setup(V3 | TOY_WIDTHS, chunk=256, decoders=2, repeats=1)

    lengths = [2 * setup.chunk, 8 * setup.chunk]
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(setup.config))
        short, long = measure(folder, setup, setup.chunk, lengths)
        (whole,) = measure(folder, setup, lengths[0] + setup.decoders, lengths[:1])

    print(f"Chunks take {short.seconds / whole.seconds:.2f}x the time of one pass")
    if short.working_bytes and long.working_bytes:
        ratio = long.working_bytes / short.working_bytes
        print(f"The longer prompt takes {ratio:.2f}x the working memory")
    if arguments.json:
        arguments.json.write_text(
            json.dumps([asdict(run) for run in (short, long, whole)], indent=2)
        )


if __name__ == "__main__":
    main()
