"""The largest values that a text brings about inside the original model."""

from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from tokenmill.errors import ModelError
from tokenmill.models.cost import format_name
from tokenmill.tools.corpus import Sample
from tokenmill.tools.logits import Scorer
from tokenmill.tools.progress import progress_bar
from tokenmill.tools.quantize.schemes import largest_magnitude
from tokenmill.tools.quantize.survey import Survey, first_modules
from tokenmill.tools.quantize.taps import tap_input


@dataclass(frozen=True)
class Peaks:
    """Float32 [] on the CPU, by the checkpoint's module. Fused modules go by the first.

    A layer's experts share one peak: a text reaches some of them seldom or never, and a scale
    from so few tokens would clip the next ones.
    """

    inputs: dict[str, Tensor] = field(default_factory=dict)
    keys: dict[str, Tensor] = field(default_factory=dict)  # as cached: after any norm, and RoPE
    values: dict[str, Tensor] = field(default_factory=dict)


def calibrate(scorer: Scorer, survey: Survey, sample: Sample) -> Peaks:
    def record(kind: str, into: dict[str, Tensor], module: str, x: Tensor) -> Tensor:
        peak = largest_magnitude(x).cpu()
        if not peak.isfinite():
            dtype = format_name(scorer.dtype)
            hint = "; try --dtype bfloat16" if dtype == "float16" else ""
            raise ModelError(
                f"the {kind} of {module} are not finite in {dtype} on {sample.source}{hint}"
            )
        into[module] = peak.maximum(into.get(module, peak))
        return x

    peaks = Peaks()
    leaders = first_modules(survey.linears)
    for path, module in leaders.items():
        tap_input(scorer.model, path, partial(record, "inputs", peaks.inputs, module))
    with progress_bar("Calibrating", sample.tokens, "tok") as progress:
        for sequence in sample.sequences:
            scorer.hidden(sequence)
            for index, module in survey.attentions.items():
                keys, values = scorer.cached(index)
                record("keys", peaks.keys, module, keys)
                record("values", peaks.values, module, values)
            progress.update(len(sequence))
    for layer in survey.linears:
        peaks.inputs[layer.modules[0]] = peaks.inputs[leaders[layer.path]]
    return peaks
