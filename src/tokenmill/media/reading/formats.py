"""The file formats that are read, told by their first bytes.

Each goes straight to its own reader. `Image.open` would try others, some of which run programs,
and apply a limit on pixels that is global to the process.
"""

import re
from dataclasses import dataclass

from PIL import features
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from tokenmill.errors import RequestError

SIGNATURE_BYTES = 512


@dataclass(frozen=True)
class Format:
    name: str
    signature: bytes  # a pattern
    reader: type[ImageFile]


_FORMATS = [
    Format("JPEG", rb"\xff\xd8\xff", JpegImageFile),  # an MPO is a JPEG with more after its end
    Format("PNG", rb"\x89PNG\r\n\x1a\n", PngImageFile),
    Format("WebP", rb"RIFF....WEBP", WebPImageFile),
    Format("GIF", rb"GIF8[79]a", GifImageFile),
    Format("BMP", rb"BM.{13}\0\0\0", BmpImageFile),
    Format("TIFF", rb"II[*+]\0|MM\0[*+]", TiffImageFile),
]
_AVIF = rb"....ftyp(....){0,12}avi[fs]"
if "avif" in features.modules and features.check_module("avif"):
    from PIL.AvifImagePlugin import AvifImageFile

    _FORMATS.append(Format("AVIF", _AVIF, AvifImageFile))

MEDIA_TYPES = [f"image/{each.name.lower()}" for each in _FORMATS]

_TEXT = rb"(?i)(\xef\xbb\xbf)?\s*"
_CONVERT = "which is not read; convert it to JPEG or PNG"
_MISTAKES = {
    rb"\Z": "empty",
    _AVIF: "AVIF, which this build of Pillow does not read; convert it to JPEG or PNG",
    rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)": f"HEIC, {_CONVERT}",
    rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ": "a video, which is not read; send its frames",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"JPEG XL, {_CONVERT}",
    rb"\xffO\xffQ|\0\0\0\x0cjP  ": f"JPEG 2000, {_CONVERT}",
    rb"%PDF": "a PDF, which is not read; render its pages as PNG",
    rb"%!PS|\xc5\xd0\xd3\xc6": "PostScript, which is not read; render it as PNG",
    _TEXT + rb"<(!doctype html|html|head|body)": "a web page; give the address of the image itself",
    _TEXT + rb"(<[?!].*)?<svg": "SVG, which is not read; render it as PNG",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the image with `git lfs pull`",
    rb"/9j/|iVBORw0KGg|UklGR|R0lGOD|data:": "base64 text, not an image's own bytes",
}


def identify(start: bytes) -> Format:
    for each in _FORMATS:
        if re.match(each.signature, start, re.DOTALL):
            return each
    for signature, what in _MISTAKES.items():
        if re.match(signature, start, re.DOTALL):
            raise RequestError(f"the file is {what}")
    names = ", ".join(each.name for each in _FORMATS)
    raise RequestError(f"the file is not an image in a format that is read ({names})")
