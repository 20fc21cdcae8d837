"""Reading the JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from tokenmill.config.files import read_text
from tokenmill.errors import FileError, ModelError


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in `path`. Every fault is a ModelError that names the file."""
    try:
        content = json.loads(read_text(path), object_hook=_untagged)
    except FileError as error:
        raise ModelError(str(error)) from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def _untagged(fields: dict[str, Any]) -> Any:
    """transformers saves the floats that JSON lacks as objects."""
    tag = fields.get("__float__") if len(fields) == 1 else None
    return float(tag) if tag in ("Infinity", "-Infinity", "NaN") else fields
