"""Reading a text that is still being written.

Each step is a generator that yields when it needs more text. So a parser reads like ordinary
code, and cannot tell where the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Emit = Callable[[str], None]

BLANKS = " \t\r\n"
_SPACES = re.compile(f"[{BLANKS}]*")


class Cursor:
    """Never goes back, and keeps no more unread text than could begin a marker."""

    def __init__(self) -> None:
        self.ended = False
        self.complete = False  # it ended because the model was done
        self.record: list[str] | None = None  # while this is a list, all that is read joins it
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def peek(self, *literals: str) -> Step[str | None]:
        """The one of `literals` that comes next. None of them may begin another."""
        while True:
            for literal in literals:
                if self._text.startswith(literal, self._at):
                    return literal
            left = len(self._text) - self._at
            if self.ended or not any(
                left < len(literal) and self._text.endswith(literal[:left]) for literal in literals
            ):
                return None
            yield

    def take(self, *literals: str) -> Step[str | None]:
        found = yield from self.peek(*literals)
        return self._advance(len(found)) if found else None

    def at_end(self) -> Step[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def run(self, pattern: re.Pattern[str], emit: Emit) -> Step[None]:
        """Pass on a run of characters. `pattern` is a class of them, with a star."""
        while True:
            match = pattern.match(self._text, self._at)
            if match and match.end() > self._at:
                emit(self._advance(match.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def word(self, pattern: re.Pattern[str]) -> Step[str]:
        pieces: list[str] = []
        yield from self.run(pattern, pieces.append)
        return "".join(pieces)

    def spaces(self) -> Step[str]:
        return self.word(_SPACES)

    def until(self, stops: tuple[str, ...], emit: Emit) -> Step[str | None]:
        """Pass on text up to the first of `stops`, which stays unread. None at the text's end."""
        harmless = _cannot_begin(stops)
        while True:
            yield from self.run(harmless, emit)
            if found := (yield from self.peek(*stops)):
                return found
            if not (character := self._advance(1)):
                return None
            emit(character)

    def quoted(self, quote: str, emit: Emit) -> Step[bool]:
        """Pass on the rest of a string, with its closing quote. False if there is none."""
        while stop := (yield from self.until((quote, "\\"), emit)):
            emit(self._advance(1))
            if stop == quote:
                return True
            if not (yield from self.at_end()):
                emit(self._advance(1))
        return False

    def bracketed(self, quotes: str, markers: Sequence[str], emit: Emit) -> Step[bool]:
        """Pass on text until the open bracket closes. False if a marker or the end comes first."""
        depth, stops = 1, (*"()[]{}", *quotes, *markers)
        while depth:
            if not (yield from self.until(stops, emit)) or (yield from self.peek(*markers)):
                return False
            emit(character := self._advance(1))
            if character in quotes:
                yield from self.quoted(character, emit)
            else:
                depth += 1 if character in "([{" else -1
        return True

    def _advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self.record is not None:
            self.record.append(text)
        return text


@functools.cache
def _cannot_begin(stops: tuple[str, ...]) -> re.Pattern[str]:
    firsts = re.escape("".join(stop[0] for stop in stops))
    return re.compile(f"[^{firsts}]*" if stops else "(?s:.*)")
