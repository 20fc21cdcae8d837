"""Images inside a prompt file's lines: where they are, and how results name them."""

import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tokenmill.config.files import expand_home

_SOURCE_KEYS = ("image", "image_url", "video", "video_url", "url", "path")


def locate_image(name: str, folder: Path) -> Path | str:
    """As the engine takes it: a file as a Path, since a string must be a URL."""
    if name.lower().startswith(("file:///", "file://localhost/")):
        return Path(unquote(urlsplit(name).path))
    if re.match(r"\w+://|data:", name, re.IGNORECASE):  # the engine says which schemes it reads
        return name
    return folder / expand_home(name)


def without_pixels(name: str) -> str:
    """A data URL becomes its digest, which still tells one image from another."""
    if not name.lstrip().lower().startswith("data:"):
        return name
    return f"sha256:{hashlib.sha256(name.encode(errors='replace')).hexdigest()}"


def with_sources(messages: Sequence[Any], change: Callable[[str], object]) -> list[Any]:
    """A copy with each image's or frame's name changed. The engine judges whatever is malformed."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        if isinstance(value, dict):
            return value | {key: changed(value[key]) for key in _SOURCE_KEYS if key in value}
        return change(value) if isinstance(value, str) else value

    def part(value: Any) -> Any:
        return changed(value) if isinstance(value, dict) else value

    return [
        each | {"content": list(map(part, each["content"]))} if _has_parts(each) else each
        for each in messages
    ]


def with_images(messages: Sequence[Any], images: Sequence[object]) -> list[Any]:
    """They fill the parts that are only {"type": "image"}, or else open the first user message."""
    rest, filled = list(images), []
    for message in messages:
        if _has_parts(message):
            parts = [_part(rest.pop(0)) if rest and _is_slot(p) else p for p in message["content"]]
            message = message | {"content": parts}
        filled.append(message)
    if not rest:
        return filled
    for index, message in enumerate(filled):
        if isinstance(message, dict) and message.get("role") == "user":
            content = message.get("content") or []
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            filled[index] = message | {"content": [*map(_part, rest), *parts]}
            return filled
    return [*filled, {"role": "user", "content": list(map(_part, rest))}]


def _has_parts(message: object) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), list)


def _is_slot(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") == "image" and not any(map(part.get, _SOURCE_KEYS))


def _part(image: object) -> dict[str, object]:
    return {"type": "image", "image": image}
