"""A report as plain text. The figures keep trtllm-bench's labels, so scripts can search either."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

PERFORMANCE_LABELS = {
    "request_throughput_req_s": "Request Throughput (req/sec)",
    "system_output_throughput_tok_s": "Total Output Throughput (tokens/sec)",
    "system_total_throughput_tok_s": "Total Token Throughput (tokens/sec)",
    "total_latency_ms": "Total Latency (ms)",
    "avg_request_latency_ms": "Average request latency (ms)",
    "output_throughput_per_user_tok_s": "Per User Output Throughput [w/ ctx] (tps/user)",
    "output_throughput_per_gpu_tok_s": "Per GPU Output Throughput (tps/gpu)",
    "avg_ttft_ms": "Average time-to-first-token [TTFT] (ms)",
    "avg_tpot_ms": "Average time-per-output-token [TPOT] (ms)",
    "token_output_speed_tok_s": "Per User Output Speed (tps/user)",
}
REQUEST_LABELS = {
    "num_requests": "Number of requests",
    "avg_num_concurrent_requests": "Number of concurrent requests",
    "avg_input_length": "Average Input Length (tokens)",
    "avg_text_length": "  of which text",
    "avg_image_length": "  of which images",
    "avg_output_length": "Average Output Length (tokens)",
}
DISTRIBUTIONS = {
    "request_latency_percentiles_ms": ("Latency", "Request latency (ms)"),
    "ttft_percentiles": ("TTFT", "Time to first token (ms)"),
    "tpot_percentiles": ("TPOT", "Time per output token (ms)"),
    "gen_tps_percentiles": ("GTPS", "Output speed (tps/user)"),
}
DRAFT_LABELS = {
    "drafts": "Drafts",
    "num_draft_tokens": "Draft tokens",
    "num_accepted_draft_tokens": "  of which accepted",
    "acceptance_length": "Acceptance length of all requests",
}
ACCEPTANCE = {"acceptance_percentiles": ("AL", "Acceptance length (tokens a step)")}
LABEL_WIDTH = 50
GIB = 1 << 30


def format_report(report: Mapping[str, Any]) -> str:
    """The details first, so that the headline figures are the ones left on the screen."""
    figures = report["performance"] | report["streaming_metrics"]
    decoding = report["decoding_stats"]
    sections = {
        **distribution_sections(figures, DISTRIBUTIONS),
        **(distribution_sections(decoding, ACCEPTANCE) if decoding else {}),
        "Engine": list(_engine_lines(report)),
        "Requests": [*labelled(report["request_info"], REQUEST_LABELS), *_cache_lines(report)],
        **({"Speculation": labelled(decoding, DRAFT_LABELS)} if decoding else {}),
        "Performance": labelled(figures, PERFORMANCE_LABELS),
        "Hardware limit": list(_limit_lines(report["limit"])),
    }
    return join_sections(sections)


def distribution_sections(
    figures: Mapping[str, Any], names: Mapping[str, tuple[str, str]]
) -> dict[str, list[str]]:
    return {
        title: [f"[{tag}] {name.upper():<7}: {value:.4f}" for name, value in values.items()]
        for key, (tag, title) in names.items()
        if (values := figures[key])
    }


def join_sections(sections: Mapping[str, list[str]]) -> str:
    return "\n\n".join("\n".join([f"== {title}", *lines]) for title, lines in sections.items())


def format_memory(memory: Mapping[str, int | None]) -> str:
    peak, outside = memory["peak_bytes"], memory["outside_torch_bytes"]
    if peak is None or outside is None:
        return "n/a"
    text = f"{peak / GIB:.2f} GiB in torch + {outside / GIB:.2f} outside it"
    if budget := memory["budget_bytes"]:
        text += f", of a budget of {budget / GIB:.2f}"
    return text


def _engine_lines(report: Mapping[str, Any]) -> Iterator[str]:
    engine, world, machine = report["engine"], report["world_info"], report["machine"]
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    yield line("Model", engine["model"])
    yield line("Device", f"{machine['name']} ({machine['device']})")
    if has_ranks := world["world_size"] > 1:
        yield line("Ranks", f"{world['world_size']} ({world['mode']}); the device is rank 0's")
    yield line("Versions", versions)
    yield line("Dtype", engine["dtype"])
    yield line("Quantization", engine["quantization"] or "none")
    yield line("KV Cache Dtype", engine["kv_cache_dtype"])
    yield line("Max Sequence Length", engine["max_sequence_length"])
    yield line("Max Runtime Batch Size", world["max_batch_size"])
    yield line("Max Runtime Tokens", world["max_num_tokens"])
    yield line("KV cache size (tokens)", report["kv_cache"]["capacity_tokens"])
    yield line("Start-up time (sec)", f"{report['startup']['total_s']:.1f}")
    elsewhere = "n/a: it is held by the ranks' processes"
    yield line("Peak device memory", elsewhere if has_ranks else format_memory(report["memory"]))


def _cache_lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield line("Prefix cache hit rate", f"{report['kv_cache']['prefix_hit_rate']:.1%}")
    yield line("Preemptions", report["kv_cache"]["preemptions"])


def _limit_lines(limit: Mapping[str, Any]) -> Iterator[str]:
    if limit["share"] is None:
        yield line("Share of the limit", f"n/a: {limit['reason']}")
        return
    yield line("Memory read ceiling (GB/s)", f"{limit['read_bytes_s'] / 1e9:.1f}")
    for name, rate in limit["matmul_flop_s"].items():
        yield line(f"Matmul ceiling, {name} (TFLOP/s)", f"{rate / 1e12:.3f}")
    bounds = ", ".join(f"{name} {ms:.1f}" for name, ms in limit["bounds_ms"].items())
    yield line("Floor (ms)", f"{limit['floor_ms']:.1f} (the largest of {bounds})")
    yield line("Share of the limit", f"{limit['share']:.1%}")
    if even := limit.get("share_with_even_routing"):
        yield line("The same, with even routing", f"{even:.1%}")
    if left_out := limit.get("leaves_out"):
        yield line("The floor leaves out", left_out)


def labelled(figures: Mapping[str, Any], labels: Mapping[str, str]) -> list[str]:
    return [line(label, figures[key]) for key, label in labels.items() if key in figures]


def line(label: str, value: object) -> str:
    if isinstance(value, float):
        value = f"{value:.4f}"
    return f"{label + ':':<{LABEL_WIDTH}}{'n/a' if value is None else value}"
