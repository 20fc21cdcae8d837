"""Progress bars for offline jobs."""

from typing import Any

from tqdm.auto import tqdm


def progress_bar(task: str, total: int, unit: str) -> "tqdm[Any]":
    """On a terminal only, and gone once the task is done."""
    return tqdm(desc=task, total=total, unit=unit, unit_scale=True, leave=False, disable=None)
