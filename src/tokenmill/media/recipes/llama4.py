"""Llama 4 lays an image undistorted on a black canvas of tiles, and adds a small copy of it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any, Self

import numpy as np
from PIL.Image import Image, Resampling

from tokenmill.config.kinds import Integer, Switch
from tokenmill.errors import RequestError
from tokenmill.media.recipes.base import (
    Encode,
    Layout,
    Size,
    Visual,
    pixel_values,
    stacked,
    value_of,
)
from tokenmill.media.recipes.tiled import TiledRecipe, tiles_of

# The config lacks these ids, but the vocabulary has them so far after <|image_start|>.
_AFTER_START = {"<|tile_x_separator|>": 4, "<|tile_y_separator|>": 5, "<|image|>": 10}


@dataclass(frozen=True)
class Llama4Recipe(TiledRecipe):
    OPTIONS = ("max_patches", "resize_to_max_canvas")

    start_id: int
    end_id: int
    patch_id: int
    most_tiles: int = 16
    enlarges: bool = False  # to the largest canvas; if not, an image grows only to fill one tile

    @classmethod
    def read(cls, config: Any, images: Mapping[str, Any], videos: Mapping[str, Any]) -> Self:
        tower, start = config.vision_config, config.boi_token_index
        side = tower.image_size
        if any(
            value_of(images, f"size.{n}", Integer(1), side) != side for n in ("width", "height")
        ):
            raise RequestError(f"its size must be that of the vision tower, {side} pixels square")
        return cls(
            placeholders={"image": start + _AFTER_START["<|image|>"]},
            side=side,
            tokens_per_tile=int(side // tower.patch_size * tower.pixel_shuffle_ratio) ** 2,
            start_id=start,
            end_id=config.eoi_token_index,
            patch_id=config.image_token_index,
            **pixel_values(images, [0.5] * 3, [0.5] * 3, Resampling.BILINEAR),
        ).sized_by(images)

    def sized_by(self, values: Mapping[str, Any]) -> Self:
        return replace(
            self,
            most_tiles=value_of(values, "max_patches", Integer(1, 64), self.most_tiles),
            enlarges=value_of(values, "resize_to_max_canvas", Switch(), self.enlarges),
        )

    def in_low_detail(self) -> Self:
        return replace(self, most_tiles=1)

    @property
    def most_pictures(self) -> float:
        return self.most_tiles + (self.most_tiles > 1)

    def lay_out(self, visual: Visual, encode: Encode | None) -> Layout:
        marks = [self.start_id + offset for offset in _AFTER_START.values()]
        if encode and encode("".join(_AFTER_START)) != marks:
            raise RequestError(f"the tokenizer must give {', '.join(_AFTER_START)} the ids {marks}")
        next_column, next_row, whole = marks
        columns, rows = tiles = self._canvas((visual.width, visual.height))
        # The token after each tile. The last row's is followed by the whole's own mark.
        ends = ([next_column] * (columns - 1) + [next_row]) * rows if columns * rows > 1 else []
        token_ids, spans = [self.start_id], []
        for before, after in [*(([], end) for end in ends), ([whole], self.end_id)]:
            token_ids += before
            spans.append(range(len(token_ids), len(token_ids) + self.tokens_per_tile))
            token_ids += [*[self.patch_id] * self.tokens_per_tile, after]
        return Layout(token_ids, spans, partial(self._cut, tiles))

    def _canvas(self, size: Size) -> Size:
        """In tiles: the smallest that holds the image, or else that which shrinks it least."""
        scales = {
            (columns, rows): self.side * min(Fraction(columns, size[0]), Fraction(rows, size[1]))
            for columns in range(1, self.most_tiles + 1)
            for rows in range(1, self.most_tiles // columns + 1)
        }
        roomy = [scale for scale in scales.values() if scale >= 1]
        best = min(roomy) if roomy and not self.enlarges else max(scales.values())
        return min((t for t, scale in scales.items() if scale == best), key=lambda t: t[0] * t[1])

    def _cut(self, tiles: Size, frames: Iterable[Image]) -> Iterator[np.ndarray]:
        (image,), side = frames, self.side
        canvas = width, height = tiles[0] * side, tiles[1] * side
        fitted = image.resize(self._fitted(image.size, canvas), self.resample)
        yield from tiles_of(fitted.crop((0, 0, width, height)), side)  # a larger crop pads
        if tiles != (1, 1):
            yield stacked([image.resize((side, side), self.resample)])

    def _fitted(self, size: Size, canvas: Size) -> Size:
        width, across = self._room(size[0], canvas[0])
        height, down = self._room(size[1], canvas[1])
        if across < down:
            return width, max(1, min(int(size[1] * across), height))
        return max(1, min(int(size[0] * down), width)), height

    def _room(self, length: int, canvas: int) -> tuple[int, float | np.float32]:
        """For one side, and the scale that fills it. Its precision can decide a row of pixels."""
        if self.enlarges or canvas < max(length, self.side):
            return canvas, np.float32(canvas) / length
        return max(length, self.side), max(length, self.side) / length
