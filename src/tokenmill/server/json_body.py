"""From the bytes of a body to a checked request."""

import codecs
from typing import TypeVar

import msgspec
import numpy as np
from pydantic import ValidationError

from tokenmill.server.errors import ApiError
from tokenmill.server.limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, MAX_JSON_VALUES
from tokenmill.server.schemas.base import Body

Schema = TypeVar("Schema", bound=Body)

_SLICE_BYTES = 2**18  # between slices, other threads get the interpreter
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def parse(body: bytes | bytearray, schema: type[Schema]) -> Schema:
    check_shape(body)
    start = len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0
    try:
        fields = msgspec.json.decode(memoryview(body)[start:])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise _explain(error) from None


def check_shape(body: bytes | bytearray) -> None:
    """Refuses JSON that is too deep or too finely divided, without parsing it."""
    if len(body) <= _SLICE_BYTES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    quotes = depth = containers = commas = 0
    open_escape = b""
    for start in range(0, len(body), _SLICE_BYTES):
        piece = (open_escape + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        marks = np.frombuffer(piece.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        marks = marks[(quotes + is_quote.cumsum()) % 2 == 0]  # those outside strings
        opens, closes = np.isin(marks, list(b"[{")), np.isin(marks, list(b"]}"))
        if depth + (opens.cumsum() - closes.cumsum()).max(initial=0) > MAX_JSON_DEPTH:
            raise ApiError(400, f"the body's JSON is nested more than {MAX_JSON_DEPTH} deep")
        quotes += is_quote.sum()
        depth += opens.sum() - closes.sum()
        containers += opens.sum()
        commas += (marks == ord(",")).sum()
        if containers > MAX_JSON_CONTAINERS:
            raise ApiError(400, f"the body has more than {MAX_JSON_CONTAINERS} arrays and objects")
        if commas >= MAX_JSON_VALUES:
            raise ApiError(400, f"the body has more than {MAX_JSON_VALUES} values")


def _explain(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False, include_context=False)[0]
    place = ".".join(map(str, first["loc"]))
    return ApiError(400, f"{place}: {first['msg']}", param=place)
