"""The requests of a benchmark, and drawing them at random."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from tokenmill.bench.photos import ImageFile, Size, random_photos, size_of

GPU_REQUESTS = 1000
CPU_REQUESTS = 32
SERVED_PER_SLOT = 4
FEWEST_SERVED = 16
UNLIMITED_SERVED = 256
_WARMUP_SEED = 2**64  # not one that a workload is likely to have


@dataclass(frozen=True)
class Request:
    prompt: list[int] | str  # without the images, which go in front
    output_len: int
    origin: str  # names the request in errors
    images: Sequence[ImageFile] = ()
    videos: Sequence[Sequence[ImageFile]] = ()  # the frames of each

    @property
    def files(self) -> list[ImageFile]:
        return [*self.images, *(frame for video in self.videos for frame in video)]

    def with_files(self, files: Sequence[ImageFile]) -> Request:
        """The same, with these in the places of its `files`."""
        rest = iter(files)
        images = list(islice(rest, len(self.images)))
        videos = [list(islice(rest, len(video))) for video in self.videos]
        return replace(self, images=images, videos=videos)

    def messages(self, visuals: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """As a chat, given the parts that hold its images and videos."""
        text = {"type": "text", "text": self.prompt}
        return [{"role": "user", "content": [*visuals, text] if visuals else self.prompt}]


@dataclass(frozen=True)
class RandomImages:
    size: Size
    count: int = 1  # in each request
    as_video: bool = False

    def added_to(self, requests: Sequence[Request], seed: int) -> list[Request]:
        photos = iter(random_photos(len(requests) * self.count * [self.size], seed))
        return [self._with(each, list(islice(photos, self.count))) for each in requests]

    def _with(self, request: Request, photos: list[bytes]) -> Request:
        request = replace(request, origin="--input-len, --output-len and --image-size")
        if self.as_video:
            return replace(request, videos=[photos])
        return replace(request, images=photos)


@dataclass(frozen=True)
class RandomWorkload:
    """Requests that can be drawn only once the model's vocabulary is known."""

    input_len: int  # of the text
    output_len: int
    count: int | None  # None: as many as suit the device
    seed: int
    images: RandomImages | None = None

    def draw(self, count: int, vocab_size: int, avoid: Collection[int] = ()) -> list[Request]:
        lengths = count * [(self.input_len, self.output_len)]
        requests = random_requests(lengths, vocab_size, self.seed, avoid)
        return self.images.added_to(requests, self.seed) if self.images else requests


def has_images(workload: RandomWorkload | list[Request]) -> bool:
    if isinstance(workload, RandomWorkload):
        return workload.images is not None
    return any(request.files for request in workload)


def with_other_images(requests: Sequence[Request]) -> list[Request]:
    """For a warm-up, which must leave none of the timed images in any cache."""
    sizes = [size_of(file) for request in requests for file in request.files]
    photos = iter(random_photos(sizes, _WARMUP_SEED))
    return [each.with_files(list(islice(photos, len(each.files)))) for each in requests]


def is_url(name: str) -> bool:
    return bool(re.match(r"https?://|data:", name, re.IGNORECASE))


def served_requests(concurrency: int | None) -> int:
    """How many to send to a server, so that each run of a sweep takes a similar time."""
    return max(SERVED_PER_SLOT * concurrency, FEWEST_SERVED) if concurrency else UNLIMITED_SERVED


def random_requests(
    lengths: Sequence[tuple[int, int]], vocab_size: int, seed: int, avoid: Collection[int] = ()
) -> list[Request]:
    """One request for each (input, output) length. No first token repeats while others are left."""
    generator = np.random.default_rng(seed)
    tokens = np.setdiff1d(np.arange(vocab_size), list(avoid), assume_unique=True)
    first_tokens = generator.permutation(tokens)
    requests = []
    for index, (input_len, output_len) in enumerate(lengths):
        prompt = tokens[generator.integers(len(tokens), size=input_len)]
        prompt[0] = first_tokens[index % len(tokens)]
        requests.append(Request(prompt.tolist(), output_len, "--input-len and --output-len"))
    return requests
