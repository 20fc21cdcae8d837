"""From whatever a caller passes to a request that the scheduler can trust."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from tokenmill.config.declare import brief
from tokenmill.config.sampling import SamplingParams
from tokenmill.config.settings import Settings
from tokenmill.engine.visuals.attachments import frames_of
from tokenmill.engine.visuals.frames import Opener
from tokenmill.engine.visuals.sketch import Bound, Draft, Sketch, Sketcher
from tokenmill.errors import RequestError
from tokenmill.text.chat import Message, render_chat
from tokenmill.text.constraint import Constraint
from tokenmill.text.grammar import Grammars, to_grammar
from tokenmill.text.tokenizer import Tokenizer, check_unicode

Prompt = str | Sequence[int] | Mapping[str, Any]

_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs")
# Text up to this many characters is always tokenized whole, so errors give its exact length.
_ALWAYS_COUNTED = 200_000
# Cutting a text in the middle of a word adds far fewer tokens than this.
_CUT_MARGIN = 64


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams  # with the model's defaults filled in
    max_tokens: int  # clipped to the context
    constraint: Constraint | None
    priority: int = 0  # lower goes first
    cache_salt: bytes = b""  # requests share cached pages only if theirs are equal
    shown_tokens: frozenset[int] = frozenset()  # special tokens that the text must keep
    sketch: Sketch | None = None  # images that are open, and are decoded on each submission


class _Checked(NamedTuple):
    params: SamplingParams
    constraint: Constraint | None


class Preparer:
    """Tokenizes and validates. Every fault is a RequestError. Safe to share between threads."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        grammars: Grammars | None,
        *,
        vocab_size: int,
        max_model_len: int,
        sampling_defaults: Mapping[str, float],
        sketcher: Sketcher | None = None,
    ) -> None:
        self.sketcher = sketcher or Sketcher(None, tokenizer, Settings())
        self.recipe = self.sketcher.recipe
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._vocab_size = vocab_size
        # An output layer may be padded beyond the tokenizer; those ids are never sampled.
        self._sampled_ids = min(vocab_size, tokenizer.size) if tokenizer else vocab_size
        self.max_model_len = max_model_len
        self._sampling_defaults = sampling_defaults
        self._last_params: tuple[object, _Checked] | None = None

    def prepare(
        self,
        prompts: Sequence[Prompt | Draft],
        params: Sequence[SamplingParams | None],
        *,
        add_special_tokens: bool = True,
    ) -> list[PreparedRequest]:
        """Nothing is fetched until every prompt has passed the checks that need no image."""
        parsed: list[tuple[Draft, _Checked]] = []
        for index, (prompt, given) in enumerate(zip(prompts, params, strict=True)):
            with _naming("prompt", index, len(prompts)):
                checked = self._check(given)
                draft = prompt if isinstance(prompt, Draft) else self._parse(prompt)
                if draft.token_ids is None:
                    self._screen(draft, checked.params)
                parsed.append((draft, checked))

        texts = [draft.text or "" for draft, _ in parsed if draft.token_ids is None]
        encoded = iter(self._encode(texts, add_special_tokens))
        requests = []
        illustrated: dict[int, Bound] = {}
        for index, (draft, checked) in enumerate(parsed):
            with _naming("prompt", index, len(prompts)):
                ids = next(encoded) if draft.token_ids is None else draft.token_ids
                if draft.attachments:
                    illustrated[index] = self.sketcher.bind(draft, ids)
                    ids = illustrated[index].token_ids
                requests.append(self._fit(draft.text, ids, checked))
        if illustrated:
            self._illustrate(requests, illustrated)
        return requests

    def prepare_chats(
        self,
        conversations: Sequence[Sequence[Message]],
        params: Sequence[SamplingParams | None],
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **template_options: Any,
    ) -> list[PreparedRequest]:
        render = partial(render_chat, self._need_tokenizer("chat").hf, **template_options)
        drafts = []
        for index, messages in enumerate(conversations):
            with _naming("conversation", index, len(conversations)):
                drafts.append(self.sketcher.read_chat(messages, mm_processor_kwargs, render))
        return self.prepare(drafts, params, add_special_tokens=False)  # the template wrote them

    def _parse(self, prompt: object) -> Draft:
        if isinstance(prompt, str):
            return Draft(prompt)
        if not isinstance(prompt, Mapping):
            return Draft(None, _token_ids(prompt))
        if unknown := [key for key in prompt if key not in _KEYS]:
            keys = ", ".join(map(repr, _KEYS))
            raise RequestError(f"a prompt's keys are {keys}, not {brief(unknown[0])}")
        text, ids, data, options = map(prompt.get, _KEYS)
        if text is None and ids is None:
            raise RequestError("a prompt given as a mapping needs 'prompt' or 'prompt_token_ids'")
        if not isinstance(text, str | None):
            raise RequestError(f"'prompt' must be a string, not {type(text).__name__}")
        ids = None if ids is None else _token_ids(ids)
        return Draft(text, ids, self.sketcher.read_data(data, options))

    def _illustrate(self, requests: list[PreparedRequest], illustrated: dict[int, Bound]) -> None:
        """Opens the images of the requests with these indices, and makes room for them."""
        limit = f"it and the answer must fit in {self.max_model_len} (max_model_len)"
        with closing(Opener(self.sketcher.rules)) as opener:
            for bound in illustrated.values():
                opener.start_fetching(frames_of(bound.attachments.values()))
            for index, bound in illustrated.items():
                request = requests[index]
                with _naming("prompt", index, len(requests)):
                    opener.open(frames_of(bound.attachments.values()))
                    sketch = self.sketcher.sketch(
                        bound,
                        most_tokens=self.max_model_len - 1,
                        limit=limit,
                        keep=request.params.truncate_prompt_tokens,
                    )
                    checked = _Checked(request.params, request.constraint)
                    request = self._fit(request.prompt, sketch.token_ids, checked)
                requests[index] = replace(request, sketch=sketch)

    def _check(self, given: object) -> _Checked:
        last = self._last_params  # thousands of prompts usually share one object
        if last is not None and last[0] is given:
            return last[1]
        params = SamplingParams() if given is None else given
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected SamplingParams, not {type(params).__name__}")
        if params.stop:
            self._need_tokenizer("a stop string")
        check_token_ids(params.stop_token_ids, self._sampled_ids, "stop_token_ids")
        check_token_ids(list(params.logit_bias or ()), self._sampled_ids, "logit_bias")
        check_token_ids(params.allowed_token_ids, self._sampled_ids, "allowed_token_ids")
        checked = _Checked(params.inherit(self._sampling_defaults), self._constraint(params))
        self._last_params = (given, checked)
        return checked

    def _constraint(self, params: SamplingParams) -> Constraint | None:
        if not (params.structured_outputs or params.allowed_token_ids or params.bad_words):
            return None
        grammar = None
        if params.structured_outputs:
            self._need_tokenizer("structured output")
            assert self._grammars is not None
            grammar = to_grammar(params.structured_outputs)
            self._grammars.matcher(grammar)  # raises if it does not compile
        banned = dict.fromkeys(ids for word in params.bad_words for ids in self._spellings(word))
        return Constraint(grammar, tuple(params.allowed_token_ids) or None, tuple(banned))

    def _spellings(self, word: str) -> list[tuple[int, ...]]:
        bare = word.lstrip() or word
        encoded = self._need_tokenizer("bad_words").encode_batch(
            [bare, " " + bare], add_special_tokens=False
        )
        return [tuple(ids) for ids in encoded if ids and max(ids) < self._sampled_ids]

    def _screen(self, draft: Draft, params: SamplingParams) -> None:
        """Refuses a huge text from its beginning alone: tokenizing takes a second per megabyte."""
        tokenizer, text = self._need_tokenizer("a text prompt"), draft.text or ""
        if not (text or draft.attachments):
            raise RequestError("the prompt is empty")
        check_unicode(text)
        if params.truncate_prompt_tokens is not None:
            return
        cut = max(_ALWAYS_COUNTED, 8 * self.max_model_len)
        while cut < len(text):
            count = len(tokenizer.encode(text[:cut])) - _CUT_MARGIN
            if count >= self.max_model_len:
                raise self._too_long(f"over {count} tokens ({len(text)} characters)")
            cut *= 4

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if self._tokenizer is None:
            return []
        return self._tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens)

    def _fit(self, text: str | None, ids: list[int], checked: _Checked) -> PreparedRequest:
        params, constraint = checked
        if params.truncate_prompt_tokens is not None:
            ids = ids[-params.truncate_prompt_tokens :]
        if not ids:
            raise RequestError("the prompt is empty")
        room = self.max_model_len - len(ids)
        if room < 1:
            raise self._too_long(f"{len(ids)} tokens")
        check_token_ids(ids, self._vocab_size, "the prompt")
        return PreparedRequest(text, ids, params, min(params.max_tokens or room, room), constraint)

    def _too_long(self, length: str) -> RequestError:
        return RequestError(
            f"the prompt has {length}, but it and the answer must fit in "
            f"{self.max_model_len} (max_model_len); shorten it or set truncate_prompt_tokens"
        )

    def _need_tokenizer(self, what: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{what} needs a tokenizer, but skip_tokenizer_init is set")
        return self._tokenizer


def as_prompt_list(prompts: Any) -> list[Prompt]:
    """One prompt, or an iterable of them, as a list."""
    if hasattr(prompts, "tolist"):  # an array, a tensor or a data frame's column
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def _token_ids(given: Any) -> list[int]:
    """A list of our own, which the caller cannot change while the request runs."""
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, list | tuple | range):
        raise RequestError(
            f"a prompt is a string, or its token ids as a list; got {type(given).__name__}"
        )
    kinds = set(map(type, ids)) - {int}
    for kind in kinds:
        if kind is bool or not issubclass(kind, numbers.Integral):
            raise RequestError(f"token ids must be integers, not {kind.__name__}")
    return list(map(int, ids)) if kinds else list(ids)


def check_token_ids(ids: Sequence[int], size: int, where: str) -> None:
    if ids and (min(ids) < 0 or max(ids) >= size):
        outside = next(token for token in ids if not 0 <= token < size)
        raise RequestError(
            f"token id {outside} in {where} is outside the vocabulary (0 to {size - 1})"
        )


@contextmanager
def _naming(noun: str, index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if count == 1:
            raise
        raise RequestError(f"{noun} at index {index}: {error}") from None
