"""Qwen2.5-VL keeps an image whole and near its own size. A token is a square of 28 pixels."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
from PIL.Image import Image, Resampling

from tokenmill.config.kinds import Integer, Number
from tokenmill.errors import RequestError
from tokenmill.media.recipes.base import (
    LOW_DETAIL_SIDE,
    Encode,
    Layout,
    Modality,
    Recipe,
    Visual,
    pixel_values,
    stacked,
    value_of,
)

_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_MOST_ASPECT = 200
_AREA = Integer(1, 2**28)
FRAME_RATE = Number(0.01, 1000)


@dataclass(frozen=True)
class QwenRecipe(Recipe):
    OPTIONS = ("max_pixels", "min_pixels", "size", "fps")
    SIZE_KEYS = ("shortest_edge", "longest_edge", "min_pixels", "max_pixels")
    HAS_AXES = True

    brackets: Sequence[int]  # the tokens before and after a placeholder
    side: int  # of a token, in pixels
    frames_per_picture: int
    positions_per_second: float
    areas: Mapping[str, Sequence[int]]  # by modality: the least and most pixels of a frame
    fps: float = 2.0  # of a video that does not say

    @classmethod
    def read(cls, config: Any, images: Mapping[str, Any], videos: Mapping[str, Any]) -> Self:
        tower = config.vision_config
        return cls(
            placeholders={"image": config.image_token_id, "video": config.video_token_id},
            brackets=(config.vision_start_token_id, config.vision_end_token_id),
            side=tower.patch_size * tower.spatial_merge_size,
            frames_per_picture=tower.temporal_patch_size,
            positions_per_second=tower.tokens_per_second,
            areas={
                "image": _areas(images, (4 * 28**2, 1280 * 28**2)),
                "video": _areas(videos, (128 * 28**2, 768 * 28**2)),
            },
            **pixel_values(images, _MEAN, _DEVIATION, Resampling.BICUBIC),
        )

    def sized_by(self, values: Mapping[str, Any]) -> Self:
        areas = {modality: _areas(values, each) for modality, each in self.areas.items()}
        return replace(self, areas=areas, fps=value_of(values, "fps", FRAME_RATE, self.fps))

    def in_low_detail(self) -> Self:
        areas = {m: [min(a, LOW_DETAIL_SIDE**2) for a in each] for m, each in self.areas.items()}
        return replace(self, areas=areas)

    def mention(self, modality: Modality) -> list[int]:
        return [self.brackets[0], self.placeholders[modality], self.brackets[1]]

    @property
    def frames_together(self) -> int:
        return self.frames_per_picture

    @property
    def most_tokens(self) -> int:
        least, most = (max(each) / self.side**2 for each in zip(*self.areas.values(), strict=True))
        thinnest = math.sqrt(_MOST_ASPECT * most)  # its short side is rounded up to one token
        enlarged = least + math.sqrt(_MOST_ASPECT * least) + math.sqrt(least) + 1
        return math.ceil(max(most, thinnest, enlarged))

    def blank(self, tokens: int) -> tuple[tuple[int, ...], int]:
        return (1, self.side, tokens * self.side, 3), tokens

    def lay_out(self, visual: Visual, encode: Encode | None) -> Layout:
        rows, columns = self._grid(visual)
        pictures, tokens = -(-visual.frames // self.frames_per_picture), rows * columns
        positions = np.indices((pictures, rows, columns)).reshape(3, -1)
        # In float32, as in training: a product just below a whole number is rounded down.
        seconds = np.float32(self.frames_per_picture / (visual.fps or self.fps))
        interval = seconds * np.float32(self.positions_per_second)
        positions[0] = positions[0].astype(np.float32) * interval
        return Layout(
            [self.placeholders[visual.modality]] * (pictures * tokens),
            [range(start, start + tokens) for start in range(0, pictures * tokens, tokens)],
            partial(self._cut, (columns * self.side, rows * self.side)),
            positions,
        )

    def _grid(self, visual: Visual) -> tuple[int, int]:
        """Rows and columns of tokens. The order of operations decides ties, and is the model's."""
        sides, (least, most) = (visual.height, visual.width), self.areas[visual.modality]
        if max(sides) / min(sides) > _MOST_ASPECT:
            raise RequestError(
                f"it has {visual.width}x{visual.height} pixels, but this model takes no side of "
                f"over {_MOST_ASPECT} times the other"
            )
        rows, columns = (round(each / self.side) for each in sides)
        if (area := rows * columns * self.side**2) > most:
            excess = math.sqrt(math.prod(sides) / most)
            rows, columns = (max(1, math.floor(each / excess / self.side)) for each in sides)
        elif area < least:
            growth = math.sqrt(least / math.prod(sides))
            rows, columns = (math.ceil(each * growth / self.side) for each in sides)
        return rows, columns

    def _cut(self, size: tuple[int, int], frames: Iterable[Image]) -> Iterator[np.ndarray]:
        """A picture may lack frames, as an image does. The tower repeats its last."""
        resized = (each.resize(size, self.resample) for each in frames)
        while group := list(islice(resized, self.frames_per_picture)):
            yield stacked(group)


def _areas(values: Mapping[str, Any], defaults: Sequence[int]) -> tuple[int, int]:
    """Releases of transformers have spelled these in three ways. A most that is given prevails."""
    least, most = defaults
    for path in ("size.min_pixels", "size.shortest_edge", "min_pixels"):
        least = value_of(values, path, _AREA, least)
    for path in ("size.max_pixels", "size.longest_edge", "max_pixels"):
        most = value_of(values, path, _AREA, most)
    return min(least, most), most
