"""The images that a person names on the command line or in a chat."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from tokenmill.cli.image_parts import locate_image
from tokenmill.config.settings import Settings
from tokenmill.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_NAME = 300


def image_flag(use: str) -> Any:
    return typer.Option(metavar="FILE", help=f"An image's file or URL, {use}. May be repeated.")


def load_images(names: Sequence[str], settings: Mapping[str, Any]) -> list[Image]:
    """Decoded at once, so that a fault shows early, and a file may change or go afterwards."""
    if not names:
        return []
    from tokenmill.media.sources import MediaRules, describe, open_image  # imports an HTTP client

    # The rule against private addresses is for strangers' URLs, not for the user's own.
    rules = MediaRules.of(Settings(**{"allow_private_media_urls": True, **settings}))
    images = []
    for name in names:
        if not name:
            raise RequestError("the name of an image is empty")
        source = locate_image(name, Path())
        try:
            image = open_image(source, rules).decode()
        except RequestError as error:
            label = describe(source) if isinstance(source, str) else name[:_LONGEST_NAME]
            raise RequestError(f"image {label}: {error}") from None
        image.filename = describe(source)  # type: ignore[attr-defined]  # for later errors
        images.append(image)
    return images


def unquoted(typed: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with suppress(ValueError):
        if not os.path.lexists(typed) and len(words := shlex.split(typed)) == 1:
            return words[0]
    return typed
