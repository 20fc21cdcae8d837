"""What was written and how good it is, as plain text."""

from pathlib import Path

from tokenmill.tools.corpus import Sample
from tokenmill.tools.quantize.job import Written
from tokenmill.tools.quantize.quality import Quality
from tokenmill.tools.rows import format_rows

_MODULES_NAMED = 3
_ALSO_KEPT = {".experts.": "routers", ".qkv_a_proj": "kv_b_proj"}  # by a layer that comes with it


def format_written(written: Written, folder: Path) -> str:
    before, after = written.bytes_before, written.bytes_after
    count = sum(len(layer.modules) for layer in written.layers)
    paths = " ".join(layer.path for layer in written.layers)
    kept = ", ".join(["embeddings", *(name for sign, name in _ALSO_KEPT.items() if sign in paths)])
    kept += ", the vision tower" if written.has_tower else ""
    rows = {
        "Wrote": str(folder),
        "Format": written.numbers,
        "Layers": f"{count} quantized; {kept} and lm_head kept as they were",
    }
    if unfit := written.unfit:
        more = f" and {len(unfit) - _MODULES_NAMED} more" if len(unfit) > _MODULES_NAMED else ""
        rows["Not quantized"] = f"{', '.join(unfit[:_MODULES_NAMED])}{more} (shape does not fit)"
    if written.calibration:
        rows["Calibrated on"] = _describe(written.calibration)
    rows["Size"] = f"{_size(before)} -> {_size(after)} ({after / before:.0%})"
    return format_rows(rows)


def format_quality(quality: Quality) -> str:
    measured = quality.as_written
    original, perplexity = measured.original_perplexity, measured.perplexity
    rows = {
        "Measured on": f"{_describe(quality.sample)}, in {quality.dtype}",
        "Perplexity": f"{original:.3f} -> {perplexity:.3f} ({perplexity / original - 1:+.2%})",
        "KL divergence": f"{measured.kl_divergence:.5f}",
        "Top-1 agreement": f"{measured.top1_agreement:.1%}",
    }
    if alone := quality.weights_only:
        rows["Before Blackwell"] = (
            f"activations stay unquantized: perplexity {alone.perplexity:.3f} "
            f"({alone.perplexity / original - 1:+.2%}), KL {alone.kl_divergence:.5f}, "
            f"top-1 {alone.top1_agreement:.1%}"
        )
    return format_rows(rows)


def _describe(sample: Sample) -> str:
    return f"{sample.tokens:,} tokens of {sample.source}"


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
