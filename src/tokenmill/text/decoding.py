"""Generated tokens to text, as a continuation of the prompt.

A token has no text of its own: it may hold part of a character, and SentencePiece drops the
space in front of whichever token comes first. So tokens are decoded after some context, whose
own text is then cut off.

`tokenizers.decoders.DecodeStream` works the same way, but cannot release what it holds when
generation ends, and raises when stray bytes follow a character made of byte tokens.
"""

import re
from collections.abc import Sequence

from tokenmill.text.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# Tokens that have not made a whole character by now never will; waiting on would be quadratic.
_MAX_PENDING = 32

# Byte-level vocabularies spell a visible byte as itself, and the others as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)), 256)
}


class IncrementalDecoder:
    """Turns tokens into text as they arrive, and never gives out part of a character.

    The special tokens in `keep` are shown whatever `skip_special_tokens` says.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        skip_special_tokens: bool,
        keep: frozenset[int] = frozenset(),
    ) -> None:
        self._tokenizer = tokenizer
        self._hidden = tokenizer.special_ids if skip_special_tokens else frozenset()
        if keep:
            self._hidden -= keep
        self._pending: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        for token in reversed(prompt):
            if self._shown([token]) and self._try_as_context([token]):
                break

    def push(self, token: int) -> str:
        """The text that `token` completes."""
        self._pending += self._shown([token])
        text = self.peek(self._pending)
        if text.endswith(_BROKEN) and len(self._pending) < _MAX_PENDING:
            return ""
        if self._pending:
            self._try_as_context(self._pending)
            self._pending = []
        return text

    def extend(self, tokens: list[int]) -> str:
        """The same text as pushing each token, usually from a single decode."""
        run = self._pending + self._shown(tokens)
        text = self.peek(run)
        if _BROKEN in text:
            # One stray byte token spoils the run of byte tokens around it; pushing contains it.
            return "".join(map(self.push, tokens))
        self._pending = []
        if run and not self._try_as_context(run[-1:]):
            self._try_as_context(run)
        return text

    def flush(self) -> str:
        """What is still held when generation ends; half a character shows as U+FFFD."""
        pending, self._pending = self._pending, []
        return self.peek(pending) if pending else ""

    def peek(self, tokens: list[int]) -> str:
        """The text of `tokens`, were they to follow the text given out so far."""
        text = self._decode(self._context + tokens)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(tokens)  # stray bytes spoilt the context too

    def _try_as_context(self, tokens: list[int]) -> bool:
        text = self._decode(tokens)
        if text.endswith(_BROKEN):
            return False
        self._context, self._context_text = tokens, text
        return True

    def _shown(self, tokens: list[int]) -> list[int]:
        return self._tokenizer.shown(tokens, self._hidden)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


class TokenTexts(dict[int, str]):
    """How each token reads in the middle of a text. Filled on demand."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        context = tokenizer.encode("a", add_special_tokens=False)
        self._decoder = IncrementalDecoder(tokenizer, context, skip_special_tokens=False)

    def __missing__(self, token: int) -> str:
        text = self[token] = self._decoder.peek([token])
        return text


class TokenBytes(dict[int, bytes]):
    """Each token's bytes, which may be only part of a character. Filled on demand."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._texts = TokenTexts(tokenizer)

    def __missing__(self, token: int) -> bytes:
        text = self._texts[token]
        piece = self._tokenizer.hf.convert_ids_to_tokens(token) if _BROKEN in text else ""
        if byte_token := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            self[token] = bytes.fromhex(byte_token[1])
        elif piece and _BYTE_OF.keys() >= set(piece):
            self[token] = bytes(_BYTE_OF[letter] for letter in piece)
        else:
            self[token] = text.encode()
        return self[token]
