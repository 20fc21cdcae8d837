"""The layout of the offline jobs' reports."""

from collections.abc import Mapping


def format_rows(rows: Mapping[str, str], label_width: int = 18) -> str:
    """A line for each label and its text."""
    return "".join(f"{label:<{label_width}}{text}\n" for label, text in rows.items())
