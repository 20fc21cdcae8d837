"""The flags that every `tokenmill bench` command has, and what they mean."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.bench.dataset import read_dataset
from tokenmill.bench.workload import RandomImages, RandomWorkload, Request
from tokenmill.config.declare import brief
from tokenmill.errors import SettingsError

DEFAULT_LENGTH = 128
ALL_AT_ONCE = -1
DEFAULT_IMAGE_SIZE = "1280x720"
_LONGEST_SIDE = 8192


class Modality(StrEnum):
    IMAGE = "image"
    VIDEO = "video"


def workload_flag(help: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Workload", **options)


InputLen = Annotated[
    int | None,
    workload_flag(
        f"Tokens of text in each random prompt. Default: {DEFAULT_LENGTH}.",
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
ImageSize = Annotated[
    str | None,
    workload_flag(
        f"Add a made-up photograph to each random prompt, such as {DEFAULT_IMAGE_SIZE}. "
        "Its tokens come on top of --input-len.",
        metavar="WxH",
    ),
]
ImagesPerRequest = Annotated[
    int | None, workload_flag("Add so many, all different.", min=0, metavar="N")
]
ModalityFlag = Annotated[
    Modality | None,
    workload_flag("video: a request's images, or a dataset's media_paths, are frames."),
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
    image_size: str | None,
    images_per_request: int | None,
    modality: Modality | None,
    num_requests: int,
    default_count: int | None = None,
    seed: int,
) -> RandomWorkload | list[Request]:
    as_video = modality is Modality.VIDEO
    if dataset is None:
        if images_per_request is None:
            images_per_request = 1 if image_size is not None or modality else 0
        size = _read_size(DEFAULT_IMAGE_SIZE if image_size is None else image_size)
        return RandomWorkload(
            input_len or DEFAULT_LENGTH,
            output_len or DEFAULT_LENGTH,
            count=num_requests or default_count,
            seed=seed,
            images=RandomImages(size, images_per_request, as_video) if images_per_request else None,
        )
    if input_len or output_len:
        raise SettingsError("--dataset sets the lengths: leave out --input-len and --output-len")
    if image_size or images_per_request:
        raise SettingsError(
            "--dataset names its images in media_paths: "
            "leave out --image-size and --images-per-request"
        )
    return read_dataset(dataset, num_requests or None, videos=as_video)


def files_read(dataset: Path | None, workload: RandomWorkload | list[Request]) -> list[Path]:
    """Those that no output may overwrite."""
    requests = workload if isinstance(workload, list) else []
    files = [dataset, *(file for request in requests for file in request.files)]
    return [file for file in files if isinstance(file, Path)]


def _read_size(text: str) -> tuple[int, int]:
    if sides := re.fullmatch(r"([0-9]{1,5})[x*,]([0-9]{1,5})", text.strip().lower()):
        size = int(sides[1]), int(sides[2])
        if min(size) >= 1 and max(size) <= _LONGEST_SIDE:
            return size
    raise SettingsError(
        f"--image-size must be a width and a height from 1 to {_LONGEST_SIDE}, "
        f"as in {DEFAULT_IMAGE_SIZE}, not {brief(text)}"
    )
