"""Loading a model and streaming an answer to a person."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenmill.cli.terminal import show, tell

if TYPE_CHECKING:
    from tokenmill.engine.handle import RequestHandle
    from tokenmill.llm import LLM
    from tokenmill.outputs import RequestOutput


def load(model: str, settings: Mapping[str, Any]) -> LLM:
    if sys.stderr.isatty():
        tell(f"Loading {model}...")
    from tokenmill.llm import LLM  # takes seconds, so only after every cheap check

    return LLM(model, **settings)


def stream_answer(handle: RequestHandle, shown: list[str]) -> RequestOutput:
    """Show the first choice as it grows. `shown` keeps the pieces, should Ctrl-C end it early."""
    try:
        for update in handle:
            shown.append(update.outputs[0].text_diff)
            show(shown[-1])
    except BaseException:
        handle.abort()
        raise
    finally:
        if shown:
            show("\n")
    return handle.result()


def describe_speed(result: RequestOutput, max_tokens: int | None) -> str:
    tokens = sum(len(choice.token_ids) for choice in result.outputs)
    times = result.metrics
    assert times.first_token_time is not None and times.finished_time is not None
    seconds = max(times.finished_time - times.arrival_time, 1e-9)
    first = times.first_token_time - times.arrival_time
    line = (
        f"{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s, "
        f"the first after {first * 1000:.0f} ms"
    )
    for choice in result.outputs:
        if choice.finish_reason == "length":
            limit = "--max-tokens" if len(choice.token_ids) == max_tokens else "the context's end"
            return f"{line}; cut off by {limit}"
    return line
