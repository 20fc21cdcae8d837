"""The form that an answer must take."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.config.declare import option, options_of, unknown_key, validated
from tokenmill.config.kinds import Kind, Several, Switch, Table, Text, Unfit
from tokenmill.errors import RequestError

MAX_GRAMMAR_LENGTH = 2**20  # characters
MAX_SCHEMA_DEPTH = 64
MAX_LISTED_CHOICES = 10_000


class _JsonObject(Kind):
    """Kept as text, which nobody can change while a request runs."""

    expected = (
        f"a JSON object of at most {MAX_GRAMMAR_LENGTH} characters, "
        f"nested at most {MAX_SCHEMA_DEPTH} deep"
    )

    def check(self, value: Any) -> str:
        if hasattr(value, "model_json_schema"):  # a pydantic model
            value = value.model_json_schema()
        try:
            if isinstance(value, str):
                value = json.loads(_GRAMMAR_TEXT.check(value))
            if not isinstance(value, dict) or _is_deeper(value, MAX_SCHEMA_DEPTH):
                raise Unfit
            return _GRAMMAR_TEXT.check(json.dumps(value, allow_nan=False))
        except (ValueError, TypeError, RecursionError):
            raise Unfit from None


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)


class _Unicode(Text):
    """Without the halves of surrogate pairs that a Python string can hold."""

    def check(self, value: Any) -> str:
        text = super().check(value)
        if re.search("[\ud800-\udfff]", text):
            raise Unfit
        return text


_GRAMMAR_TEXT = _Unicode(MAX_GRAMMAR_LENGTH)


@validated(
    RequestError,
    lambda name: unknown_key("structured_outputs key", name, options_of(StructuredOutputsParams)),
)
@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one of the fields."""

    json: Any = option(
        None, _JsonObject(), "A JSON schema: a mapping, its text, or a pydantic model."
    )
    json_object: bool = option(False, Switch(), "Any JSON object.")
    regex: str | None = option(
        None, _GRAMMAR_TEXT, "A regular expression that the whole answer matches."
    )
    choice: tuple[str, ...] | None = option(
        None,
        Several(_Unicode(), MAX_LISTED_CHOICES, "non-empty strings"),
        "The answer is one of these.",
    )
    grammar: str | None = option(
        None, _GRAMMAR_TEXT, "A grammar in Lark, GBNF or llguidance's JSON."
    )
    structural_tag: Any = option(
        None,
        _JsonObject(),
        "Free text in which each of `triggers` must start one of `structures`, "
        "each a `begin`, a `schema` and an `end`.",
    )

    def __post_init__(self) -> None:
        names = options_of(StructuredOutputsParams)
        given = [name for name in names if getattr(self, name)]
        if len(given) != 1:
            raise RequestError(
                f"structured_outputs needs exactly one of {', '.join(names)}; "
                f"got {' and '.join(given) or 'none'}"
            )


class Structure(Table):
    """The kind of `SamplingParams.structured_outputs`."""

    expected = "StructuredOutputsParams, or a mapping of its fields"

    def check(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return StructuredOutputsParams(**super().check(value))
        if not isinstance(value, StructuredOutputsParams):
            raise Unfit
        return value
