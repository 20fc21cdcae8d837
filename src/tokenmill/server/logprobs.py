"""Log-probabilities in the shapes of OpenAI's two APIs, and of vLLM's for prompts."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from tokenmill.engine.logprobs import Entry
from tokenmill.outputs import Logprob
from tokenmill.text.decoding import TokenBytes

FLOOR = -9999.0  # JSON has no minus infinity
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class LogprobWriter:
    """`count` is how many of the likeliest tokens the client asked for."""

    def __init__(self, token_bytes: TokenBytes | None, count: int, *, as_ids: bool) -> None:
        self._token_bytes = token_bytes
        self._count = count
        self._as_ids = as_ids or token_bytes is None

    def for_chat(self, tokens: Sequence[int], entries: Sequence[Entry]) -> dict[str, Any]:
        content = []
        for token, entry in zip(tokens, entries, strict=True):
            likeliest = sorted(entry, key=lambda each: entry[each].rank)
            # A tie can give the actual token the rank of one of those that were listed instead.
            top = likeliest if len(entry) == self._count else [t for t in likeliest if t != token]
            described = [self._describe(each, entry[each]) for each in top[: self._count]]
            content.append(self._describe(token, entry[token]) | {"top_logprobs": described})
        return {"content": content, "refusal": None}

    def for_completion(
        self, tokens: Sequence[int], entries: Sequence[Entry | None], offsets: Iterable[int]
    ) -> dict[str, list[Any]]:
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [
                None if entry is None else _floored(entry[token])
                for token, entry in zip(tokens, entries, strict=True)
            ],
            "top_logprobs": [
                None if entry is None else self._by_name(token, entry)
                for token, entry in zip(tokens, entries, strict=True)
            ],
            "text_offset": list(offsets),
        }

    def offsets(self, tokens: Sequence[int], start: int) -> list[int]:
        """The character at which each token begins, and then where the last one ends."""
        lengths = (len(self._bytes(t).translate(None, _CONTINUATION_BYTES)) for t in tokens)
        return list(accumulate(lengths, initial=start))

    def _describe(self, token: int, logprob: Logprob) -> dict[str, Any]:
        spelt = list(self._bytes(token)) if self._token_bytes is not None else None
        return {"token": self._name(token), "logprob": _floored(logprob), "bytes": spelt}

    def _by_name(self, actual: int, entry: Entry) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in sorted(entry.items(), key=lambda item: item[1].rank):
            if token == actual or logprob.rank <= self._count:
                named.setdefault(self._name(token), _floored(logprob))  # two may read alike
        return named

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


def for_prompt(entries: Sequence[Entry | None], count: int) -> list[dict[int, Any] | None]:
    """An entry's first token is the actual one."""
    return [
        entry
        and {
            token: {
                "logprob": _floored(each),
                "rank": each.rank,
                "decoded_token": each.decoded_token,
            }
            for index, (token, each) in enumerate(entry.items())
            if index == 0 or each.rank <= count
        }
        for entry in entries
    ]


def _floored(logprob: Logprob) -> float:
    return logprob.logprob if logprob.logprob > FLOOR else FLOOR  # NaN too
