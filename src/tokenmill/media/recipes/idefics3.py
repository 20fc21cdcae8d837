"""Idefics3 and SmolVLM cut an image into square tiles, and add a small copy of the whole."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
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

_EDGE = Integer(1, 4096)
_BORDER, _PLACEHOLDER = "<fake_token_around_image>", "<image>"


@dataclass(frozen=True)
class Idefics3Recipe(TiledRecipe):
    OPTIONS = ("size", "do_image_splitting")
    SIZE_KEYS = ("longest_edge",)

    longest_edge: int | None  # of an image before it is cut; None leaves it as it is
    splits: bool = True

    @classmethod
    def read(cls, config: Any, images: Mapping[str, Any], videos: Mapping[str, Any]) -> Self:
        tower = config.vision_config
        side = value_of(images, "max_image_size.longest_edge", _EDGE, tower.image_size)
        recipe = cls(
            placeholders={"image": config.image_token_id},
            side=side,
            tokens_per_tile=(side // tower.patch_size // config.scale_factor) ** 2,
            longest_edge=4 * side,
            **pixel_values(images, [0.5] * 3, [0.5] * 3, Resampling.LANCZOS),
        ).sized_by(images)
        return recipe if images.get("do_resize", True) else replace(recipe, longest_edge=None)

    def sized_by(self, values: Mapping[str, Any]) -> Self:
        return replace(
            self,
            longest_edge=value_of(values, "size.longest_edge", _EDGE, self.longest_edge),
            splits=value_of(values, "do_image_splitting", Switch(), self.splits),
        )

    def in_low_detail(self) -> Self:
        return replace(self, longest_edge=self.side)

    @property
    def most_pictures(self) -> float:
        if self.longest_edge is None:
            return math.inf if self.splits else 1
        tiles = math.prod(self._tiles((self.longest_edge, self.longest_edge)))
        return tiles + (tiles > 1)

    def lay_out(self, visual: Visual, encode: Encode | None) -> Layout:
        if encode is None:
            raise RequestError("this model's images need a tokenizer to write their tiles' names")
        scaled = self._scaled((visual.width, visual.height))
        columns, rows = self._tiles(scaled)
        names = [
            "".join(_tile(f"row_{row + 1}_col_{column + 1}") for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        tiles = "".join(names) + "\n" if rows * columns > 1 else ""
        token_ids: list[int] = []
        spans = []
        for token in encode(tiles + _tile("global-img") + _BORDER):
            if token == self.placeholders["image"]:
                spans.append(range(len(token_ids), len(token_ids) + self.tokens_per_tile))
                token_ids += [token] * self.tokens_per_tile
            else:
                token_ids.append(token)
        if len(spans) != (rows * columns if tiles else 0) + 1:
            raise RequestError(f"the tokenizer's {_PLACEHOLDER} is not the model's image_token_id")
        return Layout(token_ids, spans, partial(self._cut, scaled, (columns, rows)))

    def _scaled(self, size: Size) -> Size:
        if self.longest_edge is None:
            return size
        width, height = _with_longest(size, self.longest_edge)
        if size[0] >= size[1]:
            return width, max(1, height + height % 2)
        return max(1, width + width % 2), height

    def _tiles(self, size: Size) -> Size:
        if not self.splits:
            return 1, 1
        width, height = _with_longest(size, -(-max(size) // self.side) * self.side)
        return max(1, -(-width // self.side)), max(1, -(-height // self.side))

    def _cut(self, scaled: Size, tiles: Size, frames: Iterable[Image]) -> Iterator[np.ndarray]:
        (image,), side, (columns, rows) = frames, self.side, tiles
        image = image.resize(scaled, self.resample)
        image = image.resize((columns * side, rows * side), self.resample)
        if rows * columns > 1:
            yield from tiles_of(image, side)
        yield stacked([image.resize((side, side), self.resample)])


def _tile(name: str) -> str:
    return f"{_BORDER}<{name}>{_PLACEHOLDER}"


def _with_longest(size: Size, edge: int) -> Size:
    aspect = size[0] / size[1]
    return (edge, int(edge / aspect)) if aspect >= 1 else (int(edge * aspect), edge)
