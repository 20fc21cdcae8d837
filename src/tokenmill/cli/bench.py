"""`tokenmill bench`: measure the engine on random prompts or on a dataset."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from tokenmill.bench.driver import bench_sampling
from tokenmill.bench.saving import check_destination, save_report
from tokenmill.bench.text import format_report
from tokenmill.bench.workload import CPU_REQUESTS, GPU_REQUESTS
from tokenmill.cli import bench_flags as flags
from tokenmill.cli.bench_serve import serve
from tokenmill.cli.flags import ModelArgument
from tokenmill.cli.options import settings_files, with_settings
from tokenmill.cli.terminal import show
from tokenmill.cli.torchrun import take_place_among_ranks

app = typer.Typer(help="Measure speed, with trtllm-bench's figures.", no_args_is_help=True)


def _add_command(
    name: str, help: str, *, default_concurrency: int, default_count: int | None
) -> None:
    """The two commands differ only in their defaults."""
    count_text = default_count or f"{GPU_REQUESTS} on a GPU and {CPU_REQUESTS} on a CPU"

    def command(
        context: typer.Context,
        model: ModelArgument,
        *,
        input_len: flags.InputLen = None,
        output_len: flags.OutputLen = None,
        image_size: flags.ImageSize = None,
        images_per_request: flags.ImagesPerRequest = None,
        dataset: flags.Dataset = None,
        modality: flags.ModalityFlag = None,
        num_requests: Annotated[
            int,
            flags.workload_flag(
                f"Requests to time. Default: all of a dataset, else {count_text}.",
                min=0,
                show_default=False,
            ),
        ] = 0,
        concurrency: Annotated[
            int, flags.workload_flag("Requests open at a time; -1 sends all at once.")
        ] = default_concurrency,
        warmup: flags.Warmup = 2,
        streaming: Annotated[
            bool, flags.workload_flag("Deliver each token as it comes, not only whole results.")
        ] = default_concurrency == 1,
        temperature: flags.Temperature = None,
        top_p: flags.TopP = None,
        top_k: flags.TopK = None,
        report_json: flags.ReportJson = None,
        settings: dict[str, Any],
    ) -> None:
        take_place_among_ranks(settings)
        most_open = flags.read_concurrency(concurrency)
        sampling = bench_sampling(temperature, top_p, top_k)
        # Past its end an answer loops, which would flatter a drafter.
        if dataset and default_concurrency == 1 and settings.get("speculative_config"):
            sampling = replace(sampling, ignore_eos=False)
        workload = flags.read_workload(
            dataset,
            input_len,
            output_len,
            image_size=image_size,
            images_per_request=images_per_request,
            modality=modality,
            num_requests=num_requests,
            default_count=default_count,
            seed=settings.get("seed") or 0,
        )
        if report_json:
            inputs = flags.files_read(dataset, workload) + settings_files(context)
            check_destination(report_json, inputs)

        from tokenmill.bench.benchmark import run_benchmark  # imports torch

        report = run_benchmark(
            model,
            settings,
            workload,
            sampling,
            concurrency=most_open,
            warmup=warmup,
            streaming=streaming,
        )
        try:
            show(format_report(report) + "\n")
        finally:  # a closed pipe must not cost the file
            if report_json:
                save_report(report_json, report)

    app.command(name, help=help)(with_settings(command))


_add_command(
    "throughput",
    "Send every request at once, and measure tokens a second.",
    default_concurrency=flags.ALL_AT_ONCE,
    default_count=None,
)
_add_command(
    "latency",
    "Send one request at a time, and measure the time to each token.",
    default_concurrency=1,
    default_count=8,
)
app.command()(serve)
