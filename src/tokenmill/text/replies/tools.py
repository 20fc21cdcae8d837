"""What a request says about tools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None
    strict: bool = False


@dataclass(frozen=True)
class ToolUse:
    """The tools that may be called. A named function is one tool, required and not parallel."""

    tools: Sequence[Tool]
    required: bool
    parallel: bool
    forbidden: bool = False  # the prompt shows the tools, but none may be called
    withheld: Sequence[str] = ()  # names of other tools, which the prompt shows too
