"""The model sees what a viewer shows (V3), and a bad file is refused (V4)."""

import random
import struct
import zlib
from contextlib import suppress
from io import BytesIO

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageFile
from PIL.PngImagePlugin import PngInfo

from tests.media.samples import (
    PIXELS,
    PNG,
    encoded,
    noise,
    png_header,
    png_of,
    png_row,
    read,
    rules,
)
from tests.support.marks import slow
from tokenmill.errors import RequestError
from tokenmill.media.reading.formats import MEDIA_TYPES
from tokenmill.media.sources import open_image

FORMATS = [each.removeprefix("image/").upper() for each in MEDIA_TYPES]
WHITE, RED, BLUE = [255, 255, 255], [255, 0, 0], [0, 0, 255]
# How a camera stores an upright scene, from EXIF's account of where row 0 and column 0 belong.
STORED = {
    1: lambda scene: scene,
    2: lambda scene: scene[:, ::-1],
    3: lambda scene: scene[::-1, ::-1],
    4: lambda scene: scene[::-1],
    5: lambda scene: scene.swapaxes(0, 1),
    6: lambda scene: scene[:, ::-1].swapaxes(0, 1),
    7: lambda scene: scene[::-1, ::-1].swapaxes(0, 1),
    8: lambda scene: scene[::-1].swapaxes(0, 1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def shown(file):
    """The same from the file as from the caller's own `Image.open` of it."""
    pixels = read(file)
    assert_array_equal(read(Image.open(BytesIO(file))), pixels)
    return pixels


def test_the_usual_formats_are_read():
    assert set(FORMATS) - {"AVIF"} == {"JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [(1, 1), (1, 300), (28, 26)], ids=str)
def test_an_ordinary_file_gives_pillows_pixels(format, size):
    file = encoded(noise(*size, 3), format)
    assert_array_equal(shown(file), Image.open(BytesIO(file)).convert("RGB"))


@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"GIF", "BMP"}))
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_upright(format, orientation):
    scene = np.uint8([[0, 50, 100], [150, 200, 250]]).repeat(16, axis=0).repeat(16, axis=1)
    scene = np.dstack([scene] * 3)
    file = encoded(STORED[orientation](scene), format, exif=exif(orientation), lossless=True)
    assert_allclose(shown(file), scene, atol=10 if format in ("JPEG", "AVIF") else 0)


def test_a_decoded_image_is_not_turned_again():
    upright = open_image(encoded(STORED[6](PIXELS), exif=exif(6)), rules()).decode()
    assert_array_equal(read(upright), PIXELS)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}], ids=str)
def test_a_turned_tiff_is_read_from_disk(options, tmp_path):
    grey = PIXELS[..., 0]
    Image.fromarray(STORED[6](grey)).save(tmp_path / "a.tif", exif=exif(6), **options)
    assert_array_equal(read(tmp_path / "a.tif")[..., 0], grey)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("tags", [exif(0), exif(9), b"Exif\0\0junk", exif(6).tobytes()[:18]])
def test_an_unreadable_orientation_counts_as_upright(tags):
    assert_array_equal(shown(encoded(PIXELS, exif=tags)), PIXELS)


def test_the_callers_image_is_left_as_it_was():
    image = Image.open(BytesIO(encoded(noise(6, 9, 4), exif=exif(6))))
    assert_array_equal(read(image), read(image))
    assert_array_equal(image, noise(6, 9, 4))
    assert image.getexif()[0x0112] == 6


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("channels", [2, 4], ids=["LA", "RGBA"])
def test_alpha_is_flattened_on_white(format, channels):
    pixels = noise(16, 16, channels)
    pixels[..., -1] = np.arange(256).reshape(16, 16)
    alpha = pixels[..., -1:] / 255
    expected = np.broadcast_to(pixels[..., :-1] * alpha + 255 * (1 - alpha), (16, 16, 3))
    assert_allclose(shown(encoded(pixels, format, lossless=True)), expected, atol=0.51)


def test_premultiplied_alpha_is_not_multiplied_again():
    assert_allclose(read(Image.new("RGBa", (1, 1), (100, 0, 0, 128))), [[[227, 127, 127]]], atol=1)
    assert_allclose(read(Image.new("La", (1, 1), (100, 128))), [[[227] * 3]], atol=1)


@pytest.mark.parametrize(
    "format, transparency, second",
    [("GIF", 1, WHITE), ("PNG", 1, WHITE), ("PNG", b"\xff\x33", [204, 204, 255])],
)
def test_a_transparent_palette_is_flattened(format, transparency, second):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette(RED + BLUE)
    assert shown(encoded(image, format, transparency=transparency)).tolist() == [[RED, second]]


@pytest.mark.parametrize(
    "bits, colour_type, row, transparent, first",
    [
        (2, 0, "60", "0002", [85] * 3),
        (4, 0, "12", "0002", [17] * 3),
        (8, 0, "1020", "0020", [16] * 3),
        (16, 0, "1010 1011", "1011", [16] * 3),
        (8, 2, "010203 010204", "0001 0002 0004", [1, 2, 3]),
        (16, 2, "0101 0202 0303 0401 0502 0603", "0401 0502 0603", [1, 2, 3]),
    ],
)
def test_a_pngs_transparent_colour_becomes_white(bits, colour_type, row, transparent, first):
    header, key = png_header(2, 1, bits, colour_type), b"tRNS" + bytes.fromhex(transparent)
    assert read(png_of(header, key, png_row(bytes.fromhex(row)))).tolist() == [[first, WHITE]]


@pytest.mark.parametrize(
    "format, values",
    [
        ("PNG", np.uint8([0, 64, 255])),
        ("PNG", np.uint16([0, 64 * 257, 65535])),
        ("TIFF", np.array([0, 64 * 257, 65535], ">u2")),
        ("TIFF", np.int32([-5, 64 * 257, 65535])),
        ("TIFF", np.int32([0, 64, 255])),
        ("TIFF", np.float32([np.nan, 0.25, 1])),
    ],
    ids=str,
)
def test_grey_of_any_depth_is_scaled_not_clipped(format, values):
    assert shown(encoded(values[None], format)).tolist() == [[[0] * 3, [64] * 3, WHITE]]


def test_a_dark_16_bit_image_stays_dark():
    assert read(encoded(np.uint16([[200]]))).tolist() == [[[1, 1, 1]]]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
@pytest.mark.parametrize("profile", [None, b"not a profile"])
def test_cmyk_is_not_inverted(format, profile):
    for inks, colour in (((0, 255, 255, 0), RED), ((0, 0, 0, 0), WHITE), ((0, 0, 0, 255), [0] * 3)):
        file = encoded(Image.new("CMYK", (8, 8), inks), format, icc_profile=profile)
        assert_allclose(shown(file)[0, 0], colour, atol=2)


def test_cmyk_follows_its_profile():
    """That of a press on which all without black ink comes out as L* = 50: 119 in sRGB."""
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    ramp, grey, black = bytes(range(256)), bytes([128, 128, 128]), bytes([0, 128, 128])
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + (grey + black) * 2**3 + ramp * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    file = encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", icc_profile=profile)
    assert_allclose(shown(file)[0, 0], [119] * 3, atol=2)


@pytest.mark.parametrize("format", sorted({*FORMATS, "MPO"} - {"JPEG", "BMP"}))
def test_an_animation_shows_its_first_frame(format):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    file = encoded(first, format, save_all=True, append_images=[second], lossless=True)
    assert_allclose(shown(file)[8, 8], RED, atol=3)


@pytest.mark.parametrize("format", FORMATS)
def test_opening_checks_the_pixels_and_decodes_none(format, monkeypatch):
    file = encoded(PIXELS, format)
    monkeypatch.setattr(ImageFile.ImageFile, "load", pytest.fail)
    assert open_image(file, rules(max_image_pixels=54)).width == 9
    with pytest.raises(RequestError, match=r"9x6 is more than 53 pixels \(max_image_pixels\)"):
        open_image(file, rules(max_image_pixels=53))


@pytest.mark.filterwarnings("error")
def test_the_limit_on_pixels_is_ours_and_not_pillows():
    def claiming(width, height):
        return png_of(png_header(width, height), png_row(b""))

    assert open_image(claiming(8160, 6144), rules()).width == 8160  # a 50-megapixel phone's
    assert open_image(claiming(20_000, 10_000), rules(max_image_pixels=2 * 10**8)).width == 20_000
    for side in (10_000, 2**31 - 1):
        with pytest.raises(RequestError, match="max_image_pixels"):
            open_image(claiming(side, side), rules())
    assert open_image(claiming(65_535, 1), rules()).width == 65_535
    for size in ((40_000_000, 1), (1, 65_536)):
        with pytest.raises(RequestError, match="a side of more than 65,535"):
            open_image(claiming(*size), rules())


def test_a_png_with_megabytes_of_metadata_is_read():
    text = PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "ancestor " * 300_000, zip=True)
    for more in ({"pnginfo": text}, {"icc_profile": bytes(2 << 20)}):
        assert_array_equal(read(encoded(PIXELS, **more)), PIXELS)
    late = b"zTXt" + b"notes\0\0" + zlib.compress(bytes(2 << 20))
    assert read(png_of(png_header(1, 1), png_row(bytes(RED)), late)).tolist() == [[RED]]


def test_an_animated_png_gets_no_canvas_before_its_size_is_checked(monkeypatch):
    animation = b"acTL" + struct.pack(">II", 2, 0)
    cleared_frame = b"fcTL" + struct.pack(">5I2H2B", 0, 1, 1, 0, 0, 1, 1, 1, 0)
    file = png_of(png_header(1, 1), png_header(9000, 9000), animation, cleared_frame, png_row(b""))
    monkeypatch.setattr(Image.core, "fill", pytest.fail)
    with pytest.raises(RequestError, match="max_image_pixels"):
        open_image(file, rules())


def test_a_jpeg_of_endless_scans_is_refused():
    file = encoded(PIXELS, "JPEG", progressive=True)
    assert_array_equal(read(file), Image.open(BytesIO(file)))
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    with pytest.raises(RequestError, match="more than 1,000 scans"):
        read(file[:-2] + last_scan * 2000 + file[-2:])


@pytest.mark.parametrize(
    "file, message",
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC, .* convert it to JPEG"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", "a video, .* send its frames"),
        (b'<?xml version="1.0"?>\n<!-- a -->\n<svg/>', "SVG, .* render it"),
        (b"%PDF-1.7", "a PDF"),
        (b"\xef\xbb\xbf\n<HTML><body><svg/>", "a web page"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 6\n", "PostScript"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"P6 1 1 255 abc", r"not an image in a format that is read \(JPEG, PNG, "),
        (b"BMW is a maker of cars", "not an image"),
    ],
)
def test_another_kind_of_file_is_named(file, message):
    with pytest.raises(RequestError, match=message):
        read(file)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_refused(format):
    file = encoded(noise(40, 40, 3), format)
    for length in (40, len(file) // 2, len(file) - 30):
        with pytest.raises(RequestError, match=f"(?i)the {format} file is damaged or cut short"):
            read(file[:length])


def test_no_flipped_bit_in_a_pngs_pixels_goes_unnoticed():
    for place in range(PNG.index(b"IDAT"), PNG.index(b"IEND") - 4):
        with pytest.raises(RequestError):
            read(PNG[:place] + bytes([PNG[place] ^ 1]) + PNG[place + 1 :])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rounds", [100, slow(5000)])
@pytest.mark.parametrize("format", FORMATS)
def test_a_corrupted_file_is_read_or_refused(format, rounds):
    random_ = random.Random(format)
    modes = ("RGB", "L", "CMYK" if format == "JPEG" else "RGBA")
    files = [encoded(Image.fromarray(PIXELS).convert(each), format, exif=exif(6)) for each in modes]
    for _ in range(rounds):
        file = bytearray(random_.choice(files))
        for _ in range(random_.randint(1, 4)):
            start, length = random_.randrange(len(file)), random_.randint(1, 4)
            kinds = (random_.randbytes(length), b"\xff" * length, bytes(length), b"")
            file[start : start + length] = random_.choice(kinds)
        with suppress(RequestError):
            read(file, max_image_pixels=100_000)
