"""From the text of a reply to reasoning, content and tool calls."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace

from tokenmill.text.replies.calls import CallReader
from tokenmill.text.replies.cursor import BLANKS, Cursor, Step
from tokenmill.text.replies.events import CallStart, Content, Event, Reasoning
from tokenmill.text.replies.reasoning import ReasoningFormat
from tokenmill.text.tool_formats import ToolFormat


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What one request's reply may hold."""

    reasoning: ReasoningFormat | None = None
    opened: bool = False  # the prompt ends inside the reasoning
    mid_thought: bool = False  # and holds its first words
    tool_format: ToolFormat | None = None
    names: Collection[str] = ()
    only_calls: bool = False  # a grammar allows no other answer
    verbatim: bool = False  # a grammar shapes the answer, so nothing in it is a marker

    @property
    def markers(self) -> list[str]:
        formats = (self.reasoning, self.tool_format)
        return [marker for each in formats if each for marker in each.markers]


class ReplyParser:
    """Takes one reply in pieces. The events, joined, are the same wherever it is cut."""

    def __init__(self, expected: Expected) -> None:
        self.reasoning_was_answer = False
        self._expected = expected
        self._cursor = Cursor()
        self._events: list[Event] = []
        self._blanks: list[str] = []  # held back, as those before a marker are dropped
        self._calls = (
            CallReader(self._cursor, expected.tool_format, expected.names, self._add_call)
            if expected.tool_format
            else None
        )
        self._after_call = False
        self._steps = self._reply()

    def push(self, text: str) -> list[Event]:
        self._cursor.feed(text)
        next(self._steps, None)
        events, self._events = self._events, []
        return _merged(events) if len(events) > 1 else events

    def finish(self, *, complete: bool) -> list[Event]:
        """`complete`: the model ended the reply itself, and no cap or stop string cut it short.

        If it did so without closing its reasoning, that was the answer. It is then given again,
        as content and calls, and `reasoning_was_answer` is set.
        """
        self._cursor.ended, self._cursor.complete = True, complete
        return self.push("")

    def _reply(self) -> Step[None]:
        tags = self._expected.reasoning
        gap = yield from self._cursor.spaces()
        stray: tuple[str, ...] = ()
        if tags and ((yield from self._cursor.take(tags.start)) or self._expected.opened):
            self._add_reasoning(gap if self._expected.mid_thought else "")
            yield from self._reasoning(tags)
            gap, stray = (yield from self._gap_after(tags)), tags.answer_tags
        elif tags and (yield from self._cursor.peek(tags.end, *tags.answer_tags)):
            gap, stray = (yield from self._gap_after(tags)), tags.answer_tags
        elif tags:
            stray = (tags.end,)  # the model may reason without saying so first
        yield from self._answer(gap, stray)

    def _reasoning(self, tags: ReasoningFormat) -> Step[None]:
        cursor = self._cursor
        yield from cursor.spaces()
        thoughts = cursor.record = []
        closed = yield from cursor.until((tags.end,), self._add_reasoning)
        cursor.record = None
        self._blanks.clear()
        if not closed and cursor.complete:
            self.reasoning_was_answer = True
            cursor.feed("".join(thoughts))

    def _gap_after(self, tags: ReasoningFormat) -> Step[str]:
        """Skip tags and blank lines. Returns the indentation of the answer's first line."""
        gap = ""
        while (yield from self._cursor.take(tags.end, *tags.answer_tags)):
            gap = yield from self._cursor.spaces()
        _, newline, indentation = gap.rpartition("\n")
        return indentation if newline or self._expected.verbatim else ""

    def _answer(self, gap: str, stray: tuple[str, ...]) -> Step[None]:
        cursor, calls = self._cursor, self._calls
        self._add_content(gap)
        if self._expected.verbatim:
            if calls:
                yield from self._read_calls(calls, (yield from cursor.take(*calls.format.openers)))
            if not (calls and calls.count):
                yield from cursor.until((), self._add_content)
        elif calls and calls.format.bare:
            yield from self._read_calls(calls, None)
        markers = (*stray, *(calls.format.markers if calls else ()))
        while marker := (yield from cursor.until(markers, self._add_content)):
            yield from cursor.take(marker)
            if calls and marker in calls.format.openers:
                yield from self._read_calls(calls, marker)
        if not self._after_call:
            self._release(Content, "")

    def _read_calls(self, calls: CallReader, opener: str | None) -> Step[None]:
        if not (opener or calls.format.bare):
            return
        rest = yield from calls.read(marked=bool(opener))
        cut_off = self._cursor.ended and not self._cursor.complete
        if cut_off and (opener or calls.count):
            return  # the beginning of a call is of no use to anyone
        if opener or calls.count:
            for marker in calls.format.markers:
                rest = rest.replace(marker, "")
        self._add_content(rest)

    def _add_call(self, event: Event) -> None:
        self._blanks.clear()
        self._after_call = True
        self._events.append(event)

    def _add_reasoning(self, text: str) -> None:
        self._add_text(Reasoning, text)

    def _add_content(self, text: str) -> None:
        if self._expected.only_calls:
            return  # it can only be a piece of a call that was cut off
        self._add_text(Content, text)
        self._after_call &= not text.strip(BLANKS)

    def _add_text(self, kind: type[Reasoning | Content], text: str) -> None:
        if visible := text.rstrip(BLANKS):
            self._release(kind, visible)
        self._blanks.append(text[len(visible) :])

    def _release(self, kind: type[Reasoning | Content], text: str) -> None:
        if text := "".join(self._blanks) + text:
            self._events.append(kind(text))
        self._blanks.clear()


def _merged(events: list[Event]) -> list[Event]:
    """Neighbours of a kind become one. Two calls' arguments have a `CallStart` between them."""
    merged: list[Event] = []
    for _, group in itertools.groupby(events, type):
        run = list(group)
        texts = [each for each in run if not isinstance(each, CallStart)]
        merged += [replace(texts[0], text="".join(each.text for each in texts))] if texts else run
    return merged
