"""What one streamed reply says about time and tokens, or how it failed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import msgspec

from tokenmill.bench.figures import Measurement
from tokenmill.bench.serve.events import EventDecoder
from tokenmill.bench.workload import Request


@dataclass(frozen=True)
class Reply:
    measurement: Measurement
    chunk_times: list[float]  # of the chunks that held tokens
    has_usage: bool  # else its lengths are estimates
    has_cached_len: bool
    ended_early: bool


class Failure(Exception):
    """One request's. Failures are counted by `cause`; `detail` is in the server's words."""

    def __init__(self, cause: str, detail: str = "", status: int | None = None) -> None:
        super().__init__(f"{cause}: {detail}" if detail else cause)
        self.cause = cause
        self.detail = detail
        self.status = status


class _Delta(msgspec.Struct):
    role: str | None = None
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    def holds_tokens(self) -> bool:
        text, role = self.text, None
        if delta := self.delta:
            if delta.reasoning_content or delta.reasoning or delta.tool_calls:
                return True
            text, role = delta.content, delta.role
        # A token may have no text yet, but an empty chunk that opens or ends a reply is no token.
        return bool(text) or (text == "" and not role and not self.finish_reason)


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None  # of an error that is not nested under "error"


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Stream:
    """Runs for every token of every request, so it decodes only the fields that it needs."""

    def __init__(self, request: Request, submitted: float) -> None:
        self._request = request
        self._submitted = submitted
        self._events = EventDecoder()
        self._chunk_times: list[float] = []
        self._finish_time: float | None = None
        self._usage = _Usage()
        self._done = False

    def feed(self, received: bytes, now: float) -> None:
        for data in self._events.feed(received):
            if data.startswith(b"[DONE]"):
                self._done = True
            elif data:
                self._read_chunk(data, now)

    def reply(self) -> Reply:
        """Call when the server has ended the response."""
        if not self._done and self._finish_time is None:
            raise Failure("stream cut short")
        usage, prompt = self._usage, self._request.prompt
        has_usage = usage.completion_tokens is not None
        output_len = usage.completion_tokens if has_usage else len(self._chunk_times)
        times = self._chunk_times + ([] if self._finish_time is None else [self._finish_time])
        if not (output_len and times):
            raise Failure("no tokens in the reply")
        cached_len = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens
        pieces = prompt.split() if isinstance(prompt, str) else prompt
        measurement = Measurement(
            input_len=usage.prompt_tokens or len(pieces),
            output_len=output_len,
            cached_len=cached_len or 0,
            submitted=self._submitted,
            first_token=times[0],
            finished=times[-1],
        )
        return Reply(
            measurement,
            self._chunk_times,
            has_usage=has_usage,
            has_cached_len=cached_len is not None,
            ended_early=has_usage and output_len < self._request.output_len,
        )

    def _read_chunk(self, data: bytes, now: float) -> None:
        try:
            chunk = _decode_chunk(data)
        except ValueError:
            raise Failure("malformed chunk", error_message(data)) from None
        if chunk.error or (chunk.message and not chunk.choices):
            raise Failure("error in the stream", error_message(data))
        if chunk.usage:
            self._usage = chunk.usage
        for choice in chunk.choices or ():
            if choice.holds_tokens():
                self._chunk_times.append(now)
            if choice.finish_reason in ("abort", "cancelled", "error", "timeout"):
                raise Failure("error in the stream", f"finish_reason is {choice.finish_reason}")
            if choice.finish_reason:
                self._finish_time = now


def error_message(body: bytes) -> str:
    """The message in an error of OpenAI's shape or FastAPI's; any other body, whole."""
    try:
        found = msgspec.json.decode(body)
    except ValueError:
        return body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(key) or found
    return str(found)
