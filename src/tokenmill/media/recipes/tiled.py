"""What the families share that cut an image into square tiles, each a picture of its own."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL.Image import Image

from tokenmill.media.recipes.base import Modality, Recipe, stacked


@dataclass(frozen=True)
class TiledRecipe(Recipe):
    side: int  # of a tile, in pixels
    tokens_per_tile: int

    def mention(self, modality: Modality) -> list[int]:
        return [self.placeholders[modality]]

    @property
    def most_tokens(self) -> int:
        return self.tokens_per_tile

    def blank(self, tokens: int) -> tuple[tuple[int, ...], int]:
        return (1, self.side, self.side, 3), self.tokens_per_tile


def tiles_of(image: Image, side: int) -> Iterator[np.ndarray]:
    """Row by row, each [1, side, side, 3]."""
    rows, columns = image.height // side, image.width // side
    grid = stacked([image]).reshape(rows, side, columns, side, 3)
    return (grid[None, row, :, column] for row, column in np.ndindex(rows, columns))
