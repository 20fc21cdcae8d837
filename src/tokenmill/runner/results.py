"""What a step yields, and its way back to the host."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenmill.runner.scores import PromptLogprobs, TokenLogprobs

DeviceLogprobs = tuple[Tensor, ...]  # ids, values and ranks


@dataclass(frozen=True)
class StepResult:
    tokens: list[int]
    logprobs: TokenLogprobs | None
    prompt_logprobs: list[PromptLogprobs]
    seconds: float | None = None  # if it was timed


class Stopwatch:
    """From now to `stop`, on the device: work that was queued earlier does not count."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._stop = self._now()

    def stop(self) -> None:
        self._stop = self._now()

    def seconds(self) -> float:
        """Once the device has passed the stop."""
        start, stop = self._start, self._stop
        return float(start.elapsed_time(stop) / 1000 if self._on_gpu else stop - start)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


class PendingResult:
    """Starts the copies to the host at once; only `wait` blocks."""

    def __init__(
        self,
        tokens: Tensor,
        logprobs: DeviceLogprobs | None,
        prompt_logprobs: list[tuple[int, int, DeviceLogprobs]],
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._stopwatch = stopwatch
        if stopwatch is not None:
            stopwatch.stop()
        self._tokens = _to_host(tokens)
        self._logprobs = _logprobs_to_host(logprobs) if logprobs else None
        self._prompt_logprobs = [
            PromptLogprobs(sequence_id, position, _logprobs_to_host(scores))
            for sequence_id, position, scores in prompt_logprobs
        ]
        self._copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def wait(self) -> StepResult:
        if self._copied is not None:
            self._copied.synchronize()
        seconds = self._stopwatch.seconds() if self._stopwatch else None
        return StepResult(self._tokens.tolist(), self._logprobs, self._prompt_logprobs, seconds)


def join_logprobs(parts: Sequence[DeviceLogprobs]) -> DeviceLogprobs:
    return tuple(torch.cat(column) for column in zip(*parts, strict=True))


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)


def _logprobs_to_host(logprobs: DeviceLogprobs) -> TokenLogprobs:
    return TokenLogprobs(*(_to_host(tensor).numpy() for tensor in logprobs))
