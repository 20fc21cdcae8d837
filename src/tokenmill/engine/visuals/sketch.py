"""Binding attachments to a prompt's placeholders, and making room for them from headers alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tokenmill.config.settings import Settings
from tokenmill.engine.visuals.attachments import Attachment, Collector
from tokenmill.engine.visuals.frames import named
from tokenmill.errors import RequestError
from tokenmill.media.assembly import Assembly
from tokenmill.media.recipes.base import Layout, Recipe, Visual
from tokenmill.media.sources import MediaRules
from tokenmill.text.messages import Message
from tokenmill.text.placeholders import unmark
from tokenmill.text.tokenizer import Tokenizer


class Draft(NamedTuple):
    """A prompt whose attachments are yet to be opened. It has a text, or ids, or both."""

    text: str | None
    token_ids: list[int] | None = None
    attachments: Sequence[Attachment] = ()
    # In a chat, by modality: for each placeholder in the text, whether the template wrote it.
    written: Mapping[str, Sequence[bool]] | None = None


class Bound(NamedTuple):
    """A prompt's ids, and its attachments by the index of their placeholder, in order."""

    token_ids: list[int]
    attachments: dict[int, Attachment]


@dataclass(frozen=True)
class Sketch:
    """A prompt with room for its pictures, and all that it takes to make them."""

    token_ids: list[int]
    attachments: list[Attachment]  # in the prompt's order
    pixel_bytes: int  # once they are made
    assemble: Callable[[], Assembly]  # thousands may wait, and one is four times its ids' size


class Sketcher:
    """Every fault is a RequestError. Safe to share between threads."""

    def __init__(
        self, recipe: Recipe | None, tokenizer: Tokenizer | None, settings: Settings
    ) -> None:
        self.recipe = recipe
        self.rules = MediaRules.of(settings)
        self._limits = settings.media_limits
        self._bos = None
        self._encode: Callable[[str], list[int]] | None = None
        self._spellings: dict[str, str] = {}
        if tokenizer and recipe:
            self._bos = tokenizer.hf.bos_token_id
            self._encode = lru_cache(256)(partial(tokenizer.encode, add_special_tokens=False))
            self._spellings = {
                modality: tokenizer.decode([token], skip_special_tokens=False)
                for modality, token in recipe.placeholders.items()
            }

    def read_data(self, data: object, options: Any) -> list[Attachment]:
        """From a prompt's `multi_modal_data` and `mm_processor_kwargs`."""
        collector = self._collector(options)
        collector.take_data({} if data is None else data)
        return self._all_of(collector, options)

    def read_chat(
        self, messages: Sequence[Message], options: Any, render: Callable[..., str]
    ) -> Draft:
        """`render` takes messages and `placeholders`, as `render_chat` does."""
        collector = self._collector(options)
        messages = collector.take_parts(messages)
        attachments = self._all_of(collector, options)
        if self.recipe is None:
            return Draft(render(messages))
        modalities: list[str] = [each.modality for each in attachments]
        spellings = {modality: self._spelling(modality) for modality in modalities}
        text, written = unmark(render(messages, placeholders=spellings), spellings)
        for modality, flags in written.items():
            if (given := modalities.count(modality)) != sum(flags):
                raise RequestError(
                    f"the chat template wrote {spellings[modality]} {sum(flags)} times for "
                    f"{_counted(given, modality)}: it may not show {modality}s, or not in "
                    "messages of every role"
                )
        return Draft(text, None, attachments, written)

    def bind(self, draft: Draft, token_ids: list[int]) -> Bound:
        assert self.recipe is not None
        places: dict[str, list[int]] = {
            modality: [index for index, token in enumerate(token_ids) if token == placeholder]
            for modality, placeholder in self.recipe.placeholders.items()
        }
        if draft.written is not None:
            places = {
                modality: self._written_of(places[modality], flags, modality)
                for modality, flags in draft.written.items()
            }
        elif not any(places.values()):
            return self.bind(draft, self._with_mentions(token_ids, draft.attachments))
        bound: dict[int, Attachment] = {}
        for modality, indices in places.items():
            attachments = [each for each in draft.attachments if each.modality == modality]
            if len(indices) != len(attachments):
                token = f"token {self.recipe.placeholders[modality]}"
                raise RequestError(
                    f"the prompt has {_counted(len(indices), 'placeholder')} "
                    f"({self._spellings.get(modality) or token}) for "
                    f"{_counted(len(attachments), modality)}; it needs one for each, or none at all"
                )
            bound |= zip(indices, attachments, strict=True)
        return Bound(token_ids, dict(sorted(bound.items())))

    def sketch(
        self, bound: Bound, *, most_tokens: int, limit: str, keep: int | None = None
    ) -> Sketch:
        """For open frames. `limit` names `most_tokens`; `keep` is `truncate_prompt_tokens`."""
        token_ids, attachments = bound
        visual_tokens = pixel_bytes = counted = 0
        for attachment in attachments.values():
            layout = self._lay_out(attachment)
            counted += 1
            visual_tokens += len(layout.token_ids)
            pixel_bytes += _pixel_bytes(attachment, layout)
            if visual_tokens > most_tokens:  # before the rest takes any memory
                break
        text_tokens = len(token_ids) - len(attachments)
        cut = max(text_tokens + visual_tokens - keep, 0) if keep else 0
        if text_tokens + visual_tokens - cut > most_tokens or visual_tokens > most_tokens:
            over = "over " * (counted < len(attachments))
            raise RequestError(
                f"the prompt has {text_tokens} tokens of text and {over}{visual_tokens} of images, "
                f"but {limit}; {self._advice()}"
            )
        self._check_cut(bound, cut, visual_tokens)
        kept = Bound(token_ids[cut:], {at - cut: each for at, each in attachments.items()})
        assemble = partial(self._assemble, kept)
        return Sketch(assemble().token_ids, list(attachments.values()), pixel_bytes, assemble)

    def _collector(self, options: Any) -> Collector:
        return Collector(self.recipe, options, self._limits, self.rules.max_frames)

    def _all_of(self, collector: Collector, options: Any) -> list[Attachment]:
        if options and self.recipe is None:
            raise RequestError("mm_processor_kwargs is given, but this model takes only text")
        return collector.attachments

    def _spelling(self, modality: str) -> str:
        if not self._spellings[modality]:
            raise RequestError(f"the tokenizer lacks the model's placeholder for {modality}s")
        return self._spellings[modality]

    def _written_of(self, indices: list[int], flags: Sequence[bool], modality: str) -> list[int]:
        if len(indices) != len(flags):
            raise RequestError(
                f"the tokenizer does not read {self._spellings[modality]} as one special token"
            )
        return [index for index, is_written in zip(indices, flags, strict=True) if is_written]

    def _with_mentions(self, token_ids: list[int], attachments: Sequence[Attachment]) -> list[int]:
        start = int(token_ids[:1] == [self._bos])
        mentions = [token for each in attachments for token in each.recipe.mention(each.modality)]
        return [*token_ids[:start], *mentions, *token_ids[start:]]

    def _assemble(self, bound: Bound) -> Assembly:
        layouts = {index: self._lay_out(each) for index, each in bound.attachments.items()}
        return Assembly.of(bound.token_ids, layouts)

    def _lay_out(self, attachment: Attachment) -> Layout:
        first, *others = attachment.frames
        width, height = first.size
        for frame in others:
            if frame.size != first.size:
                raise RequestError(
                    f"{frame.name}: it has {frame.size[0]}x{frame.size[1]} pixels, but the "
                    f"video's first frame has {width}x{height}"
                )
        visual = Visual(attachment.modality, width, height, len(attachment.frames), attachment.fps)
        with named(attachment.name if others else first.name):
            return attachment.recipe.lay_out(visual, self._encode)

    def _check_cut(self, bound: Bound, cut: int, visual_tokens: int) -> None:
        """An image that lost its beginning, or went missing, would be answered for all the same."""
        index, first = next(iter(bound.attachments.items()))
        mention = first.recipe.mention(first.modality)
        opening = mention.index(first.recipe.placeholders[first.modality])
        if cut > (spare := max(index - opening, 0)):
            least = len(bound.token_ids) - len(bound.attachments) + visual_tokens - spare
            raise RequestError(
                f"truncate_prompt_tokens would cut off all or part of {first.name}, which is "
                f"{least} tokens from the prompt's end; raise it, or {self._advice()}"
            )

    def _advice(self) -> str:
        assert self.recipe is not None
        option = self.recipe.OPTIONS[0]
        return (
            f'send fewer images or frames, or shrink them with "detail": "low" or with {option} '
            "in mm_processor_kwargs"
        )


def _pixel_bytes(attachment: Attachment, layout: Layout) -> int:
    shape, _ = attachment.recipe.blank(len(layout.spans[0]))
    return math.prod(shape[1:]) * max(len(layout.spans), len(attachment.frames))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
