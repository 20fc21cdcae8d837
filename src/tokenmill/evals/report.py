"""lm-eval's results as plain records, and as a table."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

Record = dict[str, Any]

_ACCURACIES = ("acc", "acc_norm", "exact_match")


def scores_of(results: Mapping[str, Any]) -> list[Record]:
    """One for each task or group, metric and filter. A group comes before its members."""
    members = results.get("group_subtasks", {})
    inner = {name for names in members.values() for name in names}

    def shots(name: str) -> set[int]:
        if members.get(name):
            return set().union(*map(shots, members[name]))
        return {results["n-shot"].get(name, 0)}

    def walk(name: str, group: str | None) -> Iterator[Record]:
        figures = results["results"].get(name, {})
        own = [_score(figures, key) for key in figures if "," in key and "_stderr," not in key]
        counts = shots(name)
        about = {
            "task": name,
            "group": group,
            "is_group": bool(members.get(name)),
            "num_fewshot": counts.pop() if len(counts) == 1 else None,
        }
        yield from (about | score for score in own)
        for member in members.get(name, ()):
            yield from walk(member, name if own else group)

    return [each for name in results["results"] if name not in inner for each in walk(name, None)]


def _score(figures: Mapping[str, Any], key: str) -> Record:
    metric, _, filter_name = key.partition(",")
    value, error = _number(figures[key]), _number(figures.get(f"{metric}_stderr,{filter_name}"))
    count = figures.get("sample_count", {}).get(key, figures["sample_len"])
    # lm-eval pools its subjects' errors, and has none if any subject has only one question.
    if error is None and metric in _ACCURACIES and count > 1 and value is not None and value <= 1:
        error = math.sqrt(value * (1 - value) / (count - 1))
    return {
        "metric": metric,
        "filter": None if filter_name == "none" else filter_name,
        "value": value,
        "stderr": error,
        "count": count,
    }


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def items_of(results: Mapping[str, Any]) -> list[Record]:
    """One for each question and filter."""
    return [
        {
            "task": task,
            "index": sample["doc_id"],
            "filter": None if sample["filter"] == "none" else sample["filter"],
            "requests": sample["arguments"],
            "responses": sample["resps"],
            "answers": sample["filtered_resps"],
            "target": sample["target"],
            "scores": {metric: sample[metric] for metric in sample["metrics"]},
        }
        for task, samples in results["samples"].items()
        for sample in samples
    ]


def format_scores(scores: Sequence[Record]) -> str:
    """Tasks that a group sums up are left out."""
    rows = [("Task", "Metric", "Shots", "Score", "Std. error", "Count")]
    for score in scores:
        if score["is_group"] or score["group"] is None:
            rows.append(
                (
                    ("  " if score["group"] else "") + score["task"],
                    score["metric"] + (f" ({score['filter']})" if score["filter"] else ""),
                    "-" if score["num_fewshot"] is None else str(score["num_fewshot"]),
                    _figure(score, "value"),
                    _figure(score, "stderr"),
                    f"{score['count']:,}",
                )
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map("{:{}{}}".format, row, "<<>>>>", widths)) for row in rows)


def _figure(score: Record, key: str) -> str:
    if score[key] is None:
        return "-"
    is_share = score["metric"] in _ACCURACIES and score["value"] <= 1  # a few tasks count to 100
    return f"{score[key]:.2%}" if is_share else f"{score[key]:.4f}"
