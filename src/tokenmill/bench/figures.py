"""From the timings of single requests to trtllm-bench's figures, under its JSON keys."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

PERCENTILES = (50, 90, 95, 99)


@dataclass(frozen=True, slots=True)
class Measurement:
    """One finished request. Times are seconds on one clock."""

    input_len: int  # with the images
    output_len: int
    cached_len: int  # prompt tokens taken from the prefix cache
    submitted: float
    first_token: float
    finished: float
    image_len: int = 0  # the tokens that images and videos add to the text
    acceptance_length: float | None = None

    @property
    def latency(self) -> float:
        return self.finished - self.submitted


def distribution(values: Iterable[float]) -> dict[str, float] | None:
    """None if there are no values. A percentile is one of the values, never interpolated."""
    ordered = sorted(values)
    if not ordered:
        return None
    summary = {"minimum": ordered[0], "maximum": ordered[-1], "average": fmean(ordered)}
    return summary | {f"p{p}": ordered[len(ordered) * p // 100] for p in PERCENTILES}


def elapsed(requests: Sequence[Measurement]) -> float:
    return max(r.finished for r in requests) - min(r.submitted for r in requests)


def request_info(requests: Sequence[Measurement]) -> dict[str, Any]:
    return {
        "num_requests": len(requests),
        "avg_num_concurrent_requests": sum(r.latency for r in requests) / elapsed(requests),
        "avg_input_length": fmean(r.input_len for r in requests),
        **_input_shares(requests),
        "avg_output_length": fmean(r.output_len for r in requests),
    }


def _input_shares(requests: Sequence[Measurement]) -> dict[str, float]:
    """Nothing if there is only text."""
    if not any(r.image_len for r in requests):
        return {}
    return {
        "avg_text_length": fmean(r.input_len - r.image_len for r in requests),
        "avg_image_length": fmean(r.image_len for r in requests),
    }


def performance(requests: Sequence[Measurement], num_devices: int) -> dict[str, Any]:
    seconds = elapsed(requests)
    input_tokens = sum(r.input_len for r in requests)
    output_tokens = sum(r.output_len for r in requests)
    return {
        "request_throughput_req_s": len(requests) / seconds,
        "system_output_throughput_tok_s": output_tokens / seconds,
        "system_total_throughput_tok_s": (input_tokens + output_tokens) / seconds,
        "total_latency_ms": 1e3 * seconds,
        "avg_request_latency_ms": 1e3 * fmean(r.latency for r in requests),
        "output_throughput_per_user_tok_s": fmean(r.output_len / r.latency for r in requests),
        "output_throughput_per_gpu_tok_s": output_tokens / seconds / num_devices,
        "request_latency_percentiles_ms": distribution(1e3 * r.latency for r in requests),
    }


def streaming_metrics(requests: Sequence[Measurement]) -> dict[str, Any]:
    first_token_ms = [1e3 * (r.first_token - r.submitted) for r in requests]
    token_ms = [
        1e3 * (r.finished - r.first_token) / (r.output_len - 1)
        for r in requests
        if r.output_len > 1 and r.finished > r.first_token  # else there is no gap to time
    ]
    speeds = [1e3 / ms for ms in token_ms]
    return {
        "avg_ttft_ms": fmean(first_token_ms),
        "avg_tpot_ms": fmean(token_ms) if token_ms else None,
        "token_output_speed_tok_s": fmean(speeds) if speeds else None,
        "ttft_percentiles": distribution(first_token_ms),
        "tpot_percentiles": distribution(token_ms),
        "gen_tps_percentiles": distribution(speeds),
    }


def decoding_stats(requests: Sequence[Measurement]) -> dict[str, Any]:
    """Acceptance length is a request's tokens after the first, over the steps that gave them."""
    lengths = [(r.output_len - 1, r.acceptance_length) for r in requests if r.acceptance_length]
    steps = sum(tokens / length for tokens, length in lengths)
    return {
        "acceptance_length": sum(tokens for tokens, _ in lengths) / steps if steps else None,
        "acceptance_percentiles": distribution(length for _, length in lengths),
    }


def length_stats(requests: Sequence[Measurement]) -> dict[str, Any]:
    return {
        "isl_stats": distribution(r.input_len for r in requests),
        "osl_stats": distribution(r.output_len for r in requests),
        "seq_len_stats": distribution(r.input_len + r.output_len for r in requests),
    }
