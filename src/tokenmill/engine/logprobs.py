"""Log-probabilities stay in arrays until they are read. As objects they would take ten times the
memory, and make every garbage collection slow."""

from copy import deepcopy
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.outputs import Logprob
from tokenmill.runner.scores import TokenLogprobs
from tokenmill.text.decoding import TokenTexts

Entry = dict[int, Logprob]


class Scores(NamedTuple):
    """One position: the actual token, then the likeliest ones."""

    ids: NDArray[np.int32]
    values: NDArray[np.float32]
    rank: int  # of the actual token

    @classmethod
    def of(cls, table: TokenLogprobs, row: int, count: int) -> Self:
        ids, values = table.ids[row, : 1 + count], table.values[row, : 1 + count]
        return cls(ids.copy(), values.copy(), int(table.ranks[row]))

    def ranked(self, count: int | None = None) -> list[tuple[int, float, int]]:
        """(token, log-probability, rank) for the actual token and the `count` likeliest."""
        ranks = [self.rank, *range(1, len(self.ids) if count is None else 1 + count)]
        return list(zip(self.ids.tolist(), self.values.tolist(), ranks, strict=False))

    def entry(self, texts: TokenTexts | None) -> Entry:
        # An actual token among the likeliest takes its rank from there, so ties stay distinct.
        return {
            token: Logprob(value, rank, None if texts is None else texts[token])
            for token, value, rank in self.ranked()
        }


class PromptScores:
    """Whole tables, as they come. Thousands of rows take long, so the reader takes them apart."""

    def __init__(self, length: int, count: int) -> None:
        self._length = length
        self._count = count
        self._tables: list[tuple[int, TokenLogprobs]] = []
        self._entries: list[Entry | None] | None = None

    def add(self, first_position: int, table: TokenLogprobs) -> None:
        self._tables.append((first_position, deepcopy(table)))  # it may lie in pinned memory
        self._entries = None

    def rows(self) -> list[Scores | None]:
        """One for each prompt token; None for the first, and for any not yet scored."""
        rows: list[Scores | None] = [None] * self._length
        for first, table in self._tables:
            for row in range(len(table.ranks)):
                rows[first + row] = Scores.of(table, row, self._count)
        return rows

    def entries(self, texts: TokenTexts | None) -> list[Entry | None]:
        if self._entries is None:
            self._entries = [row and row.entry(texts) for row in self.rows()]
        return self._entries
