"""Small image files, and a short way to read one."""

import struct
import zlib
from io import BytesIO

import numpy as np
from PIL import Image

from tokenmill.config.settings import Settings
from tokenmill.media.sources import MediaRules, open_image


def rules(**settings):
    return MediaRules.of(Settings(**settings))


def read(source, **settings):
    """The pixels, which must be RGB and of the size that the header promised."""
    opened = open_image(source, rules(**settings))
    image = opened.decode()
    assert (image.mode, image.size) == ("RGB", (opened.width, opened.height))
    return np.asarray(image)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def encoded(image, format="PNG", **options):
    file = BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, format, **options
    )
    return file.getvalue()


def png_of(*chunks):
    """From chunks, each its type and then its data, for files that Pillow does not write."""
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (*chunks, b"IEND")
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def png_header(width, height, bits=8, colour_type=2):
    return b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)


def png_row(row):
    return b"IDAT" + zlib.compress(b"\0" + row)


PIXELS = noise(6, 9, 3)
PNG = encoded(PIXELS)
