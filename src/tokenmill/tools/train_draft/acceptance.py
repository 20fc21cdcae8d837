"""The acceptance that the engine will find, from the target's greedy answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

DRAFTS = 3  # in a step
_GRAM = 4


@dataclass(frozen=True)
class Request:
    """Its first token comes from the prefill, and is not counted."""

    tokens: int
    steps: int

    @property
    def acceptance_length(self) -> float:
        return self.tokens / self.steps


@dataclass(frozen=True)
class Acceptance:
    requests: list[Request]
    repeated_share: float  # of the answers' 4-grams

    @property
    def mean(self) -> float:
        return fmean(each.acceptance_length for each in self.requests)

    @property
    def pooled(self) -> float:
        """Long answers count for more."""
        return sum(each.tokens for each in self.requests) / sum(
            each.steps for each in self.requests
        )


def decode(is_right: Sequence[Sequence[bool]]) -> Request:
    """`is_right[j][t]`: whether a chain that has been right so far gets token t as its draft j.

    Such a chain has read the true tokens, so one unrolled pass over the answer tells all.
    """
    tokens, done, steps = len(is_right[0]), 0, 0
    while done < tokens:
        run = 0
        while run < len(is_right) and done + run < tokens and is_right[run][done + run]:
            run += 1
        done += run + 1
        steps += 1
    return Request(tokens, steps)


def repeated_share(answers: Sequence[Sequence[int]]) -> float:
    """Of all 4-grams of tokens, those that came earlier in the same answer."""
    total = distinct = 0
    for answer in answers:
        grams = [tuple(answer[start : start + _GRAM]) for start in range(len(answer) - _GRAM + 1)]
        total, distinct = total + len(grams), distinct + len(set(grams))
    return 1 - distinct / total if total else 0.0
