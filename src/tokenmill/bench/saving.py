"""Write a command's results to files, having made sure before the work that it can."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable, Mapping
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.config.saving import check_replaceable, replace_file
from tokenmill.errors import FileError, SettingsError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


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


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        known = ", ".join(_PLOT_SUFFIXES)
        raise FileError(f"cannot draw {path}: its name must end in one of {known}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise SettingsError("--plot needs matplotlib: pip install matplotlib") from None


def save_plot(path: Path, figure: Figure) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=150)
    replace_file(path, image.getvalue())
