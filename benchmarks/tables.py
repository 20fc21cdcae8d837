"""The models and workloads whose speed `run.py` measures, each pair under a row's name."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tokenmill.bench.driver import bench_sampling
from tokenmill.bench.workload import Request, random_requests
from tokenmill.config.sampling import SamplingParams

SHAPES = Path(__file__).parent / "shapes"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
READY = "ready"  # the row that times a model's start
RANDOM = {"load_format": "dummy", "skip_tokenizer_init": True}
GREEDY = bench_sampling()
FRONTIER = (1, 4, 16, 64, 256, 1024)  # requests at once
# Each row's `quantization_config`, as published checkpoints of its kind have it.
OTHER_FORMATS = {
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_scheme": "FP8"},
    "int4": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
}


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: list[tuple[int, int]]  # of each request's input and output
    concurrency: int | None = None  # None: all at once
    on_request: bool = False  # left out unless a pattern selects it
    sampling: SamplingParams = GREEDY

    def requests(self, vocab_size: int) -> list[Request]:
        return random_requests(self.lengths, vocab_size, seed=0)


@dataclass(frozen=True)
class Model:
    name: str
    source: str
    settings: dict[str, Any]
    workloads: list[Workload]
    time_start: bool = False


@dataclass(frozen=True)
class Table:
    engines: list[Model]
    baseline: Model  # run by transformers


def gpu_table(shapes: Path) -> Table:
    bf16, fp8 = str(shapes / "llama-3.1-8b"), str(shapes / "llama-3.1-8b-fp8")
    short = [(128, 128)]
    alone = Workload("batch-1", 3 * short, concurrency=1)
    prefill = Workload("prefill", 10 * [(2048, 2)], concurrency=1)
    crowds = {n: Workload(f"{n}-at-once", 2 * n * short, concurrency=n) for n in FRONTIER[1:]}
    crowd, many = crowds.pop(64), Workload("1000-requests", 1000 * short)
    to_the_full = [alone, crowd, prefill, Workload("4000-requests", 4000 * short)]
    closer_look = [
        *crowds.values(),
        replace(crowds[256], name="256-top-p", sampling=bench_sampling(0.8, 0.95)),
        many,
    ]
    fp8_workloads = [alone, crowd, prefill, *(replace(w, on_request=True) for w in closer_look)]
    baseline_workloads = [replace(alone, lengths=short), Workload("batch-512", 512 * short)]
    qwen3, scout = str(shapes / "qwen3-30b-a3b"), str(shapes / "llama-4-scout")
    extras = [replace(each, on_request=True) for each in (alone, crowd, prefill, many)]

    def stored_as(name: str) -> dict[str, Any]:
        return RANDOM | {"hf_overrides": {"quantization_config": OTHER_FORMATS[name]}}

    return Table(
        engines=[
            Model("bf16", bf16, RANDOM, [alone, crowd, prefill, many], True),
            Model("fp8", fp8, RANDOM, fp8_workloads, True),
            *(
                Model(name, bf16, stored_as(name), [alone, crowd, prefill, many], True)
                for name in OTHER_FORMATS
            ),
            Model(
                "autodeploy-fp8", fp8, RANDOM | {"model_impl": "autodeploy"}, [alone, many], True
            ),
            Model("mixtral-fp8", str(shapes / "mixtral-8x7b-fp8"), RANDOM, to_the_full),
            Model("qwen3-moe-fp8", f"{qwen3}-fp8", RANDOM, to_the_full),
            Model("qwen3-moe-bf16", qwen3, RANDOM, extras),
            *(Model(f"qwen3-moe-{name}", qwen3, stored_as(name), extras) for name in OTHER_FORMATS),
            Model("scout-fp8", f"{scout}-fp8", RANDOM, extras),  # which takes an H200
            Model("scout-nvfp4", scout, stored_as("nvfp4"), extras),
        ],
        baseline=Model("transformers", bf16, RANDOM | {"dtype": "bfloat16"}, baseline_workloads),
    )


def cpu_table() -> Table:
    settings = {"dtype": "float32", "skip_tokenizer_init": True}
    draw = random.Random(0).randint
    workloads = [
        Workload("alone", 3 * [(64, 64)], concurrency=1),
        Workload("32-mixed", [(draw(16, 256), draw(16, 128)) for _ in range(32)]),
    ]
    return Table(
        engines=[Model("float32", SMOLLM, settings, workloads)],
        baseline=Model("transformers", SMOLLM, settings, workloads),
    )


def row_names(model: Model) -> list[str]:
    names = [READY] * model.time_start + [workload.name for workload in model.workloads]
    return [f"{model.name}/{name}" for name in names]


def matches(row: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(row, pattern) for pattern in patterns)


def select(model: Model, patterns: Sequence[str], max_requests: int | None) -> Model:
    def wanted(name: str, by_default: bool) -> bool:
        return matches(f"{model.name}/{name}", patterns) if patterns else by_default

    return replace(
        model,
        workloads=[
            replace(workload, lengths=workload.lengths[:max_requests])
            for workload in model.workloads
            if wanted(workload.name, not workload.on_request)
        ],
        time_start=model.time_start and wanted(READY, True),
    )
