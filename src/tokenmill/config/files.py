"""The one place that decodes users' files, however their editor or shell saved them."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenmill.config.declare import brief
from tokenmill.errors import FileError

StrPath = str | os.PathLike[str]
PlacedRecord = tuple[str, dict[str, Any]]  # where it stands, for messages, and its fields

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def expand_home(path: StrPath) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user."""
    with suppress(ValueError):  # a name that no user can have, such as one with a NUL
        path = os.path.expanduser(path)  # noqa: PTH111 - Path's raises for an unknown user
    return Path(path)


def read_bytes(path: StrPath, most: int = -1) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: StrPath) -> str:
    """A file's text, with no byte order mark and with every line ending as \\n."""
    return decode(read_bytes(path), str(path))


def read_start(path: StrPath, most_bytes: int) -> tuple[str, bool]:
    """As `read_text`, for a file of any size -> its first part, and whether that is all of it."""
    data = read_bytes(path, most_bytes + 1)
    if len(data) <= most_bytes:
        return decode(data, str(path)), True
    for stop in range(most_bytes - 3, most_bytes):  # the cut may fall inside a character
        with suppress(FileError):
            return decode(data[:stop], str(path)), False
    return decode(data[:most_bytes], str(path)), False


def decode(data: bytes, source: str) -> str:
    """As `read_text`, for bytes from elsewhere. `source` names them in errors."""
    encoding = _detect_encoding(data)
    try:
        text = _unify_line_ends(data.decode(encoding))
    except UnicodeDecodeError as error:
        # Legacy code pages cannot be told apart, and a wrong guess would change the text silently.
        before = _unify_line_ends(data[: error.start].decode(encoding, errors="replace"))
        line = before.count("\n") + 1
        raise FileError(
            f"{source}, line {line}: not valid {encoding.upper()} (byte {data[error.start]:#04x}); "
            "save the file as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise FileError(f"{source}, line {line}: not text (a NUL byte); save the file as UTF-8")
    # Files joined with `cat` keep a mark at the start of each part.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in its ASCII characters, whose other byte is zero. UTF-8 text has none.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(4 * min(even, odd), len(data[:4096]) // 16):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _unify_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def placed_lines(text: str, source: StrPath) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place for messages: "prompts.jsonl, line 40"."""
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield f"{source}, line {number}", line


def looks_like_json(name: StrPath, text: str) -> bool:
    has_suffix = Path(name).suffix.lower() in (".jsonl", ".ndjson", ".json")
    return has_suffix or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def parse_jsonl(text: str, source: StrPath) -> Iterator[PlacedRecord]:
    for where, line in placed_lines(text, source):
        yield where, parse_json_line(line, where)


def parse_records(text: str, source: StrPath) -> Iterator[PlacedRecord]:
    """From JSONL, or from one JSON array of objects."""
    if text.lstrip().startswith("["):
        return placed_records(parse_json(text, str(source)), source)
    return parse_jsonl(text, source)


def placed_records(records: Iterable[Any], source: StrPath) -> Iterator[PlacedRecord]:
    for number, record in enumerate(records, start=1):
        where = f"{source}, record {number}"
        if not isinstance(record, dict):
            raise FileError(f"{where}: must be a JSON object, not {brief(record)}")
        yield where, record


def parse_json_line(line: str, where: str) -> dict[str, Any]:
    if line.lstrip().startswith("["):
        raise FileError(
            f"{where}: found a JSON array, but each line must hold one object; "
            "`jq -c '.[]'` converts an array"
        )
    try:
        record = json.loads(line, object_pairs_hook=_without_repeated_keys)
    except json.JSONDecodeError as error:
        raise FileError(
            f"{where}: not valid JSON at column {error.colno} ({error.msg}); "
            "each line must hold one whole object"
        ) from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{where}: {error}") from None
    if not isinstance(record, dict):
        raise FileError(f"{where}: each line must hold one JSON object, {{...}}")
    return record


def parse_json(text: str, source: str) -> Any:
    """A whole document, which may span lines."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeated_keys)
    except json.JSONDecodeError as error:
        raise FileError(
            f"{source}, line {error.lineno}: not valid JSON at column {error.colno} ({error.msg})"
        ) from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{source}: {error}") from None


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise ValueError(f"the key {key!r} is given twice")
    return record
