"""Records as token ids, with the answers marked."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import FileError, RequestError
from tokenmill.text.chat import Message, choose_template
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.tools.corpus import cut_sequences
from tokenmill.tools.train_draft.recipe import DataRecipe
from tokenmill.tools.train_draft.records import Chat, Prompt, Record, Text

Ids = NDArray[np.int32]

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_NO_ANSWERS_START = "\ue000"  # a character for private use
_OPENING_TOKENS = 128  # of a text, which serve as its prompt
_PIECE_CHARACTERS = 1 << 19  # of a text at a time; tokenizing takes 100 bytes for each


@dataclass(frozen=True, eq=False)
class Example:
    prompt: Ids  # what the target is given, if it is to write the answer
    ids: Ids  # up to the end of the last answer
    answers: tuple[range, ...]  # in `ids`

    @classmethod
    def of(cls, prompt: Ids, ids: Ids, answers: Sequence[range]) -> Self:
        """An answer's first token is never drafted, so it takes two to teach anything."""
        kept = tuple(answer for answer in answers if len(answer) > 1)
        return cls(prompt, ids[: kept[-1].stop if kept else 0], kept)

    @classmethod
    def answered(cls, prompt: Ids, answer: Sequence[int] | Ids) -> Self:
        ids = np.concatenate([prompt, _as_ids(answer)])
        return cls.of(prompt, ids, [range(len(prompt), len(ids))])

    @property
    def lessons(self) -> int:
        """How many of its tokens are drafted."""
        return sum(len(answer) - 1 for answer in self.answers)

    def drafted(self) -> Ids:
        return np.concatenate([self.ids[each.start + 1 : each.stop] for each in self.answers])


class Encoder:
    """Chat templates that print the date are told that it is `now`."""

    def __init__(
        self, tokenizer: Tokenizer, eos_ids: Collection[int], recipe: DataRecipe, now: datetime
    ) -> None:
        self._tokenizer, self._eos_ids, self._now = tokenizer, list(eos_ids), now
        self._length = recipe.max_length
        self.longest_prompt = self._length - min(recipe.max_tokens, self._length // 4)

    def encode(self, record: Record) -> list[Example]:
        """Nothing, if it has no prompt that fits. With no answers, if the target must write one."""
        try:
            if isinstance(record, Text):
                found = list(self._cut_text(record.text))
            elif isinstance(record, Chat):
                found = list(self._mark_chat(record))
            elif self._tokenizer.hf.chat_template:
                found = list(self._mark_chat(_as_chat(record)))
            else:
                found = [self._complete(record)]
        except RequestError as error:
            raise FileError(f"{record.where}: {error}") from None
        return [each for each in found if 0 < len(each.prompt) <= self.longest_prompt]

    def tell_apart(self, texts: Sequence[Example]) -> list[Example]:
        """Texts that open alike, as with one system prompt, get prompts that reach past that."""
        distinct = {each.ids.tobytes(): each.ids for each in texts}
        shared, uses = dict.fromkeys(distinct, 0), Counter(each.prompt.tobytes() for each in texts)
        for first, second in pairwise(sorted(distinct)):
            shared[second] = _shared_start(distinct[first], distinct[second])
            shared[first] = max(shared[first], shared[second])

        def told_apart(text: Example) -> Example:
            common = shared[text.ids.tobytes()]
            if uses[text.prompt.tobytes()] == 1 or common < len(text.prompt):
                return text
            return replace(text, prompt=_opening(text.ids, common)[: self.longest_prompt])

        return list(map(told_apart, texts))

    def _cut_text(self, text: str) -> Iterator[Example]:
        for piece in _pieces(text):
            ids = self._tokenizer.encode(piece)
            for own in map(_as_ids, cut_sequences(ids, self._length, self._tokenizer)):
                if len(own) > 2:
                    yield Example.of(_opening(own), own, [range(1, len(own))])

    def _complete(self, record: Prompt) -> Example:
        prompt = _as_ids(self._tokenizer.encode(record.prompt))
        ids = _as_ids(self._tokenizer.encode(record.prompt + record.completion))[: self._length]
        return Example.of(prompt, ids, [range(_shared_start(prompt, ids), len(ids))])

    def _mark_chat(self, chat: Chat) -> Iterator[Example]:
        """Templates do not mark answers, so each is found by rendering what precedes it."""
        if not self._tokenizer.hf.chat_template:
            raise RequestError("the model has no chat template; give it text or prompt instead")
        is_answer = [message["role"] == "assistant" for message in chat.messages]
        turns = [turn for turn in range(1, len(is_answer)) if is_answer[turn] > is_answer[turn - 1]]
        if not turns:
            if not is_answer[-1]:
                yield Example.answered(self._render(chat, chat.messages, asking=True), [])
            return
        ids = self._render(chat, chat.messages)[: self._length]
        prompt, answers = ids[:0], list[range]()
        for turn in turns:
            asked = self._render(chat, chat.messages[:turn], asking=True)
            if len(asked) >= self._length:
                break
            if len(asked) <= self.longest_prompt:
                prompt = asked
            answer = self._find_answer(chat, turn, asked, ids)
            if answer and not (answers and answer.start < answers[-1].stop):
                answers.append(answer)
        yield Example.of(prompt, ids, answers)

    def _find_answer(self, chat: Chat, turn: int, asked: Ids, ids: Ids) -> range:
        """Some templates rewrite a message once another follows it."""
        start = _shared_start(asked, ids)
        if start < len(asked) - 1:  # its last token may just have merged with the answer's first
            changed = list(chat.messages)
            changed[turn] = changed[turn] | {"content": _NO_ANSWERS_START}
            start = _shared_start(self._render(chat, changed), ids)
        if len(ends := np.flatnonzero(np.isin(ids[start:], self._eos_ids))):
            stop = start + int(ends[0]) + 1
        else:
            stop = _shared_start(self._render(chat, chat.messages[: turn + 1]), ids)
        return range(max(start, 1), stop)

    def _render(self, chat: Chat, messages: Sequence[Message], *, asking: bool = False) -> Ids:
        template = choose_template(self._tokenizer.hf, None, with_tools=bool(chat.tools)) or ""
        dated = _CLOCK.sub(lambda call: repr(self._now.strftime(call["format"])), template)
        options = {"chat_template": dated, "tools": chat.tools, "add_generation_prompt": asking}
        return _as_ids(self._tokenizer.encode_chat(messages, **options)[1])


def _as_chat(record: Prompt) -> Chat:
    said = {"user": record.prompt, "assistant": record.completion}
    return Chat(
        record.where, [{"role": role, "content": said[role]} for role in said if said[role]]
    )


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        stop = start + _PIECE_CHARACTERS
        if stop < len(text):
            stop = text.rfind("\n", start, stop) + 1 or stop
        yield text[start:stop]
        start = stop


def _opening(ids: Ids, skipped: int = 0) -> Ids:
    return ids[: skipped + min(_OPENING_TOKENS, (len(ids) - skipped + 1) // 2)]


def _shared_start(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _as_ids(ids: Sequence[int] | Ids) -> Ids:
    return np.asarray(ids, np.int32)
