"""Noticing images in a field that is not read, as a model would answer without them."""

import re
from collections.abc import Mapping
from typing import Any

_NAME = re.compile(
    r"(image|img|video)s?(_?(path|url|file)s?)?|media_paths|multi_modal_data", re.IGNORECASE
)


def find_image_field(record: Mapping[str, Any]) -> str | None:
    """The first that is not empty."""
    named = (key for key in record if isinstance(key, str) and _NAME.fullmatch(key))
    return next((key for key in named if not _is_empty(record[key])), None)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)
