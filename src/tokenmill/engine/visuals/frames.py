"""An image, or one frame of a video, on its way from a source to pixels."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from PIL.Image import Image

from tokenmill.errors import RequestError
from tokenmill.media.reading.fetching import fetch
from tokenmill.media.sources import MediaRules, describe, is_remote, open_image, read_path

KEPT_BYTES = 1 << 30  # of one batch's files, between their headers and their turn
_FETCHERS = 16


class Frame:
    """Opened once, by one thread; any may then decode it. Every fault names it."""

    size: tuple[int, int]  # once it is open

    def __init__(self, source: Any, name: str) -> None:
        self.name = f"{name} ({describe(source)})"
        self.is_remote = is_remote(source)
        self.held_bytes = len(source) if isinstance(source, str) else 0  # of its URL or its file
        self._source = source
        self._decode: Callable[[], Image] | None = None

    @property
    def is_open(self) -> bool:
        return self._decode is not None

    def open(self, rules: MediaRules, may_keep: Callable[[int], bool] = lambda _: True) -> None:
        """Fetches it and reads its header. A file that may not be kept is read again later."""
        if self.is_open:
            return
        source = self._source
        with named(self.name):
            file = fetch(source, rules) if self.is_remote else source
            opened = open_image(file, rules)
        self.size = opened.width, opened.height
        if not isinstance(source, str):
            self._decode = opened.decode
        elif may_keep(len(file)):
            self._decode, self._source, self.held_bytes = opened.decode, None, len(file)
        else:
            self._decode = partial(_decode_again, source, rules, self.size)

    def decode(self) -> Image:
        assert self._decode is not None
        with named(self.name):
            return self._decode()

    def detach(self, rules: MediaRules) -> None:
        """Copies a file, an array or a PIL image, which its owner may then change or close."""
        if isinstance(self._source, os.PathLike):
            if (path := Path(os.fsdecode(self._source))).is_file():  # a pipe has been read
                with named(self.name):
                    self._decode = partial(_decode_again, read_path(path, rules), rules, self.size)
        elif not isinstance(self._source, str | bytes | None):
            image = self.decode().copy()
            self._decode, self._source = lambda: image, None


class Opener:
    """Opens the frames of a batch, of which it keeps `KEPT_BYTES`. For one thread."""

    def __init__(self, rules: MediaRules) -> None:
        self._rules = rules
        self._room = KEPT_BYTES
        self._lock = threading.Lock()
        self._fetchers = ThreadPoolExecutor(_FETCHERS, "tokenmill-fetch")
        self._fetches: dict[Frame, Future[None]] = {}

    def start_fetching(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            if frame.is_remote and not frame.is_open:
                self._fetches[frame] = self._fetchers.submit(self._open, frame)

    def open(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            if fetching := self._fetches.pop(frame, None):
                fetching.result()
            else:
                self._open(frame)

    def close(self) -> None:
        """Does not wait for a fetch that has begun, which its timeout will end."""
        self._fetchers.shutdown(wait=False, cancel_futures=True)

    def _open(self, frame: Frame) -> None:
        frame.open(self._rules, self._may_keep)

    def _may_keep(self, size: int) -> bool:
        with self._lock:
            self._room -= size
            return self._room >= 0


@contextmanager
def named(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None


def _decode_again(source: str | bytes, rules: MediaRules, size: tuple[int, int]) -> Image:
    opened = open_image(source, rules)
    if (opened.width, opened.height) != size:
        raise RequestError("it has changed its size since it was first fetched")
    return opened.decode()
