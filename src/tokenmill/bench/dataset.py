"""Requests from a file in trtllm-bench's format."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tokenmill.bench.photos import ImageFile
from tokenmill.bench.workload import Request, is_url
from tokenmill.config.declare import brief
from tokenmill.config.files import parse_jsonl, read_bytes, read_text
from tokenmill.config.image_fields import find_image_field
from tokenmill.errors import FileError

logger = logging.getLogger(__name__)

_VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".webm")
_WINDOWS_FILES = ("thumbs.db", "desktop.ini")


def read_dataset(path: Path, limit: int | None = None, *, videos: bool = False) -> list[Request]:
    """With `videos`, that is what `media_paths` name."""
    requests = []
    for where, record in islice(parse_jsonl(read_text(path), path), limit):
        request = _parse_request(record, where)
        if not record.get("media_paths") and (stray := find_image_field(record)):
            raise FileError(f"{where}: {stray} is not read; list the files in media_paths")
        try:
            requests.append(_with_media(request, record.get("media_paths"), path.parent, videos))
        except FileError as error:
            raise FileError(f"{where}: media_paths: {error}") from None
    if not requests:
        raise FileError(f"{path} holds no requests")
    if limit and len(requests) < limit:
        logger.warning("%s holds only %d of the %d requests asked for", path, len(requests), limit)
    return requests


def _with_media(request: Request, names: object, home: Path, videos: bool) -> Request:
    if not names:
        return request
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise FileError(f"expected a list of paths or URLs, not {brief(names)}")
    files: list[ImageFile] = []
    clips: list[list[ImageFile]] = []
    for name in names:
        if name.lower().endswith(_VIDEO_SUFFIXES):
            raise FileError(
                f"{brief(name)} is a video file, which cannot be decoded: name a folder of its "
                "frames, as `ffmpeg -i FILE -vf fps=2 FOLDER/%d.jpg` writes them"
            )
        if is_url(name):
            files.append(name)
        elif (path := _find(name, home)).is_dir():
            if not videos:
                raise FileError(f"{brief(name)} is a folder, which needs --modality video")
            clips.append(_frames_in(path))
        else:
            read_bytes(path, 0)
            files.append(path)
    if videos:
        return replace(request, videos=[*clips, files] if files else clips)
    return replace(request, images=files)


def _find(name: str, home: Path) -> Path:
    """Beside the dataset, or else from the working folder, where trtllm-bench looks."""
    with suppress(OSError):  # such as a name that is too long
        for path in (home / name, Path(name)):
            if path.exists():
                return path
    raise FileError(f"found no {brief(name)} beside the dataset or in the working folder")


def _frames_in(folder: Path) -> list[ImageFile]:
    visible = (path for path in folder.glob("[!.]*") if path.name.lower() not in _WINDOWS_FILES)
    frames = [path for path in visible if path.is_file()]
    if not frames:
        raise FileError(f"{folder} holds no frames")
    return [*sorted(frames, key=_with_padded_numbers)]


def _with_padded_numbers(path: Path) -> str:
    """So that 9.jpg sorts before 10.jpg."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _parse_request(record: Mapping[str, Any], where: str) -> Request:
    if "output_tokens" not in record:
        raise FileError(f'{where}: "output_tokens", the number of tokens to generate, is missing')
    output_len = _whole_number(record["output_tokens"], 1, f"{where}: output_tokens")
    return Request(_parse_prompt(record, where), output_len, where)


def _parse_prompt(record: Mapping[str, Any], where: str) -> list[int] | str:
    for key in ("input_ids", "logits"):  # the second is the first's old name
        if (ids := record.get(key)) is not None:
            if not isinstance(ids, list) or not ids:
                raise FileError(f"{where}: {key} must be a list of one or more token ids")
            what = f"{where}: each of {key}"
            return [_whole_number(token, 0, what) for token in ids]
    text = record.get("prompt")
    if text is None:
        raise FileError(f'{where}: a request needs "input_ids" or "prompt"')
    if not isinstance(text, str) or not text:
        raise FileError(f"{where}: prompt must be a string that is not empty; ids go in input_ids")
    return text


def _whole_number(value: object, lowest: int, what: str) -> int:
    if isinstance(value, float) and value.is_integer():  # as data frames write them
        value = int(value)
    if type(value) is not int or value < lowest:
        raise FileError(f"{what} must be a whole number from {lowest} up, not {brief(value)}")
    return value
