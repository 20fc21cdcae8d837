"""What a viewer shows of an image: upright, on white, in 8-bit RGB."""

from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageCms
from PIL.Image import Transpose
from PIL.TiffImagePlugin import TiffImageFile

_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_UPRIGHT = 1
_FIRST_SIDEWAYS = 5


def orientation_of(image: Image.Image) -> int:
    """EXIF's number for it. Nothing is decoded, and damaged metadata counts as none."""
    if isinstance(image, TiffImageFile):  # which Pillow turns by itself
        return _UPRIGHT
    # A stand-in, as a PNG would decode itself to look for more, and any image keeps what it finds.
    metadata = Image.Image()
    metadata.info = dict(image.info)
    with suppress(Exception):
        if (orientation := metadata.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
            return int(orientation)
    return _UPRIGHT


def upright_size(image: Image.Image, orientation: int) -> tuple[int, int]:
    return (image.height, image.width) if orientation >= _FIRST_SIDEWAYS else image.size


def as_shown(image: Image.Image, orientation: int = _UPRIGHT) -> Image.Image:
    """The image itself, if there is nothing to do. It is never changed."""
    image = _to_rgb(image)
    if orientation != _UPRIGHT:
        image = image.transpose(_TURNS[orientation])
        image.info.clear()  # or it would be turned again, were it given back as a source
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image)
    elif image.mode == "CMYK":
        image = _as_printed(image)
    elif image.mode == "La":
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _to_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow would clip, and leave all but the darkest values white."""
    values = np.asarray(grey)
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    levels *= 255 / _white_of(grey.mode, float(levels.max()))
    if (transparent := grey.info.get("transparency")) is not None:
        levels[values == transparent] = 255
    return Image.fromarray(levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8))


def _white_of(mode: str, brightest: float) -> float:
    """32-bit images have no agreed range, so theirs is the smallest usual one that holds them."""
    usual = {"F": (1, 255, 65535), "I": (255, 65535)}.get(mode, (65535,))
    return next((white for white in usual if brightest <= white), brightest)


def _as_printed(inks: Image.Image) -> Image.Image:
    """Without the press's profile, Pillow's formula gives colours that are far too vivid."""
    if profile := inks.info.get("icc_profile"):
        with suppress(ImportError, ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(inks, BytesIO(profile), screen, outputMode="RGB")
            return shown or inks
    return inks
