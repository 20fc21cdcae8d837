"""Measure the headline figures, beside transformers and this machine's ceilings.

    PYTHONPATH=src python benchmarks/run.py [ROW ...] [--json FILE]

With a GPU this runs the shapes of Llama-3.1-8B, Mixtral-8x7B and Qwen3-30B-A3B on random weights;
without one, SmolLM2 in float32.
"""

from __future__ import annotations

import argparse
import functools
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from rows import Result, ResultLog, attempt, run_in_process
from tables import READY, SHAPES, Model, Workload, cpu_table, gpu_table, matches, row_names, select

from tokenmill.bench.ceilings import measure_ceilings
from tokenmill.bench.driver import run_requests
from tokenmill.bench.floor import Ceilings
from tokenmill.bench.report import Startup, build_report, bytes_in_use, memory_use, versions
from tokenmill.bench.text import format_memory
from tokenmill.llm import LLM


@dataclass(frozen=True)
class Job:
    model: Model
    ceilings: Ceilings
    start_row: str | None  # the name under which to report the start, if it is wanted
    kernel_cache: str | None  # None: the usual one
    others_bytes: int  # of the GPU, in use before this process starts
    verbose: bool

    def rows(self) -> list[str]:
        workloads = [f"{self.model.name}/{workload.name}" for workload in self.model.workloads]
        return [self.start_row, *workloads] if self.start_row else workloads


def run_job(job: Job, timeout: float, record: Callable[[Result], None]) -> None:
    run_in_process(engine_process, (job, time.monotonic()), job.rows(), timeout, record)


def engine_process(job: Job, spawned: float, results: Connection) -> None:
    if job.kernel_cache:
        os.environ["TRITON_CACHE_DIR"] = job.kernel_cache
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO if job.verbose else logging.WARNING)
    model = job.model
    with LLM(model.source, **model.settings) as llm:
        startup = Startup(time.monotonic() - spawned, dict(llm._frontend.timer.phases))
        if job.start_row:
            results.send(attempt(job.start_row, describe_start, llm, startup, job))
        for workload in model.workloads:
            row = f"{model.name}/{workload.name}"
            results.send(attempt(row, measure_engine, llm, workload, startup, job))


def describe_start(llm: LLM, startup: Startup, job: Job) -> Result:
    weights = startup.phases_s["weights"]
    phases = {
        "Python and torch": startup.total_s - sum(startup.phases_s.values())
    } | startup.phases_s
    memory = memory_use(llm._frontend.info, job.others_bytes)
    parts = ", ".join(f"{name} {seconds:.1f}" for name, seconds in phases.items() if seconds > 0.05)
    summary = f"{startup.total_s - weights:9.1f} s, and {weights:.1f} s for weights ({parts})"
    return {"summary": summary, "startup": asdict(startup), "memory": memory}


def measure_engine(llm: LLM, workload: Workload, startup: Startup, job: Job) -> Result:
    info = llm._frontend.info
    run = run_requests(
        llm._frontend,
        workload.requests(info.vocab_size),
        workload.sampling,
        concurrency=workload.concurrency,
        warmup=1,
    )
    memory = memory_use(info, job.others_bytes)
    report = build_report(
        job.model.source, info, run, startup=startup, memory=memory, ceilings=job.ceilings
    )
    rate = report["performance"]["system_output_throughput_tok_s"]
    notes = [f"{rate:9,.1f} tok/s"]
    if share := report["limit"]["share"]:
        notes.append(f"{share:.0%} of the limit")
    if even := report["limit"].get("share_with_even_routing"):
        notes[-1] += f" ({even:.0%} with even routing)"
    if workload.concurrency == 1:
        timing = report["streaming_metrics"]
        notes.append(f"TTFT {timing['avg_ttft_ms']:.1f} ms, TPOT {timing['avg_tpot_ms']:.2f} ms")
    if run.preemptions:
        notes.append(f"{run.preemptions} preemptions")
    if memory["peak_bytes"]:
        notes.append(f"peak {format_memory(memory)}")
    return {"summary": "; ".join(notes), "output_tok_s": rate, "report": report}


def run_engine(
    model: Model, ceilings: Ceilings, options: argparse.Namespace, record: Callable[[Result], None]
) -> None:
    model = replace(model, settings=model.settings | options.settings)
    device = torch.device(model.settings["device"])
    job = Job(
        model,
        ceilings,
        start_row=None,
        kernel_cache=None,
        others_bytes=bytes_in_use(device) if device.type == "cuda" else 0,
        verbose=options.verbose,
    )
    if model.time_start:
        with tempfile.TemporaryDirectory(prefix="tokenmill-kernels-") as cache:
            row = f"{model.name}/{READY}"
            cold = replace(job, start_row=f"{row}, empty cache", kernel_cache=cache)
            run_job(cold, options.timeout, record)
            warm = replace(cold, start_row=f"{row}, full cache", model=replace(model, workloads=[]))
            run_job(warm, options.timeout, record)
    elif model.workloads:
        run_job(job, options.timeout, record)


def run_baseline(model: Model, device: torch.device, log: ResultLog, rival: str) -> None:
    import transformers_baseline  # not at the top, where it would slow the engines' start

    load = functools.cache(transformers_baseline.load)

    def measure(workload: Workload) -> Result:
        module = load(
            model.source,
            dtype=model.settings["dtype"],
            device=device,
            random_weights=model.settings.get("load_format") == "dummy",
        )
        requests = workload.requests(module.config.vocab_size)
        batch_size = workload.concurrency or len(requests)
        rate = transformers_baseline.output_rate(module, requests, batch_size)
        summary = f"{rate:9,.1f} tok/s"
        if ours := log.figure(f"{rival}/{workload.name}", "output_tok_s"):
            summary += f"; tokenmill is {ours / rate:.2f} times as fast"
        return {"summary": summary, "output_tok_s": rate}

    for workload in model.workloads:
        log.record(attempt(f"{model.name}/{workload.name}", measure, workload))


def describe_machine(device: torch.device) -> Result:
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    found = versions()
    summary = f"{name}; {', '.join(f'{package} {number}' for package, number in found.items())}"
    return {"row": "machine", "summary": summary, "name": name, "versions": found}


def describe_ceilings(ceilings: Ceilings) -> Result:
    matmuls = [f"{name} {rate / 1e12:,.2f} TFLOP/s" for name, rate in ceilings.matmul.items()]
    summary = "; ".join([f"read {ceilings.read / 1e9:,.0f} GB/s", *matmuls])
    return {"row": "ceilings", "summary": summary, **asdict(ceilings)}


def make_parser(default_table: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="names or patterns, such as 'fp8/*' or '*/batch-1'")
    add("--list", action="store_true", help="print the rows' names and stop")
    add("--json", type=Path, metavar="FILE", help="also save every figure here")
    add("--table", choices=["gpu", "cpu"], default=default_table, help="default: %(default)s")
    add("--shapes", type=Path, default=SHAPES, metavar="FOLDER", help="the GPU table's models")
    add("--max-requests", type=int, metavar="N", help="shorten each row, for a quick trial")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="extra engine settings")
    add("--timeout", type=float, default=240, help="seconds to wait for an engine's next row")
    add("--verbose", action="store_true", help="show the engines' logs")
    return parser


def main() -> int:
    has_gpu = torch.cuda.is_available()
    parser = make_parser("gpu" if has_gpu else "cpu")
    options = parser.parse_args()
    table = gpu_table(options.shapes) if options.table == "gpu" else cpu_table()
    names = [row for model in (*table.engines, table.baseline) for row in row_names(model)]
    if options.list:
        print("\n".join(names))
        return 0
    for pattern in options.rows:
        if not any(matches(row, [pattern]) for row in names):
            parser.error(f"no row matches {pattern!r}; the rows are {', '.join(names)}")

    device = torch.device("cuda" if has_gpu and options.table == "gpu" else "cpu")
    options.settings.setdefault("device", device.type)
    formats = ["bfloat16", "fp8"] * (options.table == "gpu") + ["float32"] * (device.type == "cpu")
    log = ResultLog(options.json)
    log.record(describe_machine(device))
    ceilings = measure_ceilings(device, formats)
    log.record(describe_ceilings(ceilings))

    for model in table.engines:
        run_engine(select(model, options.rows, options.max_requests), ceilings, options, log.record)
    baseline = select(table.baseline, options.rows, options.max_requests)
    if baseline.workloads:
        run_baseline(baseline, device, log, rival=table.engines[0].name)
    return log.exit_code()


if __name__ == "__main__":
    sys.exit(main())
