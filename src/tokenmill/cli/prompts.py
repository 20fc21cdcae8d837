"""The prompts of `tokenmill generate`: from an argument, standard input, text lines or JSONL."""

import difflib
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from tokenmill.cli.image_parts import locate_image, with_sources, without_pixels
from tokenmill.config import files
from tokenmill.config.declare import brief, options_of
from tokenmill.config.image_fields import find_image_field
from tokenmill.config.sampling import SamplingParams
from tokenmill.errors import FileError, RequestError

logger = logging.getLogger(__name__)

STANDARD_STREAM = "-"
PROMPT_FIELDS = {"prompt": str, "prompt_token_ids": list, "messages": list}
_IMAGE_FIELDS = ("image", "images")
_SAMPLING_FIELDS = options_of(SamplingParams)


class InputFormat(StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSONL = "jsonl"


@dataclass(frozen=True)
class Prompt:
    index: int  # among the lines that are not blank, from 0
    where: str  # for messages: "prompts.jsonl, line 40"
    field: str  # one of PROMPT_FIELDS
    content: Any
    params: SamplingParams
    id: Any = None
    images: Sequence[str] = ()  # as the line names them, beside any in its messages
    folder: Path = Path()  # which those names are relative to

    def locate(self, name: str) -> Path | str:
        return locate_image(name, self.folder)

    @property
    def sources(self) -> list[Path | str]:
        """All the images and frames that its line names."""
        return list(map(self.locate, [*self.images, *_names_in(self.field, self.content)]))

    def echo(self, shared_images: Sequence[str]) -> dict[str, Any]:
        """What a result repeats of it."""
        content = self.content
        if self.field == "messages":
            content = with_sources(content, without_pixels)
        images = list(map(without_pixels, [*shared_images, *self.images]))
        return {self.field: content} | ({"images": images} if images else {})


def read_one_prompt(argument: str | None, params: SamplingParams) -> Prompt:
    if argument is None and (sys.stdin is None or sys.stdin.isatty()):
        raise RequestError("no prompt: give one after the model, pipe one in, or use --input FILE")
    if argument is None or argument == STANDARD_STREAM:
        argument = read_standard_input().rstrip("\n")
    if not argument:
        raise RequestError("the prompt is empty")
    return Prompt(0, "the prompt", "prompt", argument, params)


def read_prompts(
    path: str, input_format: InputFormat, params: SamplingParams
) -> tuple[list[Prompt], list[str]]:
    """A file's prompts, and a message for each line that is not one."""
    if path == STANDARD_STREAM:
        source, text = "standard input", read_standard_input()
    else:
        source, text = path, files.read_text(path)
    lines = list(files.placed_lines(text, source))
    if not lines:
        raise FileError(f"{source} holds no prompts")
    if input_format is InputFormat.AUTO:
        input_format = _detect_format(source, text)
    if input_format is InputFormat.JSONL:
        return _read_records(lines, params, _folder_of(path))
    return [
        Prompt(index, where, "prompt", line, params) for index, (where, line) in enumerate(lines)
    ], []


def read_standard_input() -> str:
    return files.decode(sys.stdin.buffer.read() if sys.stdin else b"", "standard input")


def _folder_of(path: str) -> Path:
    """That of a pipe, such as /dev/stdin, holds no images."""
    is_file = path != STANDARD_STREAM and Path(path).is_file() and not path.startswith("/dev/")
    return Path(path).parent if is_file else Path()


def _detect_format(source: str, text: str) -> InputFormat:
    if Path(source).suffix.lower() in (".csv", ".tsv"):
        raise FileError(
            f"{source} looks like a table; convert it to JSONL, "
            "or use --input-format text to take each whole line as a prompt"
        )
    return InputFormat.JSONL if files.looks_like_json(source, text) else InputFormat.TEXT


def _read_records(
    lines: list[tuple[str, str]], params: SamplingParams, folder: Path
) -> tuple[list[Prompt], list[str]]:
    prompts, problems = [], []
    ignored: set[str] = set()
    for index, (where, line) in enumerate(lines):
        try:
            record = files.parse_json_line(line, where)
            prompt = _read_record(index, where, record, params, ignored)
            prompts.append(replace(prompt, folder=folder))
        except FileError as error:
            if index == 0 and not line.rstrip().endswith("}"):
                raise  # a file of another form, such as indented JSON, not a slip in one line
            problems.append(str(error))
    if not prompts:
        raise FileError(problems[0])
    if ignored:
        logger.warning("ignoring the input's fields %s", brief(sorted(ignored)))
    return prompts, problems


def _read_record(
    index: int, where: str, record: dict[str, Any], params: SamplingParams, ignored: set[str]
) -> Prompt:
    # Table exporters write null for a cell that was left empty.
    record = {key: value for key, value in record.items() if value is not None}
    fields = [field for field in PROMPT_FIELDS if field in record]
    if len(fields) != 1:
        raise FileError(
            f"{where}: needs exactly one of {', '.join(PROMPT_FIELDS)}, "
            f"but has {brief(list(record))}"
        )
    field = fields[0]
    content, prompt_id = record.pop(field), record.pop("id", None)
    if not isinstance(content, PROMPT_FIELDS[field]) or not content:
        expected = "string" if field == "prompt" else "list"
        raise FileError(f"{where}: {field} must be a non-empty {expected}, not {brief(content)}")
    images = [name for key in _IMAGE_FIELDS for name in _names(record.pop(key, []), key, where)]
    if not (images or _names_in(field, content)) and (stray := find_image_field(record)):
        raise FileError(
            f"{where}: {stray} is not read; name images in image, or videos in messages"
        )
    if "mm_processor_kwargs" in record:
        raise FileError(f"{where}: give mm_processor_kwargs as a flag, for all lines")

    ignored.update(key for key in record if key not in ignored and not _is_about_sampling(key))
    overrides = {key: _unquoted(key, record[key]) for key in record if key not in ignored}
    try:
        params = replace(params, **overrides) if overrides else params
    except RequestError as error:
        raise FileError(f"{where}: {error}") from None
    return Prompt(index, where, field, content, params, prompt_id, images)


def _names_in(field: str, content: Any) -> list[str]:
    """Of the images and frames in a line's messages."""
    names: list[str] = []
    if field == "messages":
        with_sources(content, names.append)
    return names


def _names(value: Any, key: str, where: str) -> list[str]:
    names = value if isinstance(value, list) else [value] if value != "" else []
    if not all(isinstance(name, str) and name for name in names):
        raise FileError(f"{where}: {key} must be a path or a URL, or a list of them")
    return names


def _unquoted(key: str, value: Any) -> Any:
    """A file converted from CSV has "12" for 12."""
    if isinstance(value, str) and key in _SAMPLING_FIELDS:
        return _SAMPLING_FIELDS[key].kind.parse(value)
    return value


def _is_about_sampling(key: str) -> bool:
    """Data sets carry fields of their own, but a near miss is a slip that changes the answer."""
    return key in _SAMPLING_FIELDS or bool(
        difflib.get_close_matches(key.lower(), _SAMPLING_FIELDS, cutoff=0.8)
    )
