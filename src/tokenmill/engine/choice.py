"""One of a request's `n` answers, as it grows."""

from tokenmill.engine.logprobs import Entry, Scores
from tokenmill.engine.prompts import PreparedRequest
from tokenmill.outputs import CompletionOutput
from tokenmill.text.decoding import IncrementalDecoder, TokenTexts
from tokenmill.text.stop_strings import StopStringFilter
from tokenmill.text.tokenizer import Tokenizer


class Choice:
    def __init__(
        self, index: int, prepared: PreparedRequest, tokenizer: Tokenizer | None, *, streaming: bool
    ) -> None:
        params = prepared.params
        self.index = index
        self.token_ids: list[int] = []
        self.num_extra = 0  # tokens that came in a step beside its first, thanks to drafts
        self.scores: list[Scores] = []  # one for each token, if they are asked for
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.cumulative_logprob = 0.0
        self.text = ""
        self._params = params
        self._entries: list[Entry] = []  # the scores that snapshots have shown
        self._prompt = prepared.prompt_token_ids
        self._shown_tokens = prepared.shown_tokens
        self._tokenizer = tokenizer if params.detokenize else None
        self._decoder: IncrementalDecoder | None = None
        self._num_decoded = 0
        self._decodes_each_token = streaming or bool(params.stop)
        self._stops = None
        if params.stop:
            include_match = params.include_stop_str_in_output
            self._stops = StopStringFilter(params.stop, include_match=include_match)

    @property
    def only_collects_tokens(self) -> bool:
        """If so, appending to `token_ids` may stand in for `add`, up to the last token."""
        return not self._decodes_each_token and self._params.logprobs is None

    def add(self, token: int, finish_reason: str | None, stop_token: int | None) -> None:
        """Takes a token and the scheduler's verdict on it. A stop string may overrule that."""
        self.token_ids.append(token)
        keep_stop_token = stop_token is not None and self._params.include_stop_str_in_output
        if finish_reason is not None or self._decodes_each_token:
            self.catch_up(hide_last=finish_reason == "stop" and not keep_stop_token)
        if finish_reason is not None and self.finish_reason is None:
            self.stop_reason = stop_token
            self.finish(finish_reason)

    def catch_up(self, *, hide_last: bool = False) -> None:
        """Brings `text` up to date with tokens that were only collected."""
        tokens = self.token_ids[self._num_decoded :]
        self._num_decoded += len(tokens)
        if hide_last:
            tokens.pop()
        if tokens and (decoder := self._get_decoder()):
            self._extend_text(decoder.extend(tokens))

    def add_scores(self, scores: Scores) -> None:
        self.scores.append(scores)
        self.cumulative_logprob += float(scores.values[0])

    def finish(self, reason: str) -> None:
        self.catch_up()
        if self._decoder is not None:
            self._extend_text(self._decoder.flush())
        if self._stops is not None:
            self.text += self._stops.flush()
        self.finish_reason = self.finish_reason or reason

    def snapshot(
        self, seen_tokens: int, seen_text: int, texts: TokenTexts | None
    ) -> CompletionOutput:
        self._entries += [each.entry(texts) for each in self.scores[len(self._entries) :]]
        logprobs = None if self._params.logprobs is None else self._entries
        return CompletionOutput(
            index=self.index,
            text=self.text,
            token_ids=self.token_ids.copy(),
            cumulative_logprob=None if logprobs is None else self.cumulative_logprob,
            logprobs=None if logprobs is None else logprobs.copy(),
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            text_diff=self.text[seen_text:],
            token_ids_diff=self.token_ids[seen_tokens:],
            logprobs_diff=None if logprobs is None else logprobs[seen_tokens:],
        )

    def _extend_text(self, piece: str) -> None:
        if self._stops is not None:
            piece = self._stops.push(piece, may_stop=len(self.token_ids) > self._params.min_tokens)
            if self._stops.match is not None:
                self.finish_reason, self.stop_reason = "stop", self._stops.match
        self.text += piece

    def _get_decoder(self) -> IncrementalDecoder | None:
        # Made on first use, so that submitting thousands of requests does not hold up the first.
        if self._decoder is None and self._tokenizer is not None:
            self._decoder = IncrementalDecoder(
                self._tokenizer,
                self._prompt,
                skip_special_tokens=self._params.skip_special_tokens,
                keep=self._shown_tokens,
            )
        return self._decoder
