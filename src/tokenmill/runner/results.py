"""What a step yields, and its way back to the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.runner.scores import PromptLogprobs, TokenLogprobs

DeviceLogprobs = tuple[Tensor, ...]  # ids, values and ranks


@dataclass(frozen=True)
class StepResult:
    tokens: list[int]
    logprobs: TokenLogprobs | None
    prompt_logprobs: list[PromptLogprobs]


class PendingResult:
    """Starts the copies to the host at once; only `wait` blocks."""

    def __init__(
        self,
        tokens: Tensor,
        logprobs: DeviceLogprobs | None,
        prompt_logprobs: list[tuple[int, int, DeviceLogprobs]],
    ) -> None:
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
        return StepResult(self._tokens.tolist(), self._logprobs, self._prompt_logprobs)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)


def _logprobs_to_host(logprobs: DeviceLogprobs) -> TokenLogprobs:
    return TokenLogprobs(*(_to_host(tensor).numpy() for tensor in logprobs))
