"""The bytes of a data: URL. Its media type is ignored, as the bytes say what they are."""

import binascii
import re
from urllib.parse import unquote_to_bytes

from tokenmill.errors import RequestError
from tokenmill.media.reading.rules import MediaRules

_FORM = "data:image/png;base64,DATA"
_LONGEST_HEADER = 1024
_WHITESPACE = b" \t\n\r\f\v"
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# In pieces, as unquoting takes 20 times a piece's memory. None ends inside an escape.
_PIECE = re.compile(rb".{1,65536}[^%]{0,2}", re.DOTALL)
_STARTS_AS_BASE64 = re.compile(rb"[\w+/\s-]{16}")  # as no image's own bytes do


def read_data_url(url: str, rules: MediaRules) -> bytes:
    comma = url.find(",", 0, _LONGEST_HEADER)
    if comma < 0:
        raise RequestError(f"the data: URL has no comma before its data; write {_FORM}")
    rules.check_bytes((len(url) - comma) // 5)  # no spelling takes more characters for a byte
    payload = url[comma + 1 :].encode(errors="replace")
    is_base64 = "base64" in url[:comma].lower() or _STARTS_AS_BASE64.match(payload)
    if b"%" in payload:
        payload = b"".join(unquote_to_bytes(piece[0]) for piece in _PIECE.finditer(payload))
    if is_base64:
        return _decode_base64(payload, rules)
    rules.check_bytes(len(payload))
    return payload


def _decode_base64(payload: bytes, rules: MediaRules) -> bytes:
    digits = payload.translate(_FROM_URL_SAFE, _WHITESPACE).rstrip(b"=")
    rules.check_bytes(len(digits) * 3 // 4)
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise RequestError(f"the data: URL's base64 is not valid: {_fault(digits)}") from None


def _fault(digits: bytes) -> str:
    if digits.startswith((b"b'", b'b"')):
        return "it is written as Python prints bytes, b'...'; call .decode() on them"
    if digits.startswith(b"data:"):
        return "it begins with a second data: prefix"
    if stray := re.search(rb"[^A-Za-z0-9+/]", digits):
        return f"it has {repr(stray[0])[1:]} after {stray.start():,} characters"
    return "it is cut short"
