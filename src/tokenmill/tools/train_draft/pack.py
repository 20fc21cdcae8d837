"""Several lessons as one flat batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tokenmill.tools.train_draft.examples import Example
from tokenmill.tools.train_draft.teacher import Lesson

BLOCK_DRAFTS = 512


class Block(NamedTuple):
    """Drafts of one sequence that attend together, and the rows that they may see."""

    drafts: slice
    rows: slice


@dataclass(frozen=True)
class Pack:
    lesson: Lesson  # all of them, end to end
    positions: Tensor  # [rows]
    blocks: list[Block]

    @classmethod
    def of(cls, lessons: Sequence[Lesson]) -> Self:
        starts = [0, *accumulate(len(each.tokens) for each in lessons[:-1])]
        moved, blocks, done = [], [], 0
        for start, lesson in zip(starts, lessons, strict=True):
            moved.append(lesson._replace(drafting=lesson.drafting + start))
            for rows in moved[-1].drafting.cpu().split(BLOCK_DRAFTS):
                blocks.append(Block(slice(done, done + len(rows)), slice(start, int(rows[-1]) + 1)))
                done += len(rows)
        joined = Lesson._make(torch.cat(parts) for parts in zip(*moved, strict=True))
        positions = torch.cat([torch.arange(len(each.tokens)) for each in lessons])
        return cls(joined, positions.to(joined.tokens.device), blocks)


def grouped(
    examples: Iterable[Example], size: Callable[[Example], int], most: int
) -> Iterator[list[Example]]:
    """Runs whose sizes add up to `most` or less. An example that is larger goes alone."""
    group: list[Example] = []
    total = 0
    for example in examples:
        if group and total + size(example) > most:
            yield group
            group, total = [], 0
        group.append(example)
        total += size(example)
    if group:
        yield group
