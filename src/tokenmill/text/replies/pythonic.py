"""Keyword arguments in Python's syntax, respelt as JSON. Nothing is evaluated.

Python's own parser will not do: models use keywords such as `from` as names, and JSON's
`true` and `null` as values.
"""

import json
import re

from tokenmill.text.tool_formats import to_json

KEYWORD = re.compile(r"[^\W\d][\w-]*")

_TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<quote>\"{{3}}|'{{3}}|["'])(?P<string>(?:\\.|(?!(?P=quote))[^\\])*+)(?P=quote)
      | (?P<keyword>{KEYWORD.pattern})\s*+=
      | ,\s*+(?=[]}})]|\Z)
      | (?P<other>[\w.+-][\w.+\s-]*+|\S)
    )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r'\\x\w{2}|\\U\w{8}|\\.|["\x00-\x1f]', re.DOTALL)
_SPELLINGS = {
    "True": "true",
    "False": "false",
    "None": "null",
    "(": "[",
    ")": "]",
    ",": ", ",
    ":": ": ",
}


def arguments_as_json(source: str) -> str | None:
    """`a=1, b='x'` or `**{"a": 1}`. None if it is neither, or holds more than literals."""
    source = source.strip()
    try:
        body = "".join(map(_respell, _TOKEN.finditer(source.removeprefix("**"))))
        text = body if source.startswith("**") else "{" + body + "}"
        value = json.loads(text, parse_int=str, parse_constant=int)  # int refuses NaN
    except (ValueError, OverflowError, RecursionError):
        return None
    if not isinstance(value, dict):
        return None
    return text if value else "{}"


def _respell(token: re.Match[str]) -> str:
    if token["quote"]:
        return '"' + _ESCAPE.sub(_respell_escape, token["string"]) + '"'
    if token["keyword"]:
        return to_json(token["keyword"]) + ": "
    other = (token["other"] or "").rstrip()  # nothing, for a trailing comma
    if other in ("'", '"'):
        raise ValueError("a string is not closed")
    return _SPELLINGS.get(other, other)


def _respell_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape[0] == "\\" and escape[1] in '"\\/bfnrtu':
        return escape
    if escape == "\\'":
        return "'"
    meaning = chr(int(escape[2:], 16)) if len(escape) > 2 else escape
    return json.dumps(meaning)[1:-1]
