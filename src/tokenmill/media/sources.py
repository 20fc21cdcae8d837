"""From whatever stands for an image to its size, and later its pixels.

A string may come from a stranger, so it is a URL under the rules. Any other source is the program's
own. Everything here blocks, may be called from any thread, and raises only RequestError, worded to
follow a prefix that names the image.
"""

import os
import re
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from PIL.Image import Image

from tokenmill.errors import RequestError
from tokenmill.media.reading.data_urls import read_data_url
from tokenmill.media.reading.decoding import open_bytes, open_file
from tokenmill.media.reading.fetching import fetch
from tokenmill.media.reading.in_memory import is_array, open_array, open_pillow
from tokenmill.media.reading.local_files import open_file_url, open_path
from tokenmill.media.reading.opened import OpenImage
from tokenmill.media.reading.rules import MediaRules
from tokenmill.media.reading.streams import read_all

__all__ = ["MediaRules", "OpenImage", "describe", "is_remote", "open_image", "read_path"]

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{1,15}):", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^/\\]{1,255}\.\w{2,5}\Z")
_REMOTE = ("http", "https")
_LONGEST_LABEL = 100


def open_image(source: object, rules: MediaRules) -> OpenImage:
    """Fetches the file, reads its header and checks the limits. Nothing is decoded."""
    if isinstance(source, str):
        return _open_url(source.strip(), rules)
    if isinstance(source, Image):
        return open_pillow(source, rules)
    if isinstance(source, bytes | bytearray | memoryview):
        return open_bytes(bytes(source), rules)
    if isinstance(source, os.PathLike):
        return _open_path(Path(os.fsdecode(source)).absolute(), rules)
    if is_array(source):
        return open_array(source, rules)
    raise RequestError(
        "an image must be a URL, a Path, a file's bytes, a PIL image or an array, "
        f"not {type(source).__name__}"
    )


def read_path(path: Path, rules: MediaRules) -> bytes:
    with open_path(path, rules) as file:
        return read_all(file, rules)


def is_remote(source: object) -> bool:
    """Whether opening it would wait on the network."""
    return isinstance(source, str) and _scheme_of(source) in _REMOTE


def describe(source: object) -> str:
    """A short label for messages and logs, with no credentials, query or payload."""
    label = "".join(char if char.isprintable() else "?" for char in _label(source)[:4096])
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 3]}...{label[-half:]}"


def _scheme_of(text: str) -> str | None:
    match = _SCHEME.match(text)
    return match[1].lower() if match else None


def _open_url(url: str, rules: MediaRules) -> OpenImage:
    match _scheme_of(url):
        case "data":
            return open_bytes(read_data_url(url, rules), rules)
        case "http" | "https":
            return open_bytes(fetch(url, rules), rules)
        case "file":
            return open_file(partial(open_file_url, url, rules), rules)
        case None:
            raise RequestError(
                "a string must be a URL. For base64, put data:image/png;base64, in front. For a "
                "file, give a pathlib.Path in Python, or file:///PATH under "
                "allowed_local_media_path"
            )
        case scheme:
            raise RequestError(f"{scheme}: URLs are not read, only data:, http:, https: and file:")


def _open_path(path: Path, rules: MediaRules) -> OpenImage:
    with open_path(path, rules) as file:
        if not path.is_file():  # a pipe can be read only once
            return open_bytes(read_all(file, rules), rules)
    return open_file(partial(open_path, path, rules), rules)


def _label(source: object) -> str:
    if isinstance(source, str):
        return _label_text(source)
    if isinstance(source, os.PathLike):
        return Path(os.fsdecode(source)).name
    if isinstance(source, Image):
        return Path(os.fsdecode(getattr(source, "filename", None) or "")).name or "PIL image"
    return "array" if is_array(source) else type(source).__name__


def _label_text(text: str) -> str:
    scheme = _scheme_of(text)
    if scheme in _REMOTE:
        try:
            parts = urlsplit(text[:4096].strip())
            _ = parts.port  # fails if a password has a slash, and so was taken for a port
        except ValueError:
            return f"{scheme}: URL"
        return f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    if scheme in ("file", None) and (name := _FILE_NAME.search(text[-256:].strip())):
        return name[0]
    return f"{scheme}: URL" if scheme else "string"
