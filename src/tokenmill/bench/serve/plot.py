"""Draw what each user gets against what the server gives in all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenmill.bench.serve.text import concurrency_of
from tokenmill.errors import FileError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw(report: Mapping[str, Any]) -> Figure:
    from matplotlib.figure import Figure  # not pyplot, which looks for a display

    runs = [r for r in report["runs"] if r.get("streaming_metrics", {}).get("avg_tpot_ms")]
    if not runs:
        raise FileError("nothing to plot: no reply came in more than one chunk")
    runs.sort(key=lambda run: run["load"]["concurrency"] or float("inf"))
    totals = [run["performance"]["system_output_throughput_tok_s"] for run in runs]
    per_user = [run["streaming_metrics"]["token_output_speed_tok_s"] for run in runs]

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot()
    axes.plot(totals, per_user, marker="o")
    for run, point in zip(runs, zip(totals, per_user, strict=True), strict=True):
        failed = run["load"]["num_failed"]
        label = concurrency_of(run) + (f" ({failed} failed)" if failed else "")
        axes.annotate(label, point, xytext=(5, 5), textcoords="offset points")
    axes.set_title(f"{report['server']['model']}, by concurrency", parse_math=False, wrap=True)
    axes.set(xlabel="Total output tokens/s", xlim=(0, 1.15 * max(totals)))
    axes.set(ylabel="Output tokens/s per user", ylim=(0, 1.15 * max(per_user)))
    axes.grid(alpha=0.3)
    return figure
