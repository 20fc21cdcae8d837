"""The figures of one run against a server, under the keys that the other benchmarks use."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tokenmill.bench import figures
from tokenmill.bench.serve.load import LoadRun
from tokenmill.bench.serve.stream import Failure, Reply

SATURATED_CPU = 0.8  # as a mean over a run; the busy moments are then at the limit


def describe_run(run: LoadRun, image_len: int = 0) -> dict[str, Any]:
    """Without figures if every request failed. Each prompt has `image_len` tokens of images."""
    load = run.load
    return {
        "load": {
            "concurrency": load.concurrency,
            "request_rate": load.rate if math.isfinite(load.rate) else None,
            "num_sent": len(run.replies) + len(run.failures),
            "num_failed": len(run.failures),
            "client_cpu": run.client_cpu,
        },
        "failures": _count_by_cause(run.failures),
        "warnings": list(_warnings(run)),
        **(_figures(run.replies, image_len) if run.replies else {}),
    }


def chunk_gaps_ms(replies: Sequence[Reply]) -> list[float]:
    return [1e3 * (end - start) for reply in replies for start, end in pairwise(reply.chunk_times)]


def _figures(replies: Sequence[Reply], image_len: int) -> dict[str, Any]:
    requests = [replace(reply.measurement, image_len=image_len) for reply in replies]
    performance = figures.performance(requests, num_devices=1)
    del performance["output_throughput_per_gpu_tok_s"]  # a server does not say how many it has
    hit_rate = None
    if any(reply.has_cached_len for reply in replies):  # some servers leave out a zero
        hit_rate = sum(r.cached_len for r in requests) / sum(r.input_len for r in requests)
    return {
        "request_info": figures.request_info(requests),
        "performance": performance,
        "streaming_metrics": figures.streaming_metrics(requests)
        | {"chunk_gap_percentiles": figures.distribution(chunk_gaps_ms(replies))},
        "dataset": figures.length_stats(requests),
        "kv_cache": {"prefix_hit_rate": hit_rate},
    }


def _count_by_cause(failures: Sequence[Failure]) -> list[dict[str, Any]]:
    first_details = {failure.cause: failure.detail for failure in reversed(failures)}
    return [
        {"cause": cause, "count": count, "example": first_details[cause]}
        for cause, count in Counter(failure.cause for failure in failures).most_common()
    ]


def _warnings(run: LoadRun) -> Iterator[str]:
    total = len(run.replies)
    if count := sum(not reply.has_usage for reply in run.replies):
        yield (
            f"{count} of {total} replies had no usage, so their output tokens are counted as "
            "chunks, and their text prompts as words"
        )
    if count := sum(reply.ended_early for reply in run.replies):
        yield f"{count} of {total} replies were shorter than asked for"
    if run.replies and run.client_cpu > SATURATED_CPU:
        yield (
            f"the client used {run.client_cpu:.0%} of a core, "
            "so these figures may show its limit and not the server's"
        )
