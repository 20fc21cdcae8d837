"""Every kind of source but http(s)."""

import os
import subprocess
import sys
from base64 import b64encode, encodebytes, urlsafe_b64encode
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from urllib.parse import quote

import numpy as np
import psutil
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image

from tests.media.samples import PIXELS, PNG, encoded, noise, read, rules
from tokenmill.errors import RequestError, SettingsError
from tokenmill.media.reading import local_files
from tokenmill.media.sources import describe, is_remote, open_image

LARGE = noise(160, 200, 3)
FILE = encoded(LARGE)
FILE += bytes((1 - len(FILE)) % 3)  # so that its base64 is padded
BASE64 = b64encode(FILE).decode()
DATA_URLS = {
    "plain": f"data:image/png;base64,{BASE64}",
    "wrong type": f"data:image/jpeg;base64,{BASE64}",
    "no type": f"data:;base64,{BASE64}",
    "parameters": f" DATA:image/png;charset=utf-8; BASE64, {BASE64}\n",
    "base64 not declared": f"data:image/png,{BASE64}",
    "no padding": f"data:image/png;base64,{BASE64.rstrip('=')}",
    "more padding": f"data:image/png;base64,{BASE64}==",
    "lines": "data:image/png;base64," + encodebytes(FILE).decode().replace("\n", "\r\n  "),
    "URL-safe": f"data:image/png;base64,{urlsafe_b64encode(FILE).decode()}",
    "quoted base64": f"data:image/png;base64,{quote(BASE64, safe='')}",
    "quoted bytes": f"data:image/png,{quote(FILE)}",
}


@pytest.mark.parametrize("form", DATA_URLS)
def test_a_data_url_is_read_as_people_write_it_up_to_the_limit(form):
    assert_array_equal(read(DATA_URLS[form], max_image_bytes=len(FILE)), LARGE)
    with pytest.raises(RequestError, match="max_image_bytes"):
        read(DATA_URLS[form], max_image_bytes=len(FILE) - 1)


def test_a_data_url_is_measured_before_it_is_decoded():
    with pytest.raises(RequestError, match="max_image_bytes"):
        read("data:;base64," + "!" * 2000, max_image_bytes=1000)


@pytest.mark.parametrize(
    "source, message",
    [
        (f"data:image/png;base64{BASE64}", "no comma"),
        ("data:image/png;base64,", "the file is empty"),
        (f"data:image/png;base64,{b64encode(PNG)}", r"call \.decode\(\)"),
        (f"data:image/png;base64,{DATA_URLS['plain']}", "second data: prefix"),
        ("data:image/png;base64,{image}", "it has '{' after 0 characters"),
        ("data:image/png;base64,AAAA\ud800", "after 4 characters"),
        (f"data:image/png;base64,{BASE64[:401]}", "it is cut short"),
        (f"data:image/png;base64,{BASE64[:400]}", "the PNG file is damaged or cut short"),
        (f"data:image/png;base64,{b64encode(b64encode(PNG)).decode()}", "is base64 text"),
        ("data:image/svg+xml,%3Csvg xmlns='x'/%3E", "SVG"),
        (BASE64, "must be a URL. For base64, put data:image/png;base64, in front"),
        ("photos/cat.png", "give a pathlib.Path in Python, or file:///PATH"),
        ("C:\\photos\\cat.png", "must be a URL"),
        ("", "must be a URL"),
        ("s3://bucket/cat.png", "s3: URLs are not read"),
        (None, "must be a URL, a Path, .* not NoneType"),
        (np.zeros((2, 8, 8, 3)), r"shape \[2, 8, 8, 3\] is not an image"),
        (np.zeros((8, 8, 5)), "is not an image"),
        (np.zeros((0, 8, 3)), "the image is empty"),
        (np.full((8, 8), 200.0), "float64 must have values from 0 to 1, not from 200 to 200"),
        (np.full((8, 8), np.nan), "must have values from 0 to 1"),
        (np.full((8, 8), 256), "int64 must have values from 0 to 255"),
        (np.full((8, 8), "a"), "give uint8 or floats"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_mistaken_source_is_explained(source, message):
    with pytest.raises(RequestError, match=message):
        read(source)


@pytest.fixture
def folder(tmp_path):
    """`allowed` has an image, and so has the folder beside it, whose name begins alike."""
    for name in ("allowed", "allowed-not"):
        (tmp_path / name / "sub").mkdir(parents=True)
        (tmp_path / name / "sub" / "a é#1.png").write_bytes(PNG)
    (tmp_path / "allowed" / "in").symlink_to("sub")
    (tmp_path / "allowed" / "out").symlink_to("../allowed-not")
    (tmp_path / "alias").symlink_to("allowed")
    return tmp_path / "allowed"


@pytest.mark.parametrize(
    "url",
    [
        "file://{}/sub/a%20%C3%A9%231.png",
        "file://{}/sub/a é#1.png",
        "FILE://localhost{}/in/a é#1.png",
        "file:{}/../alias/sub/a é#1.png",
    ],
)
def test_a_file_url_is_read_under_the_allowed_folder_only(folder, url):
    for allowed in (folder, folder.parent / "alias"):
        assert_array_equal(read(url.format(folder), allowed_local_media_path=allowed), PIXELS)
    with pytest.raises(RequestError, match="unless allowed_local_media_path is set"):
        read(url.format(folder))


@pytest.mark.parametrize("way", ["-not", "/../allowed-not", "/%2e%2e/allowed-not", "/out"])
def test_no_answer_tells_what_is_outside(folder, way):
    for name in ("sub/a é#1.png", "sub", "missing", "sub/a é#1.png/below"):
        with pytest.raises(RequestError, match=r"^the file is not under allowed_local_media_path$"):
            read(f"file://{folder}{way}/{name}", allowed_local_media_path=folder)


def test_a_link_made_after_the_check_is_not_followed(folder, monkeypatch):
    check = local_files._names_within

    def check_and_swap(*arguments):
        names = check(*arguments)
        (folder / "sub").rename(folder / "old")
        (folder / "sub").symlink_to("../allowed-not/sub")
        return names

    monkeypatch.setattr(local_files, "_names_within", check_and_swap)
    with pytest.raises(RequestError, match="the file cannot be read"):
        open_image(f"file://{folder}/sub/a é#1.png", rules(allowed_local_media_path=folder))


@pytest.mark.parametrize(
    "url, message",
    [
        ("file://{}/pipe", "not a regular file"),
        ("file://{}/sub", "not a regular file"),
        ("file://{}", "not a regular file"),
        ("file://{}/pipe/below", "cannot be read"),
        ("file://{}/missing", "No such file"),
        ("file://{}/a%00", "not under|cannot be read"),
        ("file://elsewhere{}/sub/a é#1.png", "takes an absolute path"),
        ("file:cat.png", "takes an absolute path"),
    ],
)
def test_a_file_url_must_name_a_regular_file(folder, url, message):
    os.mkfifo(folder / "pipe")
    with pytest.raises(RequestError, match=message):
        read(url.format(folder), allowed_local_media_path=folder)


def test_the_allowed_folder_must_exist(tmp_path):
    with pytest.raises(SettingsError, match=r"allowed_local_media_path .* is not a folder"):
        rules(allowed_local_media_path=tmp_path / "missing")


def test_files_are_limited_in_size_and_none_stays_open(folder):
    path = folder / "sub" / "a é#1.png"
    before = psutil.Process().num_fds()
    for source in (path, path.as_uri(), PNG, bytearray(PNG)):
        opened = open_image(source, rules(allowed_local_media_path=folder))
        assert psutil.Process().num_fds() <= before
        assert_array_equal(opened.decode(), PIXELS)
        with pytest.raises(RequestError, match="max_image_bytes"):
            read(source, allowed_local_media_path=folder, max_image_bytes=len(PNG) - 1)
    assert psutil.Process().num_fds() <= before


def test_a_file_that_changes_before_it_is_decoded_is_checked_again(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(PNG)
    opened = open_image(path, rules(max_image_pixels=100))
    for pixels, message in ((PIXELS[:2], "was 9x6 .* is 9x2 now"), (LARGE, "max_image_pixels")):
        path.write_bytes(encoded(pixels))
        with pytest.raises(RequestError, match=message):
            opened.decode()
    path.unlink()
    with pytest.raises(RequestError, match="No such file"):
        opened.decode()


def test_the_programs_own_path_may_be_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as writer:
        writer.submit(pipe.write_bytes, PNG)
        assert_array_equal(read(pipe), PIXELS)


@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)], ids=["HWC", "CHW"])
def test_arrays_in_either_order_and_range(library, axes):
    for values in (PIXELS, PIXELS.astype(np.int64), PIXELS / 255, np.float16(PIXELS / 255)):
        assert_array_equal(read(library(values.transpose(axes))), PIXELS)
    grey = PIXELS[..., :1]
    assert_array_equal(read(library(grey.transpose(axes))), grey.repeat(3, axis=2))
    assert_array_equal(read(library(grey[..., 0])), grey.repeat(3, axis=2))
    assert (read(library(np.zeros((6, 9, 4), np.uint8).transpose(axes))) == 255).all()


def test_an_ambiguous_shape_follows_its_librarys_custom():
    values = noise(3, 5, 3)
    assert_array_equal(read(values), values)
    assert_array_equal(read(torch.tensor(values)), values.transpose(1, 2, 0))


def test_a_tensor_may_have_a_gradient_and_a_type_that_numpy_lacks():
    assert (read(torch.full((3, 8, 8), 0.25, dtype=torch.bfloat16, requires_grad=True)) == 64).all()


def test_images_in_memory_are_limited_in_pixels():
    for source in (PIXELS, Image.fromarray(PIXELS)):
        with pytest.raises(RequestError, match="9x6 is more than 53 pixels"):
            open_image(source, rules(max_image_pixels=53))


def test_an_rgb_image_is_not_copied():
    image = Image.fromarray(PIXELS)
    assert open_image(image, rules()).decode() is image


def test_threads_may_share_an_image_that_is_not_loaded_yet():
    with ThreadPoolExecutor(4) as threads:
        for _ in range(10):
            for pixels in threads.map(read, [Image.open(BytesIO(FILE))] * 4):
                assert_array_equal(pixels, LARGE)


def test_an_image_closed_too_early_is_explained(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    with Image.open(tmp_path / "a.png") as image:
        opened = open_image(image, rules())
    with pytest.raises(RequestError, match="closed before it was read"):
        opened.decode()


@pytest.mark.parametrize(
    "source, label, remote",
    [
        ("https://me:secret@a.test:8/b.png?key=secret#secret", "https://a.test:8/b.png", True),
        ("https://me:sec/ret@a.test/b.png", "https: URL", True),
        (" HTTP://a.test/\x1b[0m\ud800", "http://a.test/?[0m?", True),
        (f"http://a.test/{'x' * 900}.png", f"http://a.test/{'x' * 33}...{'x' * 46}.png", True),
        (DATA_URLS["plain"], "data: URL", False),
        (BASE64, "string", False),
        ("file:///home/me/cat.png", "cat.png", False),
        ("photos/cat.png", "cat.png", False),
        (Path("/home/me/cat.png"), "cat.png", False),
        (PNG, "bytes", False),
        (PIXELS, "array", False),
        (Image.new("L", (1, 1)), "PIL image", False),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_label_is_short_and_holds_no_secret(source, label, remote):
    assert (describe(source), is_remote(source)) == (label, remote)


def test_reading_images_imports_nothing_heavy():
    code = "import sys, tokenmill.media.sources; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "aiohttp", "fastapi", "msgspec", "PIL.EpsImagePlugin"} & set(modules)
