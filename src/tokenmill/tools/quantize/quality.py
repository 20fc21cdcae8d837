"""What the written checkpoint has lost against the original."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.config.settings import Settings
from tokenmill.kernels.fp4 import decode_fp4, quantize_fp4_reference
from tokenmill.models.cost import format_name
from tokenmill.tools.comparison import Baseline, Comparison
from tokenmill.tools.corpus import Sample
from tokenmill.tools.logits import Scorer, open_scorer
from tokenmill.tools.quantize.survey import FusedLayer, first_modules
from tokenmill.tools.quantize.taps import tap_input

_NAME = "the quantized model"


@dataclass(frozen=True)
class Quality:
    sample: Sample
    dtype: str
    as_written: Comparison
    weights_only: Comparison | None  # of a checkpoint with FP4 inputs, which few GPUs use


def measure_quality(
    original: Path,
    written: Path,
    settings: Settings,
    sample: Sample,
    fp4_inputs: Sequence[FusedLayer],
) -> Quality:
    length = max(map(len, sample.sequences))
    with open_scorer(original, settings, length) as scorer:
        baseline = Baseline(scorer, sample)
    # Devices differ in whether they use FP4 inputs, so both ways are measured on any of them.
    settings = replace(settings, quantize_activations=not fp4_inputs)
    with open_scorer(written, settings, length) as scorer:
        dtype = format_name(scorer.dtype)
        comparison = baseline.compare(scorer, _NAME)
        if not fp4_inputs:
            return Quality(sample, dtype, comparison, None)
        round_inputs_to_fp4(scorer, written, fp4_inputs)
        return Quality(sample, dtype, baseline.compare(scorer, _NAME), comparison)


def round_inputs_to_fp4(scorer: Scorer, folder: Path, layers: Sequence[FusedLayer]) -> None:
    """Under the scales that the checkpoint in `folder` holds."""

    def rounded(scale: Tensor, x: Tensor) -> Tensor:
        return decode_fp4(*quantize_fp4_reference(x, scale), scale).to(x.dtype)

    with TensorFiles(folder) as files:
        for path, module in first_modules(layers).items():
            scale = 1 / files.read(f"{module}.input_global_scale")
            tap_input(scorer.model, path, partial(rounded, scale.to(scorer.device)))
