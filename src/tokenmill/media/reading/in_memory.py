"""Images that the program already holds: Pillow's, NumPy's and torch's. None is copied early."""

import threading
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from tokenmill.errors import RequestError
from tokenmill.media.reading.opened import OpenImage, refusing
from tokenmill.media.reading.rules import MediaRules
from tokenmill.media.reading.viewing import as_shown, orientation_of, upright_size

# An image from `Image.open` reads its file on first use, which two threads must not do at once.
_LOADING = [threading.Lock() for _ in range(61)]
_CHANNELS = (1, 3, 4)
_ROUNDING = 0.01  # by which floats may stray from their range, as resized ones do


def open_pillow(image: Image.Image, rules: MediaRules) -> OpenImage:
    with _lock_of(image):
        rules.check_pixels(*image.size)
        orientation = orientation_of(image)
        return OpenImage(*upright_size(image, orientation), partial(_show, image, orientation))


def _lock_of(image: Image.Image) -> threading.Lock:
    return _LOADING[id(image) % len(_LOADING)]


def _show(image: Image.Image, orientation: int) -> Image.Image:
    with refusing("the image"):
        with _lock_of(image):
            if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
                raise RequestError("the image's file was closed before it was read; call load()")
            image.load()
        return as_shown(image, orientation)


def is_array(source: Any) -> bool:
    return hasattr(source, "shape") and hasattr(source, "__array__")


def open_array(array: Any, rules: MediaRules) -> OpenImage:
    shape = tuple(array.shape)
    channels_first = _has_channels_first(shape, _is_tensor(array))
    height, width = shape[1:] if channels_first else shape[:2]
    rules.check_pixels(width, height)
    return OpenImage(width, height, partial(_show_array, array, channels_first))


def _is_tensor(array: Any) -> bool:
    return hasattr(array, "detach")


def _has_channels_first(shape: tuple[int, ...], is_tensor: bool) -> bool:
    if len(shape) == 2:
        return False
    if len(shape) != 3 or not (shape[0] in _CHANNELS or shape[2] in _CHANNELS):
        raise RequestError(
            f"an array of shape {list(shape)} is not an image: give [height, width], with 1, 3 or "
            "4 channels before or after"
        )
    # If both ends could be channels, each library's custom decides.
    return shape[0] in _CHANNELS and (is_tensor or shape[2] not in _CHANNELS)


def _show_array(array: Any, channels_first: bool) -> Image.Image:
    with refusing("the array"):
        if _is_tensor(array):
            array = array.detach().cpu()
            array = (array.float() if array.is_floating_point() else array).numpy()
        pixels = _to_bytes(np.asarray(array))
        if channels_first:
            pixels = pixels.transpose(1, 2, 0)
        return as_shown(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _to_bytes(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "biuf":
        raise RequestError(f"an array of {values.dtype} is not an image: give uint8 or floats")
    white = 255 if values.dtype.kind in "iu" else 1
    low, high = float(values.min()), float(values.max())
    if not -_ROUNDING <= low <= high <= white + _ROUNDING:
        raise RequestError(
            f"an image of {values.dtype} must have values from 0 to {white}, "
            f"not from {low:g} to {high:g}"
        )
    levels: np.ndarray = values.astype(np.float32) * (255 / white)
    return levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8)
