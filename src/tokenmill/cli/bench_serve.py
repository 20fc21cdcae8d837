"""`tokenmill bench serve`: measure any OpenAI-compatible server."""

import math
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.bench.driver import bench_sampling
from tokenmill.bench.saving import check_destinations, check_plot, save_plot, save_report
from tokenmill.bench.serve.plot import draw
from tokenmill.bench.serve.target import Target
from tokenmill.bench.serve.text import format_report
from tokenmill.bench.workload import FEWEST_SERVED, SERVED_PER_SLOT, UNLIMITED_SERVED, has_images
from tokenmill.cli import bench_flags as flags
from tokenmill.cli.terminal import show
from tokenmill.config.declare import brief
from tokenmill.config.serving import ServerSettings
from tokenmill.errors import SettingsError

DEFAULT_HOST, DEFAULT_PORT = ServerSettings.host, ServerSettings.port


class Backend(StrEnum):
    VLLM = "vllm"
    OPENAI = "openai"
    OPENAI_CHAT = "openai-chat"


class DatasetName(StrEnum):
    RANDOM = "random"


def _server_flag(help: str, **options: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Server", **options)


def serve(
    model: Annotated[
        str | None, typer.Argument(help="The served model's name. Default: the first one listed.")
    ] = None,
    *,
    base_url: Annotated[
        str | None,
        _server_flag(
            f"With or without /v1. Default: http://{DEFAULT_HOST}:{DEFAULT_PORT}.", metavar="URL"
        ),
    ] = None,
    host: Annotated[str | None, _server_flag("Instead of --base-url.")] = None,
    port: Annotated[int | None, _server_flag("Instead of --base-url.", min=1, max=65535)] = None,
    endpoint: Annotated[
        str | None,
        _server_flag("completions, chat, or the path of either. Default: chat only for images."),
    ] = None,
    api_key: Annotated[
        str | None, _server_flag("Sent as a bearer token.", envvar="OPENAI_API_KEY", metavar="KEY")
    ] = None,
    timeout: Annotated[float, _server_flag("Seconds after which a request has failed.")] = 600,
    input_len: flags.InputLen = None,
    output_len: flags.OutputLen = None,
    image_size: flags.ImageSize = None,
    images_per_request: flags.ImagesPerRequest = None,
    dataset: flags.Dataset = None,
    modality: flags.ModalityFlag = None,
    num_requests: Annotated[
        int,
        flags.workload_flag(
            f"Requests in each run. Default: all of a dataset, else {SERVED_PER_SLOT} times the "
            f"concurrency and at least {FEWEST_SERVED}, or {UNLIMITED_SERVED} without one.",
            "--num-requests",
            "--num-prompts",
            min=0,
            show_default=False,
        ),
    ] = 0,
    concurrency: Annotated[
        str,
        flags.workload_flag(
            "Most requests open at a time; -1 is no limit. A list, such as 1,8,64, runs each.",
            "--concurrency",
            "--max-concurrency",
            metavar="N,...",
        ),
    ] = str(flags.ALL_AT_ONCE),
    request_rate: Annotated[
        float, flags.workload_flag("Requests a second, arriving as a Poisson process.")
    ] = math.inf,
    warmup: flags.Warmup = 2,
    text_prompts: Annotated[
        bool, flags.workload_flag("Send random words, not token ids.", "--text-prompts")
    ] = False,
    ignore_eos: Annotated[
        bool, flags.workload_flag("Ask for the full length, by a field that OpenAI's API lacks.")
    ] = True,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    seed: Annotated[int, flags.workload_flag("Seeds the prompts and arrivals.", min=0)] = 0,
    report_json: flags.ReportJson = None,
    plot: Annotated[
        Path | None,
        typer.Option(help="Draw tokens/s per user against total tokens/s, as PNG, SVG or PDF."),
    ] = None,
    # vLLM's spellings
    model_flag: Annotated[str | None, typer.Option("--model", hidden=True)] = None,
    backend: Annotated[Backend | None, typer.Option(hidden=True)] = None,
    dataset_name: Annotated[DatasetName | None, typer.Option(hidden=True)] = None,
) -> None:
    """Load an OpenAI-compatible server over HTTP, and time its streams."""
    if model and model_flag and model != model_flag:
        raise SettingsError(f"the model is given twice, as {model} and as {model_flag}; keep one")
    if dataset and dataset_name:
        raise SettingsError("give --dataset or --dataset-name random, not both")
    if not request_rate > 0:
        raise SettingsError(f"--request-rate must be above 0, not {request_rate:g}")
    if not 0 < timeout < math.inf:
        raise SettingsError(f"--timeout must be a number of seconds above 0, not {timeout:g}")
    concurrencies = _read_concurrencies(concurrency)
    sampling = _sampling_fields(temperature, top_p, top_k, ignore_eos)
    workload = flags.read_workload(
        dataset,
        input_len,
        output_len,
        image_size=image_size,
        images_per_request=images_per_request,
        modality=modality,
        num_requests=num_requests,
        seed=seed,
    )
    wants_chat = backend is Backend.OPENAI_CHAT or has_images(workload)
    endpoint = endpoint or ("chat" if wants_chat else "completions")
    target = Target.parse(_choose_url(base_url, host, port), endpoint, api_key)
    if has_images(workload) and not target.is_chat:
        raise SettingsError("images can only go to the chat endpoint: leave out --endpoint")
    if plot:
        check_plot(plot)
    outputs = {"--report-json": report_json, "--plot": plot}
    check_destinations(outputs, flags.files_read(dataset, workload))

    from tokenmill.bench.serve.benchmark import Plan, run_benchmark  # imports aiohttp
    from tokenmill.bench.serve.client import run_client
    from tokenmill.bench.serve.load import Load

    plan = Plan(
        target,
        model or model_flag,
        workload,
        loads=[Load(each, request_rate, seed) for each in concurrencies],
        sampling=sampling,
        text_prompts=text_prompts,
        warmup=warmup,
        timeout_s=timeout,
    )
    report: dict[str, Any] = {}
    try:
        run_client(run_benchmark(plan, report))
    finally:
        if "runs" in report:
            _deliver(report, report_json, plot)
    if any(run["failures"] for run in report["runs"]):
        raise typer.Exit(1)


def _choose_url(base_url: str | None, host: str | None, port: int | None) -> str:
    if base_url is not None:
        if host or port:
            raise SettingsError("give --base-url, or --host and --port, not both")
        return base_url
    if host and ":" in host:  # IPv6
        host = f"[{host.strip('[]')}]"
    return f"http://{host or DEFAULT_HOST}:{port or DEFAULT_PORT}"


def _read_concurrencies(text: str) -> list[int | None]:
    try:
        values = [int(part) for part in text.split(",")]
    except ValueError:
        raise SettingsError(
            f"--concurrency must be a number or a list such as 1,8,64, not {brief(text)}"
        ) from None
    return [flags.read_concurrency(value) for value in values]


def _sampling_fields(
    temperature: float | None, top_p: float | None, top_k: int | None, ignore_eos: bool
) -> dict[str, Any]:
    """Fields outside OpenAI's API are sent only when they are needed."""
    params = bench_sampling(temperature, top_p, top_k)
    extensions = {"top_k": params.top_k, "ignore_eos": ignore_eos}
    standard = {"temperature": params.temperature, "top_p": params.top_p}
    return standard | {name: value for name, value in extensions.items() if value}


def _deliver(report: dict[str, Any], report_json: Path | None, plot: Path | None) -> None:
    with ExitStack() as files:  # one output that fails must not cost the others
        if plot:
            files.callback(lambda: save_plot(plot, draw(report)))
        if report_json:
            files.callback(save_report, report_json, report)
        show(format_report(report) + "\n")
