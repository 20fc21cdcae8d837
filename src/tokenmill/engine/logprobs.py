"""From the device's tables of log-probabilities to the entries that callers read."""

from copy import deepcopy

from tokenmill.outputs import Logprob
from tokenmill.runner.scores import TokenLogprobs
from tokenmill.text.decoding import TokenTexts

Entry = dict[int, Logprob]


def read_logprobs(table: TokenLogprobs, row: int, count: int, texts: TokenTexts | None) -> Entry:
    """One position's entry: the actual token, then the `count` likeliest."""
    ids = table.ids[row, : 1 + count].tolist()
    values = table.values[row, : 1 + count].tolist()
    ranks = [int(table.ranks[row]), *range(1, len(ids))]
    # An actual token that is among the likeliest takes its rank from there, so ties stay distinct.
    return {
        token: Logprob(value, rank, None if texts is None else texts[token])
        for token, value, rank in zip(ids, values, ranks, strict=True)
    }


class PromptScores:
    """Tables are kept as they come. Thousands of entries take long, so the reader makes them."""

    def __init__(self, length: int, count: int, texts: TokenTexts | None) -> None:
        self._count = count
        self._texts = texts
        self._entries: list[Entry | None] = [None] * length
        self._unread: list[tuple[int, TokenLogprobs]] = []

    def add(self, first_position: int, table: TokenLogprobs) -> None:
        # Copied, as the engine's arrays may lie in pinned memory.
        self._unread.append((first_position, deepcopy(table)))

    def read(self) -> list[Entry | None]:
        """An entry for each prompt token. Later tables leave the list unchanged."""
        if self._unread:
            self._entries = self._entries.copy()
        while self._unread:
            first, table = self._unread.pop(0)
            for row in range(len(table.ranks)):
                self._entries[first + row] = read_logprobs(table, row, self._count, self._texts)
        return self._entries
