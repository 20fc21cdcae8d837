"""Hands what each step reports to the requests that it belongs to."""

import logging
import time
from collections.abc import Iterable

from tokenmill.engine.choice import Choice
from tokenmill.engine.logprobs import Scores
from tokenmill.engine.report import StepReport
from tokenmill.engine.request import Request
from tokenmill.errors import EngineError, RequestError
from tokenmill.runner.scores import TokenLogprobs
from tokenmill.scheduler.news import NewToken
from tokenmill.text.decoding import TokenTexts
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_NO_LOGITS = (
    "the model's logits are all NaN: its weights are damaged, or it overflows float16 "
    "and needs dtype='bfloat16'"
)


class OutputError(RequestError):
    """A request has failed through no fault of its sender."""


class Router:
    """`open` comes before the engine hears of a request; the rest runs in one thread."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._token_texts = TokenTexts(tokenizer) if tokenizer else None
        self._open: dict[int, tuple[Request, Choice]] = {}
        # Token lists of the sequences that need nothing but an append until their last token.
        self._collecting: dict[int, list[int]] = {}
        self._unwanted: list[int] = []

    def open(self, request: Request) -> None:
        if request.prepared.params.detokenize:
            request.token_texts = self._token_texts
        for sequence_id, choice in zip(request.sequence_ids, request.choices, strict=True):
            self._open[sequence_id] = request, choice

    def on_step(self, report: StepReport) -> list[int]:
        """Returns the sequences that ended here, for reasons that the scheduler cannot see."""
        self._note_prefills(report)
        now = time.monotonic()
        collecting = self._collecting
        for new in report.tokens:
            token_ids = collecting.get(new.sequence_id)
            if token_ids is not None and new.finish_reason is None and not new.is_extra:
                token_ids.append(new.token)
            else:
                self._add_token(new, report.logprobs, now)
        for sequence_id, reason in report.failures:
            if request := self._request_of(sequence_id):
                self._fail(request, RequestError(reason))
        unwanted, self._unwanted = self._unwanted, []
        return unwanted

    def on_abort(self, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            if sequence_id not in self._open:
                continue
            request, choice = self._open[sequence_id]
            try:
                with request.lock:
                    choice.finish("abort")
                    request.record(choice, time.monotonic())
            except Exception as error:
                self._fail(request, _unreadable(error))
                continue
            self._close(sequence_id)
            request.announce()

    def refuse(self, request: Request, error: RequestError) -> None:
        """Ends a request that the engine has not heard of."""
        for sequence_id in request.sequence_ids:
            self._close(sequence_id)
        request.fail(error)

    def on_stop(self, error: EngineError) -> None:
        requests = [request for request, _ in self._open.values()]
        self._open.clear()
        self._collecting.clear()
        for request in requests:
            request.fail(error)

    def _add_token(self, new: NewToken, table: TokenLogprobs | None, now: float) -> None:
        if new.sequence_id not in self._open:
            return  # it ended while this step was in flight
        request, choice = self._open[new.sequence_id]
        if new.finish_reason == "error":
            self._fail(request, OutputError(_NO_LOGITS))
            return
        try:
            with request.lock:
                if request.first_token_time is None:
                    request.first_token_time = now
                    request.num_cached_tokens = new.num_cached
                count = request.prepared.params.logprobs
                if count is not None:
                    assert table is not None
                    choice.add_scores(Scores.of(table, new.index, count))
                choice.num_extra += new.is_extra
                choice.add(new.token, new.finish_reason, new.stop_token)
                request.record(choice, now)
        except Exception as error:
            self._fail(request, _unreadable(error))
            return
        if choice.finish_reason is not None:
            self._close(new.sequence_id)
            if new.finish_reason is None:
                self._unwanted.append(new.sequence_id)
        elif choice.only_collects_tokens:
            self._collecting[new.sequence_id] = choice.token_ids
        request.announce()

    def _note_prefills(self, report: StepReport) -> None:
        for sequence_id in report.admitted:
            if request := self._request_of(sequence_id):
                request.note_admission(report.launch_time)
        for sequence_id, first_position, table in report.prompt_logprobs:
            if (request := self._request_of(sequence_id)) and request.prompt_scores:
                with request.lock:
                    request.prompt_scores.add(first_position, table)

    def _request_of(self, sequence_id: int) -> Request | None:
        return self._open[sequence_id][0] if sequence_id in self._open else None

    def _fail(self, request: Request, error: RequestError) -> None:
        # A constraint's message may quote the request's text.
        reason = error if isinstance(error, OutputError) else "its constraint cannot be met"
        logger.error("request %s failed: %s", request.id, reason, exc_info=error.__cause__)
        self._unwanted += request.sequence_ids
        self.refuse(request, error)

    def _close(self, sequence_id: int) -> None:
        self._open.pop(sequence_id, None)
        self._collecting.pop(sequence_id, None)


def _unreadable(cause: Exception) -> OutputError:
    error = OutputError(f"cannot read the request's output: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
