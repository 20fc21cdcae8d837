"""The JSONL that `tokenmill generate` writes. Finished results are never lost or overwritten."""

import json
import os
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tokenmill.cli.image_parts import locate_image
from tokenmill.cli.prompts import PROMPT_FIELDS, STANDARD_STREAM, Prompt
from tokenmill.cli.terminal import reporting_write_failure
from tokenmill.config import files
from tokenmill.errors import FileError
from tokenmill.outputs import Logprob, RequestOutput, finite_logprob

_RECORD_START = b'{"index": '


class ResultWriter:
    def __init__(
        self, stream: BinaryIO, name: str, images: Sequence[str], *, keep_bytes: int | None = None
    ) -> None:
        self._stream = stream
        self._name = name
        self._images = images
        self._keep_bytes = keep_bytes

    def write(self, prompt: Prompt, result: RequestOutput) -> None:
        line = json.dumps(_record(prompt, self._images, result), ensure_ascii=False) + "\n"
        with reporting_write_failure(self._name):
            # Cutting only now means that a run which fails to start leaves the file as it was.
            if self._keep_bytes is not None:
                self._stream.truncate(self._keep_bytes)
                self._keep_bytes = None
            self._stream.write(line.encode(errors="backslashreplace"))
            self._stream.flush()


@contextmanager
def open_results(
    output: str,
    source: str | None,
    prompts: Sequence[Prompt],
    images: Sequence[str],
    *,
    overwrite: bool,
    resume: bool,
) -> Iterator[tuple[ResultWriter, set[int]]]:
    """A writer, and the indices of the prompts that the file already answers.

    `images` names those that go with every prompt.
    """
    if source is not None and _same_file(source, output):
        raise FileError("the output is the same file as the input; choose another --output")
    if output == STANDARD_STREAM:
        yield ResultWriter(sys.stdout.buffer, "standard output", images), set()
        return

    path = Path(output)
    answered: set[int] = set()
    keep_bytes = None
    with reporting_write_failure(output):
        is_new = not os.path.lexists(path)
        if path.is_file() and path.stat().st_size:
            if not (overwrite or resume):
                raise FileError(
                    f"{output} is not empty; add --resume to continue it, "
                    "or --overwrite to replace it"
                )
            _check_is_no_image(output, prompts, images)
            answered, keep_bytes = _read_answered(path, prompts, images) if resume else (set(), 0)
        stream = path.open("ab")
    try:
        yield ResultWriter(stream, output, images, keep_bytes=keep_bytes), answered
    finally:
        with suppress(OSError):  # every write was flushed, so any failure is already reported
            stream.close()
            if is_new and not path.stat().st_size:
                path.unlink()


def _same_file(source: str, output: str) -> bool:
    """Sees through links, and through a shell's redirections."""
    try:
        read = Path(source).stat() if source != STANDARD_STREAM else os.fstat(sys.stdin.fileno())
        written = (
            Path(output).stat() if output != STANDARD_STREAM else os.fstat(sys.stdout.fileno())
        )
    except (OSError, ValueError):
        return False
    return os.path.samestat(read, written) and stat.S_ISREG(read.st_mode)


def _check_is_no_image(output: str, prompts: Sequence[Prompt], images: Sequence[str]) -> None:
    sources = {locate_image(name, Path()) for name in images}
    sources.update(source for prompt in prompts for source in prompt.sources)
    if any(isinstance(source, Path) and _same_file(str(source), output) for source in sources):
        raise FileError(f"{output} is one of the images; choose another --output")


def _read_answered(
    path: Path, prompts: Sequence[Prompt], images: Sequence[str]
) -> tuple[set[int], int]:
    """The indices answered, and the length of the file's whole lines."""
    data = files.read_bytes(path)
    whole, newline, last = data.rpartition(b"\n")
    if not _RECORD_START.startswith(last[: len(_RECORD_START)]):  # else a kill cut it short
        raise FileError(f"cannot resume {path}: it does not end with a result")
    by_index = {prompt.index: prompt for prompt in prompts}
    answered = set()
    for where, record in files.parse_jsonl(files.decode(whole, str(path)), path):
        index = record.get("index")
        prompt = by_index.get(index) if isinstance(index, int) else None
        asked = {key: record[key] for key in (*PROMPT_FIELDS, "images") if key in record}
        if prompt is None or "outputs" not in record or asked != prompt.echo(images):
            raise FileError(f"cannot resume: {where} does not answer this input")
        answered.add(prompt.index)
    return answered, len(whole + newline)


def _record(prompt: Prompt, images: Sequence[str], result: RequestOutput) -> dict[str, Any]:
    record: dict[str, Any] = {"index": prompt.index}
    if prompt.id is not None:
        record["id"] = prompt.id
    record |= prompt.echo(images)
    record["num_prompt_tokens"] = len(result.prompt_token_ids)
    if result.prompt_logprobs is not None:
        record["prompt_logprobs"] = [_logprobs(position) for position in result.prompt_logprobs]
    record["outputs"] = []
    for choice in result.outputs:
        written: dict[str, Any] = {
            "text": choice.text,
            "token_ids": list(choice.token_ids),
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
        }
        if choice.logprobs is not None:
            written["logprobs"] = [_logprobs(position) for position in choice.logprobs]
        record["outputs"].append(written)
    return record


def _logprobs(position: Mapping[int, Logprob] | None) -> dict[int, Any] | None:
    if position is None:
        return None
    return {
        token: {"logprob": finite_logprob(entry.logprob), "rank": entry.rank}
        for token, entry in position.items()
    }
