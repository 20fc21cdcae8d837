"""The flags that every `tokenmill bench` command has, and what they mean."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.bench.workload import RandomWorkload, Request, read_dataset
from tokenmill.errors import SettingsError

DEFAULT_LENGTH = 128
ALL_AT_ONCE = -1


def workload_flag(help: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Workload", **options)


InputLen = Annotated[
    int | None,
    workload_flag(
        f"Tokens in each random prompt. Default: {DEFAULT_LENGTH}.",
        "--input-len",
        "--random-input-len",
        min=1,
    ),
]
OutputLen = Annotated[
    int | None,
    workload_flag(
        f"Tokens to generate for each. Default: {DEFAULT_LENGTH}.",
        "--output-len",
        "--random-output-len",
        min=1,
    ),
]
Dataset = Annotated[
    Path | None, workload_flag("Requests in trtllm-bench's JSONL, instead of random ones.")
]
Warmup = Annotated[int, workload_flag("Requests to run before timing.", min=0)]
Temperature = Annotated[
    float | None, workload_flag("Default: greedy, or 1 with --top-p or --top-k.")
]
TopP = Annotated[float | None, workload_flag("Sample within this probability.")]
TopK = Annotated[int | None, workload_flag("Sample among this many tokens.")]
ReportJson = Annotated[Path | None, typer.Option(help="Also save the figures here, as JSON.")]


def read_concurrency(value: int) -> int | None:
    """None: no limit."""
    if value < 1 and value != ALL_AT_ONCE:
        raise SettingsError(f"--concurrency must be 1 or more, or -1, not {value}")
    return None if value == ALL_AT_ONCE else value


def read_workload(
    dataset: Path | None,
    input_len: int | None,
    output_len: int | None,
    *,
    num_requests: int,
    default_count: int | None = None,
    seed: int,
) -> RandomWorkload | list[Request]:
    if dataset is None:
        return RandomWorkload(
            input_len or DEFAULT_LENGTH,
            output_len or DEFAULT_LENGTH,
            count=num_requests or default_count,
            seed=seed,
        )
    if input_len or output_len:
        raise SettingsError("--dataset sets the lengths: leave out --input-len and --output-len")
    return read_dataset(dataset, num_requests or None)
