"""How far one model's predictions are from another's, with one of the two in memory at a time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.errors import ModelError
from tokenmill.layers.linear import Linear
from tokenmill.tools.corpus import Sample
from tokenmill.tools.logits import Scorer
from tokenmill.tools.progress import progress_bar

_ROWS = 128  # of logits at a time: 64 MB, for a vocabulary of 128,000


@dataclass(frozen=True)
class Comparison:
    """Means over each token that follows another."""

    original_perplexity: float
    perplexity: float
    kl_divergence: float  # KL(original || other), in nats
    top1_agreement: float  # from 0 to 1


class Baseline:
    """The original's final hidden states and output layer: far smaller than its logits."""

    def __init__(self, original: Scorer, sample: Sample) -> None:
        self._sample = sample
        self._head = original.model.lm_head
        self._hidden = []
        with progress_bar("Running the original", sample.tokens, "tok") as progress:
            for sequence in sample.sequences:
                self._hidden.append(original.hidden(sequence)[:-1])
                progress.update(len(sequence))

    def compare(self, other: Scorer, name: str) -> Comparison:
        by_token = []
        with progress_bar(f"Running {name}", self._sample.tokens, "tok") as progress:
            for sequence, original in zip(self._sample.sequences, self._hidden, strict=True):
                hidden = other.hidden(sequence)[:-1]
                following = torch.tensor(sequence[1:], device=other.device)
                for start in range(0, len(hidden), _ROWS):
                    rows = slice(start, start + _ROWS)
                    want = _logprobs(self._head, original[rows], "the original")
                    got = _logprobs(other.model.lm_head, hidden[rows], name)
                    by_token.append(_measure(want, got, following[rows]))
                progress.update(len(sequence))
        original_loss, loss, divergence, agreement = torch.cat(by_token).double().mean(dim=0)
        perplexities = float(original_loss.exp()), float(loss.exp())
        return Comparison(*perplexities, max(0.0, float(divergence)), float(agreement))


def _logprobs(head: Linear, hidden: Tensor, name: str) -> Tensor:
    logprobs = head.forward(hidden).float().log_softmax(dim=1)
    if not math.isfinite(logprobs.amin()):
        raise ModelError(f"the logits of {name} are not finite")
    return logprobs


def _measure(want: Tensor, got: Tensor, following: Tensor) -> Tensor:
    """[tokens, 4]: both losses, the divergence, and whether the likeliest tokens agree."""
    losses = [-each.gather(1, following[:, None])[:, 0] for each in (want, got)]
    divergence = (want.exp() * (want - got)).sum(dim=1)
    agreement = (want.argmax(dim=1) == got.argmax(dim=1)).float()
    return torch.stack([*losses, divergence, agreement], dim=1)
