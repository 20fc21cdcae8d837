"""A server's report as plain text: one run in full, or a sweep as a table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tokenmill.bench.text import (
    DISTRIBUTIONS,
    PERFORMANCE_LABELS,
    REQUEST_LABELS,
    distribution_sections,
    join_sections,
    labelled,
    line,
)

Run = Mapping[str, Any]

_DISTRIBUTIONS = DISTRIBUTIONS | {"chunk_gap_percentiles": ("GAP", "Gap between chunks (ms)")}
# Heading: the keys that lead to the value, and its format.
_COLUMNS = {
    "Requests": ("load.num_sent", "d"),
    "Failed": ("load.num_failed", "d"),
    "Total tok/s": ("performance.system_output_throughput_tok_s", ",.1f"),
    "User tok/s": ("streaming_metrics.token_output_speed_tok_s", ",.1f"),
    "TTFT p50": ("streaming_metrics.ttft_percentiles.p50", ",.1f"),
    "TTFT p99": ("streaming_metrics.ttft_percentiles.p99", ",.1f"),
    "TPOT p50": ("streaming_metrics.tpot_percentiles.p50", ",.2f"),
    "TPOT p99": ("streaming_metrics.tpot_percentiles.p99", ",.2f"),
    "Gap p99": ("streaming_metrics.chunk_gap_percentiles.p99", ",.1f"),
    "Cached": ("kv_cache.prefix_hit_rate", ".1%"),
}


def format_report(report: Mapping[str, Any]) -> str:
    server, runs = report["server"], report["runs"]
    about = labelled(server, {"url": "URL", "model": "Model", "prompts": "Prompts"})
    if len(runs) == 1:
        sections = _run_sections(runs[0], about)
    else:
        sections = {"Server": about, "Sweep (times in ms)": _table(runs)}
    sections["Failed requests, left out of the figures"] = _notes(runs, _failure_lines)
    sections["Warnings"] = _notes(runs, lambda run: run["warnings"])
    return join_sections({title: lines for title, lines in sections.items() if lines})


def concurrency_of(run: Run) -> str:
    return str(run["load"]["concurrency"] or "unlimited")


def _run_sections(run: Run, about: list[str]) -> dict[str, list[str]]:
    load = [
        line("Concurrency", concurrency_of(run)),
        line("Request rate (req/sec)", run["load"]["request_rate"] or "unlimited"),
        line("Requests sent", run["load"]["num_sent"]),
        line("Requests failed", run["load"]["num_failed"]),
        line("Client CPU (of one core)", _cell(run, "load.client_cpu", ".0%")),
    ]
    if "performance" not in run:
        return {"Server": about, "Load": load}
    figures = run["performance"] | run["streaming_metrics"]
    hit_rate = line("Prefix cache hit rate", _cell(run, *_COLUMNS["Cached"]))
    return {
        **distribution_sections(figures, _DISTRIBUTIONS),
        "Server": about,
        "Load": load,
        "Requests": [*labelled(run["request_info"], REQUEST_LABELS), hit_rate],
        "Performance": labelled(figures, PERFORMANCE_LABELS),
    }


def _table(runs: Sequence[Run]) -> list[str]:
    rows = [["Concurrency", *_COLUMNS]]
    rows += [[concurrency_of(run), *(_cell(run, *c) for c in _COLUMNS.values())] for run in runs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _cell(run: Run, keys: str, form: str) -> str:
    value: Any = run
    for key in keys.split("."):
        value = value and value.get(key)
    return "n/a" if value is None else format(value, form)


def _failure_lines(run: Run) -> Iterator[str]:
    for failure in run["failures"]:
        example = f" ({failure['example']})" if failure["example"] else ""
        yield f"{failure['count']} x {failure['cause']}{example}"


def _notes(runs: Sequence[Run], notes_of: Callable[[Run], Iterator[str]]) -> list[str]:
    return [
        f"At concurrency {concurrency_of(run)}: {note}" if len(runs) > 1 else note
        for run in runs
        for note in notes_of(run)
    ]
