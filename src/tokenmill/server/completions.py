"""/v1/completions."""

from collections.abc import Sequence

from tokenmill.engine.prompts import PreparedRequest, Prompt
from tokenmill.server.errors import ApiError
from tokenmill.server.logprobs import LogprobWriter
from tokenmill.server.model import ServedModel
from tokenmill.server.reply import Cursor, Json, Piece, Reply
from tokenmill.server.schemas.completions import CompletionRequest
from tokenmill.text.infill import infill_prompt


class CompletionReply(Reply):
    """Making one tokenizes and compiles: work for a worker thread."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionRequest) -> None:
        model.check_name(body.model)
        scored = [body.prompt_logprobs, body.logprobs if body.echo else None]
        params = body.sampling_params(
            model.max_model_len,
            n=body.candidates(),
            max_tokens=max(body.max_tokens, 1),  # the engine always generates; see `_advance`
            logprobs=body.logprobs if body.candidates() == body.n else body.logprobs or 0,
            prompt_logprobs=max((count for count in scored if count is not None), default=None),
            structured_outputs=body.structure(),
        )
        prompts = _with_suffix(model, body) if body.suffix else body.prompts()
        prepared = model.prepare(prompts, params, body, add_special_tokens=body.add_special_tokens)
        super().__init__(model, body, prepared)
        self._n = body.n
        self._generates = body.max_tokens > 0
        self._echoes = [_prompt_text(model, each) for each in prepared] if body.echo else []
        self._offsets: dict[int, int] = {}  # where each choice's next token begins in its text
        self._logprobs = None if body.logprobs is None else self._writer(body.logprobs)

    def whole(self) -> Json:
        candidates = len(self.requests[0].choices)
        chosen: list[Cursor] = []
        for start in range(0, len(self._cursors), candidates):
            cursors = self._cursors[start : start + candidates]
            if candidates > self._n:
                cursors.sort(key=_logprob_per_token, reverse=True)
            chosen += cursors[: self._n]
        choices = [self._next_choice(each) | {"index": index} for index, each in enumerate(chosen)]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def _news(self, cursor: Cursor) -> list[Json]:
        return [self._chunk(self._next_choice(cursor))]

    def _next_choice(self, cursor: Cursor) -> Json:
        is_first = not cursor.tokens_given
        piece = self._advance(cursor)
        echo = ""
        if is_first and self._echoes:
            echo = self._echoes[cursor.index // len(cursor.request.choices)]
        logprobs = None
        if self._logprobs is not None:
            start = self._offsets.get(cursor.index, len(echo))
            *offsets, self._offsets[cursor.index] = self._logprobs.offsets(piece.token_ids, start)
            logprobs = self._logprobs.for_completion(piece.token_ids, piece.scores, offsets)
            if is_first and self._echoes:
                before = _prompt_logprobs(self._logprobs, cursor, echo)
                logprobs = {name: before[name] + logprobs[name] for name in logprobs}
        choice = {"index": cursor.index, "text": echo + piece.text, "logprobs": logprobs}
        choice |= self._ending(cursor, piece)
        return choice | self._about_prompt(cursor.request) if is_first else choice

    def _advance(self, cursor: Cursor) -> Piece:
        piece = cursor.advance()
        return piece if self._generates else Piece("", [], [], "length")

    def _completion_tokens(self) -> int:
        return super()._completion_tokens() if self._generates else 0


def _with_suffix(model: ServedModel, body: CompletionRequest) -> Sequence[Prompt]:
    prefix, *others = body.prompts()
    if others or body.echo or not isinstance(prefix, str):
        raise ApiError(400, "suffix needs one prompt, as text, and no echo", param="suffix")
    return [infill_prompt(model.text.tokenizer, prefix, body.suffix)]


def _prompt_text(model: ServedModel, prepared: PreparedRequest) -> str:
    if prepared.prompt is not None and not prepared.params.truncate_prompt_tokens:
        return prepared.prompt
    tokenizer = model.text.optional_tokenizer
    ids = prepared.prompt_token_ids
    return tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else ""


def _prompt_logprobs(writer: LogprobWriter, cursor: Cursor, text: str) -> dict[str, list[object]]:
    ids, scores = cursor.request.prepared.prompt_token_ids, cursor.request.prompt_scores
    assert scores is not None
    # Lined up at the end, as the tokenizer may have put a token or a space before the text.
    *offsets, end = writer.offsets(ids, 0)
    offsets = [max(offset + len(text) - end, 0) for offset in offsets]
    return writer.for_completion(ids, scores.rows(), offsets)


def _logprob_per_token(cursor: Cursor) -> float:
    return cursor.choice.cumulative_logprob / len(cursor.choice.token_ids)
