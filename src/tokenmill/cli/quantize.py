"""`tokenmill quantize`: write a quantized checkpoint, and report its size and quality."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.flags import ModelArgument, OutArgument, file_flag
from tokenmill.cli.options import with_some_settings
from tokenmill.cli.terminal import show
from tokenmill.cli.torchrun import refuse_several_ranks
from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.tools.corpus import Corpus
from tokenmill.tools.destination import Destination
from tokenmill.tools.interrupts import Interrupts


class WeightFormat(StrEnum):
    FP8 = "fp8"
    NVFP4 = "nvfp4"


class CacheFormat(StrEnum):
    FP8 = "fp8"


@with_some_settings("device", "dtype", "revision", "trust_remote_code")
def quantize(
    model: ModelArgument,
    out: OutArgument,
    *,
    weight_format: Annotated[
        WeightFormat,
        typer.Option("--format", help="The format of the linear layers.", case_sensitive=False),
    ],
    kv_cache: Annotated[
        CacheFormat | None,
        typer.Option(help="Also quantize the KV cache, by calibration.", case_sensitive=False),
    ] = None,
    calibration: Annotated[
        Path | None,
        file_flag(
            "Text, or JSONL with text, prompt or messages, that sets the scales of the KV cache "
            "and of NVFP4 activations. Without it, NVFP4 is for weights only."
        ),
    ] = None,
    quality: Annotated[
        bool, typer.Option(help="Compare the result with the original, running each in turn.")
    ] = True,
    quality_text: Annotated[
        Path | None,
        file_flag("Text or JSONL to compare them on. Default: Python's language reference."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model in OUT.")] = False,
    settings: dict[str, Any],
) -> None:
    """Write an FP8 or NVFP4 checkpoint, and report its size and quality."""
    refuse_several_ranks("quantize")
    if quality_text and not quality:
        raise SettingsError("--quality-text has no use with --no-quality; keep one")
    with Interrupts():  # or SIGTERM would leave a half-written folder behind
        inputs = filter(None, [Path(model), calibration, quality_text])
        destination = Destination(out, inputs, overwrite=overwrite)
        calibration_corpus = Corpus.read(calibration) if calibration else None
        quality_corpus = Corpus.read(quality_text) if quality_text else None

        from tokenmill.tools.quantize.job import QuantizeJob, Recipe  # imports torch
        from tokenmill.tools.quantize.report import format_quality, format_written

        recipe = Recipe(
            format=weight_format,
            kv_cache=kv_cache is not None,
            calibration=calibration_corpus,
            quality=quality,
            quality_text=quality_corpus,
        )
        job = QuantizeJob(model, destination, recipe, Settings(**settings))
        written = job.write()
        show(format_written(written, out))
        if measured := job.measure(written):
            show(format_quality(measured))
