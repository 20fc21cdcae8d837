"""Where a GPU's time goes in some workloads, by kind of kernel.

    PYTHONPATH=src python benchmarks/breakdown.py [MODEL] [--kernels N] [--json FILE]

Kernels overlap, as each starts while the one before it drains. So each is charged only the time by
which it ends later than all before it.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rows import Result, ResultLog, attempt
from tables import RANDOM, SHAPES, Workload
from torch.profiler import ProfilerActivity, profile

from tokenmill.bench.driver import run_requests
from tokenmill.llm import LLM

IDLE = "idle"
KINDS = {
    "matmuls": "matmul|tiled|gemm|nvjet|cutlass|grouped|four_bit",
    "attention": "attention|prefill",
}
WORKLOADS = [
    Workload("batch-1", [(128, 128)], concurrency=1),
    Workload("short", 2048 * [(128, 128)]),
    Workload("long-input", 64 * [(2048, 128)]),
]


def charge(kernels: Iterable[tuple[int, int, str]]) -> Counter[str]:
    """From each one's start, end and name: the time by name."""
    times: Counter[str] = Counter()
    reached = None
    for start, end, name in sorted(kernels):
        reached = start if reached is None else reached
        times[IDLE] += max(start - reached, 0)
        times[name] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return times


def kind_of(name: str) -> str:
    found = (kind for kind, pattern in KINDS.items() if re.search(pattern, name))
    return IDLE if name == IDLE else next(found, "other kernels")


def measure(llm: LLM, workload: Workload, most_kernels: int = 0) -> Result:
    frontend = llm._frontend
    requests = workload.requests(frontend.info.vocab_size)
    frontend.reset_prefix_cache()
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        run_requests(
            frontend, requests, workload.sampling, concurrency=workload.concurrency, warmup=0
        )
    assert recording.profiler and recording.profiler.kineto_results
    events = recording.profiler.kineto_results.events()
    on_device = (each for each in events if each.device_type().name == "CUDA")
    times = charge((each.start_ns(), each.end_ns(), each.name()) for each in on_device)
    by_kind: Counter[str] = Counter()
    for name, time in times.items():
        by_kind[kind_of(name)] += time
    shares = {kind: time / times.total() for kind, time in by_kind.most_common()}
    lines = [
        f"{times.total() / 1e9:.3f} s: " + ", ".join(f"{k} {s:.1%}" for k, s in shares.items())
    ]
    lines += [
        f"{t / times.total():8.2%} {name[:110]}" for name, t in times.most_common(most_kernels)
    ]
    return {"summary": "\n".join(lines), "shares": shares}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", default=str(SHAPES / "llama-3.1-8b-fp8"), help="a shape")
    add("--kernels", type=int, default=0, metavar="N", help="also list the N that take longest")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="extra engine settings")
    add("--json", type=Path, metavar="FILE", help="also save every figure here")
    options = parser.parse_args()
    log = ResultLog(options.json)
    with LLM(options.model, **RANDOM | {"device": "cuda"} | options.settings) as llm:
        for workload in WORKLOADS:
            log.record(attempt(workload.name, measure, llm, workload, options.kernels))
    return log.exit_code()


if __name__ == "__main__":
    sys.exit(main())
