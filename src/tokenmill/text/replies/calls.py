"""Reading tool calls, in any format of the table."""

import json
import re
from collections.abc import Callable, Collection

from tokenmill.text.replies.cursor import BLANKS, Cursor, Step
from tokenmill.text.replies.events import CallArguments, CallStart, Event
from tokenmill.text.replies.pythonic import arguments_as_json
from tokenmill.text.tool_formats import NAME, Body, Pieces, ToolFormat, to_json

ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up

_SCALAR = re.compile(r"[\w.+-]*")
_CLOSING_BRACES = re.compile("}*")


class CallReader:
    """Strict until a call is certain, lenient about the punctuation around it.

    Text is `marked` if it follows an opener or a separator. Other text is a call only if it
    names one of the tools and has arguments, in a spelling that a grammar can keep out of prose.
    """

    def __init__(
        self,
        cursor: Cursor,
        tool_format: ToolFormat,
        names: Collection[str],
        emit: Callable[[Event], None],
    ) -> None:
        self.format = tool_format
        self.count = 0
        self._cursor = cursor
        self._markers = tool_format.markers
        self._names = names
        self._quoted_names = {to_json(name) for name in names}
        self._emit = emit

    def read(self, *, marked: bool) -> Step[str]:
        """Read the calls that start here. Returns text that was read but is no part of one."""
        cursor, layout = self._cursor, self.format
        record = cursor.record = []
        has_head = yield from self._skip(layout.head)
        if marked or has_head or not layout.head:
            while (yield from self._call(marked)):
                yield from self._skip(layout.call_end)
                closed = yield from self._skip(layout.tail)
                record.clear()
                if closed:
                    break
                marked = yield from self._skip(layout.separator)
                if not marked:
                    yield from self._skip((",",))
                elif (yield from self._skip(layout.tail)) or (yield from self._is_over()):
                    record.clear()  # a separator too many
                    break
        cursor.record = None
        return "".join(record)

    def _skip(self, pieces: Pieces) -> Step[bool]:
        """Whether any of the pieces was there."""
        found = False
        for piece in filter(None, (piece.strip(BLANKS) for piece in pieces)):
            yield from self._cursor.spaces()
            found |= bool((yield from self._cursor.take(piece)))
        return found

    def _is_over(self) -> Step[bool]:
        yield from self._cursor.spaces()
        return (yield from self._cursor.at_end())

    def _call(self, marked: bool) -> Step[bool]:
        yield from self._cursor.spaces()
        if self.format.body is Body.OBJECT:
            return (yield from self._object_call(marked))
        name = yield from self._cursor.word(NAME)
        if self.format.body is Body.NAMED:
            return bool(name) and marked and (yield from self._named_call(name))
        return (
            bool(name) and (marked or name in self._names) and (yield from self._python_call(name))
        )

    def _named_call(self, name: str) -> Step[bool]:
        cursor = self._cursor
        if self.format.id_marker and (yield from cursor.take(self.format.id_marker)):
            yield from cursor.word(NAME)
        has_infix = yield from self._skip(self.format.infix)
        yield from cursor.spaces()
        if (yield from cursor.take("{")):
            yield from self._stream_arguments(name)
            return True
        is_over = (yield from cursor.peek(*self._markers, "```")) or cursor.complete
        if not (is_over and (has_infix or name in self._names)):
            return False
        self._start_call(name, "{}")
        return True

    def _python_call(self, name: str) -> Step[bool]:
        source: list[str] = []
        if not (yield from self._cursor.take("(")):
            return False
        if not (yield from self._cursor.bracketed("\"'", self._markers, source.append)):
            return False
        arguments = arguments_as_json("".join(source)[:-1])
        if arguments is not None:
            self._start_call(name, arguments)
        return arguments is not None

    def _object_call(self, marked: bool) -> Step[bool]:
        cursor = self._cursor
        if not (yield from cursor.take("{")):
            return False
        if marked:
            yield from cursor.take("{")  # Qwen 2.5 copies the doubled braces of its template
        name: str | None = None
        arguments = ""
        while key := (yield from self._key()):
            if key in ARGUMENT_KEYS and name and (yield from cursor.take("{")):
                yield from self._stream_arguments(name)
                yield from self._skip_members()
                return True
            value = yield from self._value()
            yield from self._skip((",",))
            if key == "name":
                name = _string_in(value)
                if not (marked or value in self._quoted_names):
                    return False
            elif key in ARGUMENT_KEYS:  # before the name, or not an object
                arguments = value
            elif not (marked or (key, value) == ("type", '"function"')):
                return False
        if key is None or not name or not (marked or arguments):
            return False
        if not (yield from self._close_object()):
            return False
        self._start_call(name, _as_arguments(arguments))
        return True

    def _key(self) -> Step[str | None]:
        """Read up to the next member's value. Empty if there is no member, None if it is broken."""
        yield from self._cursor.spaces()
        if not (yield from self._cursor.peek('"')):
            return ""
        key = (yield from self._value())[1:-1]
        if not (yield from self._skip((":",))):
            return None
        yield from self._cursor.spaces()
        return key

    def _value(self) -> Step[str]:
        cursor = self._cursor
        first = yield from cursor.take('"', "{", "[")
        if first is None:
            return (yield from cursor.word(_SCALAR))
        pieces = [first]
        if first == '"':
            yield from cursor.quoted('"', pieces.append)
        else:
            yield from cursor.bracketed('"', self._markers, pieces.append)
        return "".join(pieces)

    def _skip_members(self) -> Step[None]:
        while (yield from self._skip((",",))) and (yield from self._key()):
            yield from self._value()
        yield from self._close_object()

    def _close_object(self) -> Step[bool]:
        """Models lose count of braces, so any number will do."""
        return bool((yield from self._cursor.word(_CLOSING_BRACES)))

    def _stream_arguments(self, name: str) -> Step[None]:
        """Their opening brace has been read."""
        self._start_call(name, "{")
        gap = yield from self._cursor.spaces()
        if not (yield from self._cursor.peek("}")):
            self._add_arguments(gap)
        yield from self._cursor.bracketed('"', self._markers, self._add_arguments)

    def _start_call(self, name: str, arguments: str) -> None:
        self._emit(CallStart(self.count, self.format.new_id(), name))
        self.count += 1
        self._add_arguments(arguments)

    def _add_arguments(self, text: str) -> None:
        if text:
            self._emit(CallArguments(self.count - 1, text))


def _string_in(source: str) -> str | None:
    if not source.startswith('"'):
        return None
    try:
        text: str = json.loads(source, strict=False)
    except ValueError:
        return None
    return text.encode(errors="backslashreplace").decode()  # JSON can spell half a character


def _as_arguments(source: str) -> str:
    """Some models encode their arguments twice, or write null for none."""
    decoded = _string_in(source)
    text = source if decoded is None else decoded
    return "{}" if "".join(text.split()) in ("", "null", "{}") else text
