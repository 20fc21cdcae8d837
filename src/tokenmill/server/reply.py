"""What chats and completions share in turning a request's progress into JSON."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tokenmill.engine.choice import Choice
from tokenmill.engine.logprobs import Scores
from tokenmill.engine.prompts import PreparedRequest
from tokenmill.engine.request import Request
from tokenmill.server.logprobs import LogprobWriter
from tokenmill.server.model import ServedModel
from tokenmill.server.schemas.generation import GenerationFields

Json = dict[str, Any]

_QUICK_VALUES = 4096  # tokens and log-probabilities; a few milliseconds of writing


class Piece(NamedTuple):
    """What a choice has gained since the last piece."""

    text: str
    token_ids: list[int]
    scores: list[Scores]
    finish_reason: str | None


class Cursor:
    """How much of one choice the client has been given. Nothing else is queued for it."""

    def __init__(self, index: int, request: Request, choice: Choice) -> None:
        self.index = index  # in the reply
        self.request = request
        self.choice = choice
        self.tokens_given = 0
        self._characters_given = 0

    @property
    def backlog(self) -> int:
        request = self.request
        if request.prompt_scores and not request.choices[0].token_ids:
            return 0  # the first choice scores the prompt for all, and has not finished it
        return len(self.choice.token_ids) - self.tokens_given

    def advance(self) -> Piece:
        choice, start = self.choice, self.tokens_given
        with self.request.lock:  # a worker thread may be reading while the event loop writes
            choice.catch_up()
            piece = Piece(
                choice.text[self._characters_given :],
                choice.token_ids[start:],
                choice.scores[start:],
                None if choice.finish_reason == "error" else choice.finish_reason,
            )
        self.tokens_given += len(piece.token_ids)
        self._characters_given += len(piece.text)
        return piece


class Reply(ABC):
    """The answer to one HTTP request: an engine request for each prompt, and their choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, model: ServedModel, fields: GenerationFields, prepared: Sequence[PreparedRequest]
    ) -> None:
        tokenizer = model.text.optional_tokenizer
        # Never `streaming`, which decodes token by token: cursors decode a chunk at a time.
        self.requests = [Request(each, tokenizer, streaming=False) for each in prepared]
        pairs = zip(self.requests, prepared, strict=True)
        self.sketches = {request: each.sketch for request, each in pairs if each.sketch}
        self.streaming = fields.stream
        choices = [(request, choice) for request in self.requests for choice in request.choices]
        self._cursors = [Cursor(index, *pair) for index, pair in enumerate(choices)]
        self._return_token_ids = fields.return_token_ids
        self._writer = partial(
            LogprobWriter, model.text.token_bytes, as_ids=fields.return_tokens_as_token_ids
        )
        self._prompt_logprobs = fields.prompt_logprobs
        self._usage_at_end = fields.stream_options.include_usage
        self._usage_always = self._usage_at_end and fields.stream_options.continuous_usage_stats
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{fields.request_id or random.randbytes(16).hex()}",
            "object": self.chunk_object if fields.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.names[0],
        }

    @property
    def is_slow_to_write(self) -> bool:
        """Whether `updates` or `whole` should now be left to a worker thread."""
        params = self.requests[0].prepared.params
        if params.prompt_logprobs is not None:
            return True
        tokens = sum(cursor.backlog for cursor in self._cursors)
        return tokens * (1 if params.logprobs is None else 4 + params.logprobs) > _QUICK_VALUES

    def updates(self) -> list[Json]:
        """A chunk for each choice that has news."""
        return [chunk for cursor in self._cursors if cursor.backlog for chunk in self._news(cursor)]

    def closing(self) -> list[Json]:
        if not self._usage_at_end:
            return []
        return [{**self._envelope, "choices": [], "usage": self._usage()}]

    @abstractmethod
    def whole(self) -> Json:
        """The unstreamed reply, once every request has finished."""

    @abstractmethod
    def _news(self, cursor: Cursor) -> list[Json]: ...

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._envelope, "choices": [choice]}
        if self._usage_at_end:
            chunk["usage"] = self._usage() if self._usage_always else None
        return chunk

    def _ending(self, cursor: Cursor, piece: Piece) -> Json:
        """The fields that end a choice's entry in either API."""
        fields: Json = {"finish_reason": piece.finish_reason}
        if piece.finish_reason:
            fields["stop_reason"] = cursor.choice.stop_reason
        if self._return_token_ids:
            fields["token_ids"] = piece.token_ids
        return fields

    def _about_prompt(self, request: Request) -> Json:
        fields: Json = {}
        if self._return_token_ids:
            fields["prompt_token_ids"] = request.prepared.prompt_token_ids
        if self._prompt_logprobs is not None and request.prompt_scores is not None:
            rows = request.prompt_scores.rows()
            fields["prompt_logprobs"] = self._writer(self._prompt_logprobs).for_prompt(rows)
        return fields

    def _usage(self) -> Json:
        prompt = sum(len(request.prepared.prompt_token_ids) for request in self.requests)
        cached = sum(request.num_cached_tokens for request in self.requests)
        completion = self._completion_tokens()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _completion_tokens(self) -> int:
        return sum(len(cursor.choice.token_ids) for cursor in self._cursors)
