"""A verification, as plain text."""

import math
from collections.abc import Iterator

import transformers

from tokenmill.tools.rows import format_rows
from tokenmill.tools.verify.job import Verification
from tokenmill.tools.verify.verdict import Errors, Summary, Verdict

_WINDOWS = {"sliding_window": "sliding window", "attention_chunk_size": "attention chunk"}


def format_verification(done: Verification) -> str:
    findings = _table(done.verdict), [*_remarks(done), _conclusion(done)]
    return _setup(done) + "\n" + "\n\n".join(filter(None, map("\n".join, findings))) + "\n"


def _setup(done: Verification) -> str:
    info, path = done.info, "native" if done.is_native else "AutoDeploy"
    engine = f"{info.dtype}, {info.weight_format} weights, {info.kv_cache_format} cache"
    engine += f", on {info.device_name}" + (f", {info.ranks} ranks" if info.ranks > 1 else "")
    weights = ", on the weights as tokenmill decodes them" if done.is_decoded else ""
    rows = {
        "Model": f"{done.model} ({done.config.model_type}, {path})",
        "Engine": engine + (f"; drafts by {info.speculation}" if info.speculation else ""),
        "Reference": f"transformers {transformers.__version__} in float32{weights}",
        "Text": done.source,
        "Sequences": f"{', '.join(map(str, sorted(done.lengths)))} tokens, "
        f"in steps of up to {info.max_num_batched_tokens}",
    }
    if done.verdict.rounding:
        rows["Rounding"] = f"transformers in {done.numbers}"
    return format_rows(rows, label_width=11)


def _table(verdict: Verdict) -> Iterator[str]:
    if not verdict.phases:
        return
    yield f"{'':<30}{'Logit error':^30}".rstrip()
    yield _line("", "Positions", "median", "95%", "worst", "Top-1")
    for phase, summary in verdict.phases.items():
        yield _line(phase, *_cells(summary), "ok" if verdict.passes(phase) else "FAIL")
    if verdict.rounding:
        yield _line("Rounding alone", *_cells(verdict.rounding))
    yield _line("Limit", "", *_numbers(verdict.limits, "none"))


def _line(label: str, *cells: str) -> str:
    return f"{label:<20}" + "".join(f"{cell:>10}" for cell in cells)


def _cells(summary: Summary) -> list[str]:
    return [f"{summary.positions:,}", *_numbers(summary.errors, "inf"), f"{summary.agreement:.1%}"]


def _numbers(errors: Errors, infinite: str) -> list[str]:
    return [f"{each:.1e}" if each < math.inf else infinite for each in errors]


def _remarks(done: Verification) -> Iterator[str]:
    text, longest = done.config.get_text_config(), max(done.lengths)
    for key, name in _WINDOWS.items():
        size = getattr(text, key, None)
        if isinstance(size, int) and longest <= size + 1 < done.info.max_model_len:
            yield f"No sequence outgrows the {name} of {size:,} tokens; a larger --length would."
    if text is not done.config:
        yield "Only text was compared, no images."
    if done.flipped_ties:
        yield f"Near ties between experts that were broken the engine's way: {done.flipped_ties}."
    if not done.numbers.are_exact:
        yield f"A fault as small as this rounding would pass. The strict check: {_strict(done)}"


def _strict(done: Verification) -> str:
    numbers, flags = done.numbers, ["--dtype float32"]
    if numbers.weights:
        flags.append("--quantization none")
    elif numbers.activations:
        flags.append("--no-quantize-activations")
    return " ".join(flags + (["--kv-cache-dtype model"] if numbers.cache else []))


def _conclusion(done: Verification) -> str:
    if done.matches:
        return "Match: the engine agrees with transformers."
    if done.failed_requests:
        return f"MISMATCH: {done.failed_requests} of {len(done.lengths)} requests failed."
    if (place := done.verdict.earliest) is None:
        return "MISMATCH: the typical error is more than rounding explains."
    return (
        f"MISMATCH: first at position {place.position} ({place.phase.lower()}), "
        f"where the error is {place.error:.2g}."
    )
