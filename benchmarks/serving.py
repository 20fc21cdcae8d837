"""Measure what HTTP costs beside the engine in process, and what structured output costs others.

    PYTHONPATH=src python benchmarks/serving.py --model benchmarks/shapes/llama-3.1-8b-fp8 \\
        --tokenizer DIR_OR_NAME [--json FILE]

The weights are random. Each figure is a median over the repeats, with their range in brackets.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from rows import Result, ResultLog, attempt, run_in_process
from server_process import Server, running_server

from tokenmill.bench import figures
from tokenmill.bench.driver import bench_sampling, run_requests
from tokenmill.bench.figures import Measurement
from tokenmill.bench.saving import check_destination
from tokenmill.bench.serve.client import connect, run_client
from tokenmill.bench.serve.load import Load, LoadRun, run_load
from tokenmill.bench.serve.prompts import random_prompts
from tokenmill.bench.serve.report import SATURATED_CPU, chunk_gaps_ms
from tokenmill.bench.serve.target import Target
from tokenmill.bench.workload import RandomWorkload, Request

if TYPE_CHECKING:
    from tokenmill.llm import LLM

Sample = dict[str, float]  # the figures of one repeat

WAVES = 4  # requests for each slot of the concurrency
FEWEST_REQUESTS = 8
FURTHER_STREAMS = 8
# Too long for any reply to finish, and with short strings, or random weights would stay in one.
RECORD = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "active": {"type": "boolean"},
}
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": RECORD,
        "required": list(RECORD),
        "additionalProperties": False,
    },
}
# What the further streams ask for.
COMPANY: dict[str, dict[str, Any] | None] = {
    "alone": None,
    "beside-plain": {},
    "beside-schema": {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "people", "schema": SCHEMA},
        }
    },
}


@dataclass(frozen=True)
class Experiment:
    model: str
    settings: dict[str, Any]
    input_len: int
    output_len: int
    repeats: int
    timeout: float

    def requests(self, concurrency: int, seed: int = 0) -> list[list[Request]]:
        """Text prompts for a warm-up at full concurrency, then for each repeat."""
        counts = [concurrency, *self.repeats * [max(WAVES * concurrency, FEWEST_REQUESTS)]]
        workload = RandomWorkload(self.input_len, self.output_len, count=None, seed=seed)
        return list(random_prompts(workload, counts, vocab_size=None))


def speed_of(requests: Sequence[Measurement]) -> Sample:
    timing = figures.streaming_metrics(requests)
    return {
        "output_tok_s": figures.performance(requests, 1)["system_output_throughput_tok_s"],
        "ttft_ms": timing["ttft_percentiles"]["p50"],
        "tpot_ms": timing["avg_tpot_ms"] or 0.0,
        "input_len": figures.request_info(requests)["avg_input_length"],
    }


def summarize(samples: Sequence[Sample]) -> Result:
    def spread(name: str, form: str, unit: str) -> str:
        values = [sample[name] for sample in samples]
        return f"{median(values):{form}} {unit} ({min(values):{form}} to {max(values):{form}})"

    medians = {name: median(sample[name] for sample in samples) for name in samples[0]}
    notes = [
        spread("output_tok_s", ",.1f", "tok/s"),
        f"TTFT {spread('ttft_ms', ',.2f', 'ms')}",
        f"TPOT {medians['tpot_ms']:.2f} ms",
        f"{medians['input_len']:.1f} input tokens",
    ]
    return {"summary": "; ".join(notes), **medians, "samples": samples}


def add_line(result: Result, text: str) -> None:
    result["summary"] += f"\n{'':<26}{text}"


# In process. Only the child imports torch, so the client's garbage collections stay short.


def engine_process(experiment: Experiment, concurrencies: list[int], results: Connection) -> None:
    from tokenmill.llm import LLM

    with LLM(experiment.model, **experiment.settings) as llm:
        results.send(attempt("engine/machine", describe_engine, llm))
        for concurrency in concurrencies:
            row = f"engine/{concurrency}"
            results.send(attempt(row, measure_engine, llm, experiment, concurrency))


def describe_engine(llm: LLM) -> Result:
    from tokenmill.bench.report import versions

    frontend, found = llm._frontend, versions()
    result = {"summary": str(frontend.info), "versions": found}
    add_line(result, ", ".join(f"{package} {number}" for package, number in found.items()))
    add_line(result, f"a tokenizer of {frontend.tokenizer.size:,} ids")
    return result


def measure_engine(llm: LLM, experiment: Experiment, concurrency: int) -> Result:
    _, *runs = (
        run_requests(llm._frontend, requests, bench_sampling(), concurrency=concurrency, warmup=0)
        for requests in experiment.requests(concurrency)
    )
    return summarize([speed_of(run.measurements) for run in runs])


# Over HTTP.


@dataclass(frozen=True)
class Streams:
    requests: list[Request]
    concurrency: int
    fields: Mapping[str, Any]


async def run_together(server: Server, groups: Sequence[Streams], timeout: float) -> list[LoadRun]:
    async with connect(Target(server.url), timeout) as client:
        common = {
            "model": await client.first_model(),
            "temperature": 0,
            "ignore_eos": True,
            "cache_salt": secrets.token_hex(16),
        }
        return await asyncio.gather(
            *(
                run_load(
                    client, group.requests, {**common, **group.fields}, Load(group.concurrency)
                )
                for group in groups
            )
        )


def sample_server(server: Server, groups: Sequence[Streams], timeout: float) -> Sample:
    """The figures are those of the first group."""
    started, cpu_before = time.monotonic(), server.cpu_seconds()
    runs = run_client(run_together(server, groups, timeout))
    seconds, cpu_after = time.monotonic() - started, server.cpu_seconds()
    for run in runs:
        if run.failures:
            raise RuntimeError(f"{len(run.failures)} requests failed; one with {run.failures[0]}")
        if any(reply.ended_early or not reply.has_usage for reply in run.replies):
            raise RuntimeError("a reply was shorter than asked for, or had no usage")

    speed, *further = (speed_of([reply.measurement for reply in run.replies]) for run in runs)
    gaps = figures.distribution(chunk_gaps_ms(runs[0].replies) or [0.0])
    return {
        **speed,
        **{f"{name}_cpu": (cpu_after[name] - cpu_before[name]) / seconds for name in cpu_after},
        "client_cpu": runs[0].client_cpu,
        **{f"gap_{name}_ms": gaps[name] for name in ("p50", "p99", "maximum")},
        **({"further_tpot_ms": further[0]["tpot_ms"]} if further else {}),
    }


def summarize_server(samples: Sequence[Sample]) -> Result:
    result = summarize(samples)
    longest = ", ".join(f"{sample['gap_maximum_ms']:.1f}" for sample in samples)
    cpu = ", ".join(f"{name} {result[f'{name}_cpu']:.0%}" for name in ("http", "engine", "client"))
    if result["client_cpu"] > SATURATED_CPU:
        cpu += " (SATURATED)"
    gaps = f"p50 {result['gap_p50_ms']:.1f}, p99 {result['gap_p99_ms']:.1f}, longest {longest}"
    add_line(result, f"CPU: {cpu}; gaps in ms: {gaps}")
    return result


def measure_server(
    server: Server, experiment: Experiment, concurrency: int, log: ResultLog
) -> Result:
    _, *samples = (
        sample_server(server, [Streams(requests, concurrency, {})], experiment.timeout)
        for requests in experiment.requests(concurrency)
    )
    result = summarize_server(samples)
    baseline = f"engine/{concurrency}"
    if rate := log.figure(baseline, "output_tok_s"):
        result["speed_kept"] = result["output_tok_s"] / rate
        result["ttft_added_ms"] = result["ttft_ms"] - log.figure(baseline, "ttft_ms")
        add_line(
            result,
            f"keeps {result['speed_kept']:.1%} of the speed in process, "
            f"and adds {result['ttft_added_ms']:.2f} ms to the first token",
        )
    return result


def measure_company(
    server: Server, experiment: Experiment, concurrency: int, company: str, log: ResultLog
) -> Result:
    """Both groups send as many waves of equal requests, so they start and end together."""
    fields = COMPANY[company]
    further = experiment.requests(FURTHER_STREAMS, seed=1)
    samples = []
    for plain, others in zip(experiment.requests(concurrency), further, strict=True):
        groups = [Streams(plain, concurrency, {})]
        if fields is not None:
            groups.append(Streams(others, FURTHER_STREAMS, fields))
        samples.append(sample_server(server, groups, experiment.timeout))
    result = summarize_server(samples[1:])

    notes = []
    for earlier in COMPANY:
        if rate := log.figure(f"structured/{earlier}", "output_tok_s"):
            share = result[f"share_of_{earlier}"] = result["output_tok_s"] / rate
            notes.append(f"{share:.1%} of {earlier}")
    if fields is not None:
        notes.append(f"the further {FURTHER_STREAMS} have TPOT {result['further_tpot_ms']:.2f} ms")
        add_line(result, "; ".join(notes))
    return result


def run_server(experiment: Experiment, options: argparse.Namespace, log: ResultLog) -> None:
    with ExitStack() as stack:
        started = time.monotonic()
        try:
            server = stack.enter_context(
                running_server(experiment.model, experiment.settings, experiment.timeout)
            )
        except (RuntimeError, TimeoutError) as error:
            log.record({"row": "server/ready", "error": str(error)})
            return
        log.record({"row": "server/ready", "summary": f"in {time.monotonic() - started:.1f} s"})
        for concurrency in options.concurrency if "server" in options.parts else ():
            row = f"server/{concurrency}"
            log.record(attempt(row, measure_server, server, experiment, concurrency, log))
        for company in COMPANY if "structured" in options.parts else ():
            arguments = (server, experiment, options.plain_streams, company, log)
            log.record(attempt(f"structured/{company}", measure_company, *arguments))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    parts = ["engine", "server", "structured"]
    add("--model", required=True, help="a folder with a config.json, or a name on the Hub")
    add("--tokenizer", help="for both sides, as its size limits the ids that can be sampled")
    add("--json", type=Path, metavar="FILE", help="also save every figure here")
    add("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    add("--concurrency", nargs="+", type=int, default=[1, 256], metavar="N", help="default: 1 256")
    add("--plain-streams", type=int, default=64, metavar="N", help="beside the structured ones")
    add("--input-len", type=int, default=128, metavar="N", help="in words, each usually a token")
    add("--output-len", type=int, default=128, metavar="N")
    add("--repeats", type=int, default=3, metavar="N")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="extra engine settings")
    add("--timeout", type=float, default=90, help="seconds to wait for a start, row or request")
    return parser


def main() -> int:
    options = make_parser().parse_args()
    if options.json:
        check_destination(options.json, inputs=[])
    settings = {"load_format": "dummy", "generation_config": "none"} | options.settings
    if options.tokenizer:
        settings["tokenizer"] = options.tokenizer
    experiment = Experiment(
        options.model,
        settings,
        options.input_len,
        options.output_len,
        options.repeats,
        options.timeout,
    )
    log = ResultLog(options.json)
    if "engine" in options.parts:
        rows = [f"engine/{name}" for name in ("machine", *options.concurrency)]
        arguments = (experiment, options.concurrency)
        run_in_process(engine_process, arguments, rows, options.timeout, log.record)
    if {"server", "structured"} & set(options.parts):
        run_server(experiment, options, log)
    return log.exit_code()


if __name__ == "__main__":
    sys.exit(main())
