"""Putting visuals in the place of their placeholders."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL.Image import Image

from tokenmill.media.pictures import Media, Picture
from tokenmill.media.recipes.base import Layout


@dataclass(frozen=True)
class Assembly:
    """A prompt with room for its pictures, whose pixels are yet to be made."""

    token_ids: list[int]
    placed: list[tuple[int, Layout]]  # each visual, and where it starts

    @classmethod
    def of(cls, prompt: Sequence[int], layouts: Mapping[int, Layout]) -> Self:
        """`layouts` are by the index of their placeholder in the prompt, in order."""
        token_ids: list[int] = []
        placed, done = [], 0
        for index, layout in layouts.items():
            token_ids += prompt[done:index]
            placed.append((len(token_ids), layout))
            token_ids += layout.token_ids
            done = index + 1
        return cls([*token_ids, *prompt[done:]], placed)

    def pictures(self, visual: int, frames: Iterable[Image], first: int = 0) -> list[Picture]:
        """Resizes and hashes, which is slow, but mostly leaves the interpreter to other threads.

        The frames may be only some of a video's, from its picture `first` on.
        """
        start, layout = self.placed[visual]
        pieces = zip(layout.cut(frames), layout.spans[first:], strict=False)
        return [Picture.of(pixels, start + span.start, len(span)) for pixels, span in pieces]

    def media(self, pictures: list[Picture]) -> Media:
        """From the pictures of all visuals, in order."""
        assert len(pictures) == sum(len(layout.spans) for _, layout in self.placed)
        columns, done, shift = [], 0, 0
        for start, layout in self.placed:
            if (positions := layout.positions) is None:
                return Media(pictures)
            tokens = len(layout.token_ids)
            columns += [np.full((3, start - done), shift), positions - np.arange(tokens) + shift]
            # Text goes on after the largest position on any axis.
            done, shift = start + tokens, shift + int(positions.max()) + 1 - tokens
        return Media(pictures, np.hstack([*columns, np.full((3, 1), shift)], dtype=np.int32))
