"""The requests of a benchmark: drawn at random, or read from a dataset in trtllm-bench's format."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.config.declare import brief
from tokenmill.config.files import read_jsonl
from tokenmill.errors import FileError

logger = logging.getLogger(__name__)

GPU_REQUESTS = 1000
CPU_REQUESTS = 32
SERVED_PER_SLOT = 4
FEWEST_SERVED = 16
UNLIMITED_SERVED = 256


@dataclass(frozen=True)
class Request:
    prompt: list[int] | str
    output_len: int
    origin: str  # names the request in errors


@dataclass(frozen=True)
class RandomWorkload:
    """Requests that can be drawn only once the model's vocabulary is known."""

    input_len: int
    output_len: int
    count: int | None  # None: as many as suit the device
    seed: int

    def requests(self, vocab_size: int, *, on_gpu: bool) -> list[Request]:
        count = self.count or (GPU_REQUESTS if on_gpu else CPU_REQUESTS)
        return random_requests(count * [(self.input_len, self.output_len)], vocab_size, self.seed)


def served_requests(concurrency: int | None) -> int:
    """How many to send to a server, so that each run of a sweep takes a similar time."""
    return max(SERVED_PER_SLOT * concurrency, FEWEST_SERVED) if concurrency else UNLIMITED_SERVED


def random_requests(
    lengths: Sequence[tuple[int, int]], vocab_size: int, seed: int
) -> list[Request]:
    """One request for each (input, output) length. No first token repeats while others are left."""
    generator = np.random.default_rng(seed)
    first_tokens = generator.permutation(vocab_size)
    requests = []
    for index, (input_len, output_len) in enumerate(lengths):
        prompt = generator.integers(vocab_size, size=input_len)
        prompt[0] = first_tokens[index % vocab_size]
        requests.append(Request(prompt.tolist(), output_len, "--input-len and --output-len"))
    return requests


def read_dataset(path: Path, limit: int | None = None) -> list[Request]:
    requests = [
        _parse_request(record, f"{path}, line {number}")
        for number, record in islice(read_jsonl(path), limit)
    ]
    if not requests:
        raise FileError(f"{path} holds no requests")
    if limit and len(requests) < limit:
        logger.warning("%s holds only %d of the %d requests asked for", path, len(requests), limit)
    return requests


def _parse_request(record: Mapping[str, Any], where: str) -> Request:
    if record.get("media_paths"):
        raise FileError(f"{where}: media_paths is not supported; requests must be text or ids")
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
