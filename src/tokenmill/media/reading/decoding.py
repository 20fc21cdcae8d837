"""Reading an image's file: its header at once, and its pixels when they are wanted."""

import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from io import SEEK_CUR, BytesIO
from typing import BinaryIO

from PIL.Image import Image
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile

from tokenmill.errors import RequestError
from tokenmill.media.reading.formats import SIGNATURE_BYTES, Format, identify
from tokenmill.media.reading.opened import OpenImage, refusing
from tokenmill.media.reading.rules import MediaRules
from tokenmill.media.reading.viewing import as_shown, orientation_of, upright_size

Opener = Callable[[], AbstractContextManager[BinaryIO]]

# Each scan of a JPEG is a pass over the whole image, and may take only a few bytes. Encoders write
# about ten. The margin is for the marker's bytes in other data, such as a phone's appended video.
_MAX_SCANS = 1000
_START_OF_SCAN = b"\xff\xda"


def open_bytes(data: bytes, rules: MediaRules) -> OpenImage:
    rules.check_bytes(len(data))
    return open_file(partial(BytesIO, data), rules)


def open_file(opener: Opener, rules: MediaRules) -> OpenImage:
    """The file is opened now, and again to decode it."""
    with opener() as file:
        format = _format_of(file)
        with refusing(f"the {format.name} file"):
            image = _read_header(file, format, rules)
            size = upright_size(image, orientation_of(image))
    return OpenImage(*size, partial(_decode, opener, rules))


def _decode(opener: Opener, rules: MediaRules) -> Image:
    with opener() as file:
        format = _format_of(file)
        with refusing(f"the {format.name} file"):
            if format.name == "PNG":
                _read_header(file, format, rules).verify()  # decoding skips the pixels' checksums
            elif format.name == "JPEG":
                _check_scans(file)
            image = _read_header(file, format, rules)
            orientation = orientation_of(image)
            try:
                image.load()
            except ValueError as error:  # metadata may follow the pixels too
                image = _read_header(_without_png_metadata(file, error), format, rules)
                image.load()
            # The reader would keep the file's bytes, and for some formats a canvas as well.
            return as_shown(image._new(image.im), orientation)


def _format_of(file: BinaryIO) -> Format:
    return identify(file.read(SIGNATURE_BYTES))


def _read_header(file: BinaryIO, format: Format, rules: MediaRules) -> ImageFile:
    if format.name == "PNG":
        _check_png_size(file, rules)
    file.seek(0)
    try:
        image = format.reader(file)
    except ValueError as error:
        image = format.reader(_without_png_metadata(file, error))
    rules.check_pixels(*image.size)
    if isinstance(image, PngImageFile):
        _scale_transparent_colour(image)
    return image


def _check_png_size(file: BinaryIO, rules: MediaRules) -> None:
    """Pillow fills a canvas while it opens an animated PNG, of the size in the last header."""
    file.seek(8)
    while len(start := file.read(16)) == 16:
        length, kind, width, height = struct.unpack(">I4sII", start)
        if kind in (b"IDAT", b"fdAT"):
            return
        if kind == b"IHDR":
            rules.check_pixels(width, height)
        file.seek(length - 4, SEEK_CUR)


def _without_png_metadata(file: BinaryIO, error: ValueError) -> BinaryIO:
    """Raises `error`, unless it is of Pillow's limit on metadata, which Photoshop can pass."""
    if "MAX_TEXT" not in str(error):
        raise error
    file.seek(0)
    file, lean = BytesIO(file.read()), BytesIO()  # so that no length can ask for more than there is
    lean.write(file.read(8))
    while len(start := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", start)
        rest = file.read(length + 4)
        if kind not in (b"iCCP", b"iTXt", b"zTXt"):
            lean.write(start + rest)
    lean.seek(0)
    return lean


def _scale_transparent_colour(image: PngImageFile) -> None:
    """Pillow brings these pixels to 8 bits, but not the colour that is compared with them."""
    if (colour := image.info.get("transparency")) is None:
        return
    match image.tile[0][3]:
        case "L;2" if colour < 4:
            image.info["transparency"] = colour * 85
        case "L;4" if colour < 16:
            image.info["transparency"] = colour * 17
        case "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in colour)


def _check_scans(file: BinaryIO) -> None:
    file.seek(0)
    data = file.read()
    if data.count(_START_OF_SCAN) > _MAX_SCANS + len(data) // 32768:
        raise RequestError(f"the JPEG file has more than {_MAX_SCANS:,} scans")
