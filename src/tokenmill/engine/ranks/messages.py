"""What rank 0 and another say to each other beside their steps."""

import sys
import traceback
from pathlib import Path
from typing import Any

from tokenmill.engine.process.link import Link
from tokenmill.engine.process.messages import Beat, Close, Failed, Logged
from tokenmill.engine.process.wire import Message

_WAITS_FOR_RANKS = {Link.__module__, "tokenmill.parallel.group"}


class Source(Message):
    """A folder, or a repository at the commit that rank 0 has found."""

    name: str
    revision: str


class Assignment(Message):
    rank: int
    model: Source
    tokenizer: Source | None  # if this rank needs it
    settings: dict[str, Any]
    vocab_size: int | None
    store_port: int | None  # None under torchrun


class Progress(Message):
    """A follower's heartbeat. The first says that it is ready."""

    steps: int
    busy_at: str | None


ToFollower = Assignment | Beat | Close | Failed
FromFollower = Progress | Logged | Failed


def busy_at(thread: int) -> str | None:
    """The line that a thread of this process is at, or None if it waits for another rank."""
    frames = list(traceback.walk_stack(sys._current_frames()[thread]))
    if any(frame.f_globals.get("__name__") in _WAITS_FOR_RANKS for frame, _ in frames):
        return None
    frame, line = frames[0]
    return f"{Path(frame.f_code.co_filename).name}:{line} ({frame.f_code.co_name})"
