"""Which examples each step learns, and how fast. A step's number is all the state there is."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.tools.train_draft.dataset import shuffled
from tokenmill.tools.train_draft.examples import Example
from tokenmill.tools.train_draft.pack import grouped

# Little data needs small steps to make enough of them.
WANTED_STEPS = 1000
FEWEST_STEP_TOKENS, MOST_STEP_TOKENS = 512, 16_384
_WARM_UP = 0.05  # of all steps


class Step(NamedTuple):
    examples: list[Example]
    learning_rate: float
    epoch: int  # from 1

    @property
    def tokens(self) -> int:
        return sum(each.lessons for each in self.examples)


def plan_steps(examples: Sequence[Example], epochs: int, peak_rate: float) -> list[Step]:
    tokens = epochs * sum(each.lessons for each in examples)
    size = min(max(tokens // WANTED_STEPS, FEWEST_STEP_TOKENS), MOST_STEP_TOKENS)
    groups = [
        (epoch, group)
        for epoch in range(1, epochs + 1)
        for group in grouped(shuffled(examples, seed=epoch), lambda each: each.lessons, size)
    ]
    count = len(groups)
    return [
        Step(group, peak_rate * min((index + 1) / (_WARM_UP * count), 1 - index / count), epoch)
        for index, (epoch, group) in enumerate(groups)
    ]


def default_learning_rate(hidden: int) -> float:
    """Adam moves each weight alike, so a layer's output moves in proportion to its width."""
    return min(0.8 / hidden, 3e-3)
