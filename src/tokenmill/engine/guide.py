"""The tokens that one constrained sequence may take next."""

from collections.abc import Iterable
from copy import copy
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from tokenmill.errors import RequestError
from tokenmill.scheduler.sequence import SequenceSpec
from tokenmill.text.grammar import Grammars, error_of

Bits = NDArray[np.int32]  # token t is bit t % 32 of word t // 32


class Guide:
    """Follows a sequence's tokens under its constraint. Making one can take a second."""

    def __init__(self, spec: SequenceSpec, grammars: Grammars | None, vocab_size: int) -> None:
        assert spec.constraint is not None
        constraint, params = spec.constraint, spec.params
        self.spec = spec
        self.matcher: LLMatcher | None = None
        if constraint.grammar is not None:
            if grammars is None:
                raise RequestError("structured output needs a tokenizer")
            self.matcher = grammars.matcher(constraint.grammar)
        self._vocab_size = vocab_size
        self._output: list[int] = []

        # By the length of a beginning, and then by that beginning: the tokens that must not follow.
        self._banned: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for *beginning, last in constraint.banned:
            endings = self._banned.setdefault(len(beginning), {})
            endings.setdefault(tuple(beginning), []).append(last)
        allowed = constraint.allowed_token_ids
        self._allowed = None if allowed is None and self.matcher else _pack(allowed, vocab_size)
        self._stop_ids = spec.eos_ids.union(params.stop_token_ids)
        self._ignored_ids = spec.eos_ids - set(params.stop_token_ids) if params.ignore_eos else ()

    def follow(self, tokens: list[int]) -> None:
        """Catch up with the sequence, whose prompt leads `tokens`."""
        self.take(tokens[len(self.spec.prompt) + len(self._output) :])

    def take(self, new: list[int]) -> None:
        self._output += new
        if self.matcher and new:
            self.matcher.consume_tokens(new)

    def fork(self) -> Self:
        """A copy for following drafts, which may be wrong. Not every grammar can roll back."""
        other = copy(self)
        other._output = self._output.copy()
        other.matcher = self.matcher and self.matcher.deep_copy()
        return other

    def goes_on_after(self, token: int, bits: Bits) -> bool:
        """Whether this mask allows the token, and another can follow it."""
        return self._allows(bits, token) and token not in self._stop_ids

    def narrow(self, bits: Bits) -> None:
        """From the matcher's mask, if there is a matcher, to the tokens that may be sampled."""
        if self.matcher and self.matcher.is_error():
            raise RequestError(f"the structured output cannot go on: {error_of(self.matcher)}")
        if self._allowed is not None:
            bits &= self._allowed
        for length, endings in self._banned.items():
            if length <= len(self._output):
                beginning = tuple(self._output[len(self._output) - length :])
                self._clear(bits, endings.get(beginning, ()))

        too_early = len(self._output) < self.spec.params.min_tokens
        stops = self._clear(bits, self._stop_ids if too_early else self._ignored_ids)
        if bits.any():
            return
        if not stops and self.matcher and self.matcher.is_accepting():
            stops = list(self.spec.eos_ids)  # a complete answer ends, whatever else was asked
        if not stops:
            raise RequestError(
                f"no token can follow the answer's first {len(self._output)}: "
                "structured_outputs, allowed_token_ids and bad_words leave none between them"
            )
        bits[:] = _pack(stops, self._vocab_size)

    def _allows(self, bits: Bits, token: int) -> bool:
        return token < self._vocab_size and bool(bits[token // 32] >> token % 32 & 1)

    def _clear(self, bits: Bits, tokens: Iterable[int]) -> list[int]:
        """Returns those of `tokens` that were allowed."""
        cleared = []
        for token in tokens:
            if self._allows(bits, token):
                bits[token // 32] ^= np.int32(1) << token % 32
                cleared.append(token)
        return cleared


def _pack(tokens: Iterable[int] | None, vocab_size: int) -> Bits:
    """None stands for every token."""
    ids = np.arange(vocab_size) if tokens is None else np.fromiter(tokens, np.int64)
    flags = np.zeros(vocab_size + -vocab_size % 32, dtype=bool)
    flags[ids[ids < vocab_size]] = True
    return np.packbits(flags, bitorder="little").view(np.int32)
