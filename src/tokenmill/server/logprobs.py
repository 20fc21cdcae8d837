"""Log-probabilities in the shapes of OpenAI's two APIs, and of vLLM's for prompts.

Each position is encoded at once. Encoding a million small objects in one call would hold the
interpreter for a second.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import msgspec

from tokenmill.engine.logprobs import Scores
from tokenmill.outputs import finite_logprob
from tokenmill.text.decoding import TokenBytes

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class LogprobWriter:
    """`count` is how many of the likeliest tokens the client asked for."""

    def __init__(self, token_bytes: TokenBytes | None, count: int, *, as_ids: bool) -> None:
        self._token_bytes = token_bytes
        self._count = count
        self._as_ids = as_ids or token_bytes is None

    def for_chat(self, rows: Sequence[Scores]) -> dict[str, Any]:
        content = []
        for row in rows:
            actual, *top = (self._describe(token, value) for token, value, _ in row.ranked())
            content.append(_encoded(actual | {"top_logprobs": top}))
        return {"content": content, "refusal": None}

    def for_completion(
        self, tokens: Sequence[int], rows: Sequence[Scores | None], offsets: list[int]
    ) -> dict[str, list[Any]]:
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [row and finite_logprob(float(row.values[0])) for row in rows],
            "top_logprobs": [row and self._by_name(row) for row in rows],
            "text_offset": offsets,
        }

    def for_prompt(self, rows: Sequence[Scores | None]) -> list[msgspec.Raw | None]:
        return [row and self._by_id(row) for row in rows]

    def offsets(self, tokens: Sequence[int], start: int) -> list[int]:
        """The character at which each token begins, and then where the last one ends."""
        lengths = (len(self._bytes(t).translate(None, _CONTINUATION_BYTES)) for t in tokens)
        return list(accumulate(lengths, initial=start))

    def _describe(self, token: int, value: float) -> dict[str, Any]:
        spelt = list(self._bytes(token)) if self._token_bytes is not None else None
        return {"token": self._name(token), "logprob": finite_logprob(value), "bytes": spelt}

    def _by_name(self, row: Scores) -> msgspec.Raw:
        actual, *top = row.ranked(self._count)
        named: dict[str, float] = {}
        for token, value, _ in [*top, actual]:
            named.setdefault(self._name(token), finite_logprob(value))  # two may read alike
        return _encoded(named)

    def _by_id(self, row: Scores) -> msgspec.Raw:
        return _encoded(
            {
                token: {
                    "logprob": finite_logprob(value),
                    "rank": rank,
                    "decoded_token": self._name(token),
                }
                for token, value, rank in row.ranked(self._count)
            }
        )

    def _name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        spelt = self._bytes(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:  # part of a character, which OpenAI writes this way
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)

    def _bytes(self, token: int) -> bytes:
        return b"" if self._token_bytes is None else self._token_bytes[token]


def _encoded(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
