"""Write a command's results to files, having made sure before the work that it can."""

import json
import os
from collections.abc import Iterable, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

from tokenmill.config.saving import check_replaceable, replace_file
from tokenmill.errors import FileError


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    check_replaceable(path)
    for source in inputs:
        if path.exists() and source.exists() and path.samefile(source):
            raise FileError(f"writing {path} would overwrite {source}; give another name")


def check_destinations(by_flag: Mapping[str, Path | None], inputs: list[Path]) -> None:
    given = {flag: path for flag, path in by_flag.items() if path}
    for path in given.values():
        check_destination(path, inputs)
    for one, other in combinations(given, 2):
        if os.path.realpath(given[one]) == os.path.realpath(given[other]):
            raise FileError(f"{one} and {other} both name {given[other]}")


def save_report(path: Path, report: Mapping[str, Any]) -> None:
    replace_file(path, (json.dumps(report, indent=2) + "\n").encode())
