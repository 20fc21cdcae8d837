"""Prometheus metrics, under the names that vLLM's and TensorRT-LLM's dashboards query."""

import time
from collections.abc import Iterator, Sequence
from copy import copy

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenmill.engine.report import StepReport
from tokenmill.engine.request import Request
from tokenmill.scheduler.scheduler import SchedulerStats

_PREFIX = "vllm:"


def _scale(steps: Sequence[float], powers: range) -> list[float]:
    return [float(f"{step}e{power}") for power in powers for step in steps]


_SECONDS = _scale((1, 2.5, 5, 7.5), range(-3, 4))
_COUNTS = _scale((1, 2, 5), range(7))
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "From one token of a choice to its next.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_time_per_output_token_seconds": "Decode time for each token after the first.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in a choice.",
    "request_max_num_generation_tokens": "Tokens in a request's longest choice.",
    "request_params_n": "Choices asked for.",
    "request_params_max_tokens": "The cap on a choice's tokens.",
}
# Other names for the same numbers: vLLM's earlier ones, and where TensorRT-LLM's differ.
_ALSO_IN_VLLM = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
}
_INSTEAD_IN_TRTLLM = {
    "kv_cache_usage_perc": "kv_cache_utilization",
    "gpu_prefix_cache_hit_rate": "kv_cache_hit_rate",
    "request_time_per_output_token_seconds": "time_per_output_token_seconds",
}


class Metrics:
    """Belongs to the event loop."""

    def __init__(self, model_name: str, stats: SchedulerStats) -> None:
        self._registry = registry = CollectorRegistry()
        self._load = _Load(model_name, stats)
        registry.register(self._load)
        self._model_name = model_name
        self._histograms = {
            name: Histogram(
                name,
                meaning,
                ["model_name"],
                registry=registry,
                buckets=_SECONDS if name.endswith("seconds") else _COUNTS,
            ).labels(model_name)
            for name, meaning in _HISTOGRAMS.items()
        }
        self._prompt_tokens, self._generation_tokens = (
            Counter(name, meaning, ["model_name"], registry=registry).labels(model_name)
            for name, meaning in [
                ("prompt_tokens", "Tokens in prompts that have been computed."),
                ("generation_tokens", "Tokens generated."),
            ]
        )
        self._endings = Counter(
            "request_success",
            "Choices that have ended.",
            ["model_name", "finished_reason"],
            registry=registry,
        )
        for reason in ("stop", "length", "abort", "error"):
            self._endings.labels(model_name, reason)
        self._process = ProcessCollector(registry=None)
        self._unanswered: dict[int, Request] = {}  # by sequence, as is the next
        self._last_token_time: dict[int, float] = {}

    def on_open(self, request: Request) -> None:
        self._unanswered |= dict.fromkeys(request.sequence_ids, request)

    def on_step(self, report: StepReport, stats: SchedulerStats) -> None:
        self._load.stats = stats
        now, last_times = time.monotonic(), self._last_token_time
        observe_gap = self._histograms["inter_token_latency_seconds"].observe
        wanted = 0  # tokens still come for a while after a stop string or an abort
        for new in report.tokens:
            if (last := last_times.get(new.sequence_id)) is not None:
                observe_gap(now - last)
            elif (request := self._unanswered.pop(new.sequence_id, None)) is not None:
                self._observe(time_to_first_token_seconds=now - request.arrival_time)
                if new.sequence_id == request.sequence_ids.start:
                    self._prompt_tokens.inc(len(request.prepared.prompt_token_ids))
            else:
                continue
            last_times[new.sequence_id] = now
            wanted += 1
        self._generation_tokens.inc(wanted)

    def on_finish(self, request: Request) -> None:
        for sequence_id, choice in zip(request.sequence_ids, request.choices, strict=True):
            self._unanswered.pop(sequence_id, None)
            self._last_token_time.pop(sequence_id, None)
            self._endings.labels(self._model_name, choice.finish_reason).inc()
            self._observe(request_generation_tokens=len(choice.token_ids))
        longest = max(len(choice.token_ids) for choice in request.choices)
        self._observe(
            request_prompt_tokens=len(request.prepared.prompt_token_ids),
            request_max_num_generation_tokens=longest,
            request_params_n=len(request.choices),
            request_params_max_tokens=request.prepared.max_tokens,
        )
        begun, first, last = request.scheduled_time, request.first_token_time, request.finished_time
        if begun is None or first is None or last is None:
            return
        self._observe(
            e2e_request_latency_seconds=last - request.arrival_time,
            request_queue_time_seconds=begun - request.arrival_time,
            request_prefill_time_seconds=first - begun,
            request_decode_time_seconds=last - first,
            request_inference_time_seconds=last - begun,
        )
        if longest > 1:
            self._observe(request_time_per_output_token_seconds=(last - first) / (longest - 1))

    def for_vllm(self) -> bytes:
        families = list(self._process.collect())
        for family in self._registry.collect():
            names = filter(None, [family.name, _ALSO_IN_VLLM.get(family.name)])
            families += [_renamed(family, _PREFIX + name) for name in names]
        return generate_latest(_Listed(families))

    def for_trtllm(self) -> bytes:
        families = [
            _renamed(family, "trtllm_" + _INSTEAD_IN_TRTLLM.get(family.name, family.name))
            for family in self._registry.collect()
        ]
        return generate_latest(_Listed(families))

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)


class _Load(Collector):
    """The scheduler's numbers, as of its last step."""

    def __init__(self, model_name: str, stats: SchedulerStats) -> None:
        self._model_name = model_name
        self.stats = stats

    def collect(self) -> Iterator[Metric]:
        stats, gauge, counter = self.stats, GaugeMetricFamily, CounterMetricFamily
        used = 1 - stats.free_pages / stats.total_pages
        queried, hit = stats.prompt_tokens_queried, stats.prompt_tokens_hit
        for kind, name, meaning, value in [
            (gauge, "num_requests_running", "Sequences in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Sequences in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "Pages in use, from 0 to 1.", used),
            (gauge, "gpu_prefix_cache_hit_rate", "Hits over queries.", hit / max(queried, 1)),
            (counter, "prefix_cache_queries", "Prompt tokens looked up.", queried),
            (counter, "prefix_cache_hits", "Prompt tokens found in the cache.", hit),
            (counter, "num_preemptions", "Sequences put back in the queue.", stats.preemptions),
        ]:
            family = kind(name, meaning, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family


class _Listed(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _renamed(family: Metric, name: str) -> Metric:
    renamed = copy(family)
    renamed.name = name
    renamed.samples = [
        sample._replace(name=name + sample.name.removeprefix(family.name))
        for sample in family.samples
        if not sample.name.endswith("_created")
    ]
    return renamed
