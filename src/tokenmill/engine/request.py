"""A request's state, written by the engine's thread and read by the caller's."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from tokenmill.engine.choice import Choice
from tokenmill.engine.logprobs import PromptScores
from tokenmill.engine.prompts import PreparedRequest
from tokenmill.errors import TokenmillError
from tokenmill.outputs import RequestMetrics, RequestOutput
from tokenmill.text.decoding import TokenTexts
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Request:
    """Nothing is queued for readers. They wait for a change and then take a snapshot, so a slow
    one gets several steps' tokens at once and costs no memory.

    Writers hold `lock`, except to append a token that needs no other work.
    """

    def __init__(
        self, prepared: PreparedRequest, tokenizer: Tokenizer | None, *, streaming: bool
    ) -> None:
        # A handle may be kept for long, and must not keep the images.
        self.prepared = replace(prepared, sketch=None) if prepared.sketch else prepared
        self.streaming = streaming
        self.choices = [
            Choice(index, prepared, tokenizer, streaming=streaming)
            for index in range(prepared.params.n)
        ]
        self.sequence_ids = range(0)  # one for each choice, given on submission
        self.prompt_scores = None
        if (count := prepared.params.prompt_logprobs) is not None:
            self.prompt_scores = PromptScores(len(prepared.prompt_token_ids), count)
        self.token_texts: TokenTexts | None = None  # to name the tokens of log-probabilities
        self.num_cached_tokens = 0
        self.arrival_time = time.monotonic()
        self.scheduled_time: float | None = None
        self.first_token_time: float | None = None
        self.finished_time: float | None = None
        self.error: TokenmillError | None = None
        self.on_finish: Callable[[], None] | None = None
        self.on_leaving_line: Callable[[], None] | None = None  # admitted, or ended before that
        self.lock = threading.Lock()
        self._open_choices = len(self.choices)
        self._version = 0
        self._changed: Future[None] | None = None
        self._ended: Future[None] | None = None

    @property
    def id(self) -> str:
        return str(self.sequence_ids.start)

    @property
    def finished(self) -> bool:
        return self.finished_time is not None

    # The reader's side. A future serves threads and event loops alike; None means "already".

    def when_finished(self) -> Future[None] | None:
        with self.lock:
            if self.finished:
                return None
            self._ended = self._ended or _shared_future()
            return self._ended

    def when_newer_than(self, version: int) -> Future[None] | None:
        with self.lock:
            if self._version > version:
                return None
            self._changed = self._changed or _shared_future()
            return self._changed

    def snapshot(self, seen: Sequence[tuple[int, int]] = ()) -> tuple[int, RequestOutput]:
        """Its version and state. `seen` has the tokens and characters each choice has shown."""
        seen = seen or [(0, 0)] * len(self.choices)
        scores, texts = self.prompt_scores, self.token_texts
        with self.lock:
            return self._version, RequestOutput(
                request_id=self.id,
                prompt=self.prepared.prompt,
                prompt_token_ids=self.prepared.prompt_token_ids.copy(),
                prompt_logprobs=scores.entries(texts) if scores else None,
                outputs=[choice.snapshot(*seen[choice.index], texts) for choice in self.choices],
                finished=self.finished,
                num_cached_tokens=self.num_cached_tokens,
                metrics=RequestMetrics(
                    arrival_time=self.arrival_time,
                    first_token_time=self.first_token_time,
                    finished_time=self.finished_time,
                    acceptance_length=self._acceptance_length(),
                ),
            )

    def _acceptance_length(self) -> float | None:
        decoded = sum(len(choice.token_ids) - 1 for choice in self.choices if choice.token_ids)
        steps = decoded - sum(choice.num_extra for choice in self.choices)
        return decoded / steps if steps else None

    # The writer's side.

    def note_admission(self, when: float) -> None:
        self.scheduled_time = self.scheduled_time or when
        self._leave_line()

    def record(self, choice: Choice, now: float) -> None:
        """Call under `lock` after changing a choice; `announce` must follow outside it."""
        if choice.finish_reason is not None:
            self._open_choices -= 1
            if not self._open_choices:
                self.finished_time = now
        if self.streaming or self.finished:
            self._version += 1

    def announce(self) -> None:
        """Wakes the readers."""
        if not (self.streaming or self.finished):
            return
        with self.lock:
            changed, self._changed = self._changed, None
        if changed is not None:
            changed.set_result(None)
        if self.finished:
            self._announce_end()

    def fail(self, error: TokenmillError) -> None:
        if self.finished:
            return
        with self.lock:
            for choice in self.choices:
                choice.finish_reason = choice.finish_reason or "error"
            self.error = error
            self.finished_time = time.monotonic()
            self._version += 1
        self.announce()

    def _leave_line(self) -> None:
        on_leaving_line, self.on_leaving_line = self.on_leaving_line, None
        if on_leaving_line is not None:
            on_leaving_line()

    def _announce_end(self) -> None:
        self._leave_line()
        if self._ended is not None:
            self._ended.set_result(None)
        on_finish, self.on_finish = self.on_finish, None  # it refers back to this request
        if on_finish is not None:
            try:
                on_finish()
            except Exception:
                logger.exception("the on_finish callback of request %s failed", self.id)


def _shared_future() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # so that one reader giving up cannot cancel it for all
    return future
