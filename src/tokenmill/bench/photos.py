"""Made-up JPEGs that cost what photographs do to send and to decode."""

import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

Size = tuple[int, int]  # width and height
ImageFile = bytes | Path | str  # its content, its place or its URL

_QUALITY = 85
_MARGIN = 512  # by which the scene is larger than its photographs
_GRAIN_SIDE = 512
_GRAIN_DEVIATION = 10  # with the quality, this gives about 1.75 bits a pixel
_COLOUR_PATCHES = (8, 12)
_SMALL = (224, 224)


def random_photos(sizes: Sequence[Size], seed: int) -> list[bytes]:
    """Views of one scene, each in its own light, so that not even their tiles are alike."""
    if not sizes:
        return []
    generator = np.random.default_rng(seed)
    width, height = (max(sides) + _MARGIN for sides in zip(*sizes, strict=True))
    colours = generator.integers(48, 208, (*_COLOUR_PATCHES, 3), dtype=np.uint8)
    fields = Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR)
    scene = ImageChops.add(fields, _grain(width, height, generator), offset=-128)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        return list(pool.map(partial(_photo, scene), sizes, generator.spawn(len(sizes))))


def size_of(file: ImageFile) -> Size:
    """From its header, or a small size if that would have to be fetched or cannot be read."""
    if not isinstance(file, str):
        readable = io.BytesIO(file) if isinstance(file, bytes) else file
        with suppress(OSError, Image.DecompressionBombError), Image.open(readable) as image:
            return image.size
    return _SMALL


def _photo(scene: Image.Image, size: Size, generator: np.random.Generator) -> bytes:
    left, top = generator.integers(_MARGIN, size=2).tolist()
    light = (np.arange(256) + generator.integers(-32, 32, (3, 1))).clip(0, 255)
    view = scene.crop((left, top, left + size[0], top + size[1])).point(light.ravel().tolist())
    file = io.BytesIO()
    view.save(file, "JPEG", quality=_QUALITY)
    return file.getvalue()


def _grain(width: int, height: int, generator: np.random.Generator) -> Image.Image:
    """Noise around mid-grey whose amplitude falls with frequency, as that of real scenes does."""
    side = _GRAIN_SIDE
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    spectrum = np.fft.rfft2(generator.standard_normal((side, side))) / np.maximum(frequency, 0.02)
    noise = np.fft.irfft2(spectrum)
    tile = (128 + noise * _GRAIN_DEVIATION / noise.std()).clip(0, 255).astype(np.uint8)
    tiled = np.tile(tile, (-(-height // side), -(-width // side)))[:height, :width]
    return Image.fromarray(tiled).convert("RGB")
