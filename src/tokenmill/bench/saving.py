"""Write a report to a file, having made sure before the run that it can be written."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenmill.errors import FileError


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    """Leaves the file as it was, so that a run that fails does not destroy an earlier report."""
    try:
        existed = path.exists()
        for source in inputs:
            if existed and source.exists() and path.samefile(source):
                raise FileError(f"the report would overwrite {source}; give it another name")
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None


def save_report(path: Path, report: Mapping[str, Any]) -> None:
    try:
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
