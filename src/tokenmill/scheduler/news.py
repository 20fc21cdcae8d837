"""What the scheduler tells of its sequences."""

from dataclasses import dataclass
from typing import NamedTuple


class NewToken(NamedTuple):
    """A token that a sequence has gained."""

    index: int  # type: ignore[assignment]  # its place among the step's sampled tokens
    sequence_id: int
    token: int
    finish_reason: str | None  # "stop" or "length" on the last token; "error" on no real token
    stop_token: int | None  # the stop id that ended the sequence; None for EOS
    num_cached: int  # prompt tokens reused from the prefix cache
    is_extra: bool = False  # it is not its sequence's first in the step: a draft before it stood


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """The present load, and counts since the start."""

    running: int
    waiting: int
    free_pages: int  # those that only the prefix cache keeps included
    total_pages: int
    preemptions: int
    prompt_tokens_queried: int
    prompt_tokens_hit: int
    drafted_runs: int = 0  # decodes that had drafts
    draft_tokens: int = 0
    accepted_tokens: int = 0
