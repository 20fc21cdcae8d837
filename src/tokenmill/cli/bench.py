"""`tokenmill bench`: measure the engine on random prompts or on a dataset."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.bench.driver import bench_sampling
from tokenmill.bench.saving import check_destination, save_report
from tokenmill.bench.text import format_report
from tokenmill.bench.workload import (
    CPU_REQUESTS,
    GPU_REQUESTS,
    RandomWorkload,
    Request,
    read_dataset,
)
from tokenmill.cli.options import ModelArgument, with_settings
from tokenmill.cli.terminal import show
from tokenmill.errors import SettingsError

DEFAULT_LENGTH = 128
ALL_AT_ONCE = -1
SETTINGS_FILE_FLAGS = {"--config", "--extra-llm-api-options"}

app = typer.Typer(help="Measure speed, with trtllm-bench's figures.", no_args_is_help=True)


def _workload_flag(help: str, **options: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Workload", **options)


def _add_command(
    name: str, help: str, *, default_concurrency: int, default_count: int | None
) -> None:
    """The two commands differ only in their defaults."""
    count_text = default_count or f"{GPU_REQUESTS} on a GPU and {CPU_REQUESTS} on a CPU"

    def command(
        context: typer.Context,
        model: ModelArgument,
        *,
        input_len: Annotated[
            int | None,
            _workload_flag(f"Tokens in each random prompt. Default: {DEFAULT_LENGTH}.", min=1),
        ] = None,
        output_len: Annotated[
            int | None,
            _workload_flag(f"Tokens to generate for each. Default: {DEFAULT_LENGTH}.", min=1),
        ] = None,
        dataset: Annotated[
            Path | None,
            _workload_flag("Requests in trtllm-bench's JSONL, instead of random ones."),
        ] = None,
        num_requests: Annotated[
            int,
            _workload_flag(
                f"Requests to time. Default: all of a dataset, else {count_text}.",
                min=0,
                show_default=False,
            ),
        ] = 0,
        concurrency: Annotated[
            int, _workload_flag("Requests open at a time; -1 sends all at once.")
        ] = default_concurrency,
        warmup: Annotated[int, _workload_flag("Requests to run before timing.", min=0)] = 2,
        streaming: Annotated[
            bool, _workload_flag("Deliver each token as it comes, not only whole results.")
        ] = default_concurrency == 1,
        temperature: Annotated[
            float | None, _workload_flag("Default: greedy, or 1 with --top-p or --top-k.")
        ] = None,
        top_p: Annotated[float | None, _workload_flag("Sample within this probability.")] = None,
        top_k: Annotated[int | None, _workload_flag("Sample among this many tokens.")] = None,
        report_json: Annotated[
            Path | None, typer.Option(help="Also save the figures here, as JSON.")
        ] = None,
        settings: dict[str, Any],
    ) -> None:
        if concurrency < 1 and concurrency != ALL_AT_ONCE:
            raise SettingsError(f"--concurrency must be 1 or more, or -1, not {concurrency}")
        sampling = bench_sampling(temperature, top_p, top_k)
        workload: RandomWorkload | list[Request]
        if dataset is None:
            workload = RandomWorkload(
                input_len or DEFAULT_LENGTH,
                output_len or DEFAULT_LENGTH,
                count=num_requests or default_count,
                seed=settings.get("seed") or 0,
            )
        elif input_len or output_len:
            raise SettingsError(
                "--dataset sets the lengths: leave out --input-len and --output-len"
            )
        else:
            workload = read_dataset(dataset, num_requests or None)
        if report_json:
            check_destination(report_json, filter(None, [dataset, *_settings_files(context)]))

        from tokenmill.bench.benchmark import run_benchmark  # imports torch

        report = run_benchmark(
            model,
            settings,
            workload,
            sampling,
            concurrency=None if concurrency == ALL_AT_ONCE else concurrency,
            warmup=warmup,
            streaming=streaming,
        )
        try:
            show(format_report(report) + "\n")
        finally:  # a closed pipe must not cost the file
            if report_json:
                save_report(report_json, report)

    app.command(name, help=help)(with_settings(command))


def _settings_files(context: typer.Context) -> list[Path]:
    flags = [flag for flag in context.command.params if SETTINGS_FILE_FLAGS & set(flag.opts)]
    return [Path(path) for flag in flags for path in context.params[flag.name or ""] or ()]


_add_command(
    "throughput",
    "Send every request at once, and measure tokens a second.",
    default_concurrency=ALL_AT_ONCE,
    default_count=None,
)
_add_command(
    "latency",
    "Send one request at a time, and measure the time to each token.",
    default_concurrency=1,
    default_count=8,
)
