"""Prometheus metrics, under the names that vLLM's and TensorRT-LLM's dashboards query."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from tokenmill.engine.report import StepReport
from tokenmill.engine.request import Request
from tokenmill.scheduler.news import SchedulerStats

_SECONDS = [float(f"{step}e{power}") for power in range(-3, 4) for step in (1, 2.5, 5, 7.5)]
_COUNTS = [float(f"{step}e{power}") for power in range(7) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "From a step that gave a choice tokens to the next.",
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


class _Histogram:
    """Unlike prometheus_client's, it takes a whole batch's equal gaps in one call."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.sum += value * times

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))


class Metrics:
    """Belongs to the event loop."""

    def __init__(self, model_name: str, stats: SchedulerStats) -> None:
        self.held_back: Collection[Request] = ()  # from the engine, until their images are decoded
        self._model_name = model_name
        self._stats = stats
        self._histograms = {
            name: _Histogram(_SECONDS if name.endswith("seconds") else _COUNTS)
            for name in _HISTOGRAMS
        }
        self._prompt_tokens = self._ended_tokens = 0
        self._open: set[Request] = set()
        self._endings = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._imbalance: dict[int, float] = {}  # by layer
        self._process = ProcessCollector(registry=None)
        self._unanswered: dict[int, Request] = {}  # by sequence, as is the next
        self._last_token_time: dict[int, float] = {}

    def on_open(self, request: Request) -> None:
        self._open.add(request)
        self._unanswered |= dict.fromkeys(request.sequence_ids, request)

    def on_step(self, report: StepReport, stats: SchedulerStats) -> None:
        self._stats = stats
        self._imbalance |= report.imbalance
        now, last_times = time.monotonic(), self._last_token_time
        # Tokens that still come after a stop string or an abort are in neither of these.
        sequences = {new.sequence_id for new in report.tokens}
        continued, begun = last_times.keys() & sequences, self._unanswered.keys() & sequences
        for last, count in Counter(map(last_times.__getitem__, continued)).items():
            self._histograms["inter_token_latency_seconds"].observe(now - last, count)
        for sequence_id in begun:
            request = self._unanswered.pop(sequence_id)
            self._observe(time_to_first_token_seconds=now - request.arrival_time)
            if sequence_id == request.sequence_ids.start:
                self._prompt_tokens += len(request.prepared.prompt_token_ids)
        last_times |= dict.fromkeys(continued | begun, now)

    def on_finish(self, request: Request) -> None:
        self._open.discard(request)
        self._ended_tokens += _count_generated(request)
        for sequence_id, choice in zip(request.sequence_ids, request.choices, strict=True):
            self._unanswered.pop(sequence_id, None)
            self._last_token_time.pop(sequence_id, None)
            self._endings[str(choice.finish_reason)] += 1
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
        def names(name: str) -> list[str]:
            return [f"vllm:{each}" for each in (name, _ALSO_IN_VLLM.get(name)) if each]

        return _exposition([*self._families(names), *self._process.collect()])

    def for_trtllm(self) -> bytes:
        families = self._families(lambda name: [f"trtllm_{_INSTEAD_IN_TRTLLM.get(name, name)}"])
        return _exposition(list(families))

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)

    def _families(self, spellings: Callable[[str], list[str]]) -> Iterator[Metric]:
        for kind, name, meaning, value in self._readings():
            for spelling in spellings(name):
                family = kind(spelling, meaning, labels=["model_name"])
                family.add_metric([self._model_name], *value)
                yield family
        for kind, name, meaning, label, values in self._labelled_readings():
            for spelling in spellings(name):
                family = kind(spelling, meaning, labels=["model_name", label])
                for key, each in values.items():
                    family.add_metric([self._model_name, str(key)], each)
                yield family

    def _labelled_readings(self) -> Iterator[tuple[Any, str, str, str, Mapping[Any, float]]]:
        ended = "Choices that have ended."
        yield CounterMetricFamily, "request_success", ended, "finished_reason", self._endings
        if self._imbalance:
            meaning = "(max - mean) / mean of the tokens that each rank's experts got."
            yield GaugeMetricFamily, "expert_load_imbalance", meaning, "layer", self._imbalance

    def _readings(self) -> Iterator[tuple[Any, str, str, Sequence[Any]]]:
        stats, gauge, counter = self._stats, GaugeMetricFamily, CounterMetricFamily
        used = 1 - stats.free_pages / stats.total_pages
        waiting = stats.waiting + sum(len(request.choices) for request in self.held_back)
        queried, hit = stats.prompt_tokens_queried, stats.prompt_tokens_hit
        generated = self._ended_tokens + sum(map(_count_generated, self._open))
        yield gauge, "num_requests_running", "Sequences in the batch.", [stats.running]
        yield gauge, "num_requests_waiting", "Sequences in the queue.", [waiting]
        yield gauge, "kv_cache_usage_perc", "Pages in use, from 0 to 1.", [used]
        yield gauge, "gpu_prefix_cache_hit_rate", "Hits over queries.", [hit / max(queried, 1)]
        yield counter, "prefix_cache_queries", "Prompt tokens looked up.", [queried]
        yield counter, "prefix_cache_hits", "Prompt tokens found in the cache.", [hit]
        yield counter, "num_preemptions", "Sequences put back in the queue.", [stats.preemptions]
        yield counter, "prompt_tokens", "Tokens in answered prompts.", [self._prompt_tokens]
        yield counter, "generation_tokens", "Tokens generated.", [generated]
        runs, drafts, accepted = stats.drafted_runs, stats.draft_tokens, stats.accepted_tokens
        yield counter, "spec_decode_num_drafts", "Decodes that had draft tokens.", [runs]
        yield counter, "spec_decode_num_draft_tokens", "Draft tokens verified.", [drafts]
        yield counter, "spec_decode_num_accepted_tokens", "Draft tokens that stood.", [accepted]
        length = 1 + accepted / max(runs, 1)
        yield gauge, "spec_decode_acceptance_length", "Tokens that those decodes gave.", [length]
        for name, each in self._histograms.items():
            yield HistogramMetricFamily, name, _HISTOGRAMS[name], [each.buckets(), each.sum]


def _count_generated(request: Request) -> int:
    return sum(len(choice.token_ids) for choice in request.choices)


def _exposition(families: list[Metric]) -> bytes:
    return generate_latest(SimpleNamespace(collect=lambda: families))
