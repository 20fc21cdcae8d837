"""Opening a request's images, on threads that no text and no decoding waits for."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from starlette.types import Receive

from tokenmill.engine.visuals.attachments import frames_of
from tokenmill.engine.visuals.frames import Frame
from tokenmill.engine.visuals.sketch import Draft
from tokenmill.media.sources import MediaRules
from tokenmill.server.errors import ApiError
from tokenmill.server.limits import FETCHES, FETCHES_PER_REQUEST, Allowance
from tokenmill.server.responses import client_leaving

T = TypeVar("T")

_READERS = 4


@dataclass(frozen=True)
class Unopened(Generic[T]):
    """Work that can be finished once these frames are open."""

    frames: list[Frame]
    finish: Callable[[], T]


def once_open(draft: Draft, finish: Callable[[], T]) -> T | Unopened[T]:
    return Unopened(frames_of(draft.attachments), finish) if draft.attachments else finish()


class ImageIntake:
    """Belongs to the event loop. `files` is for the bytes of images that are not yet decoded."""

    def __init__(self, rules: MediaRules, files: Allowance) -> None:
        self._rules = rules
        self._files = files
        self._fetchers = ThreadPoolExecutor(FETCHES, "tokenmill-fetch")
        self._readers = ThreadPoolExecutor(_READERS, "tokenmill-headers")

    async def finish(self, work: Unopened[T], receive: Receive) -> T:
        """Gives up if the client leaves, though a fetch that has begun runs to its end."""
        finishing = asyncio.create_task(self._finish(work))
        leaving = asyncio.create_task(client_leaving(receive))
        try:
            await asyncio.wait([finishing, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not finishing.done():
                raise ApiError(400, "the client left before its images had been read")
            return finishing.result()
        finally:
            finishing.cancel()
            leaving.cancel()
            del finishing  # or its error's traceback would keep it, and so the images, in a cycle

    async def _finish(self, work: Unopened[T]) -> T:
        share = _Share(self._files)
        try:
            share.take(sum(frame.held_bytes for frame in work.frames))
            await self._fetch([frame for frame in work.frames if frame.is_remote], share)
            return await asyncio.wrap_future(self._readers.submit(self._open_and_finish, work))
        finally:
            share.give_back()

    async def _fetch(self, frames: list[Frame], share: "_Share") -> None:
        async def fetch_in_turn(remaining: Iterator[Frame]) -> None:
            for frame in remaining:
                await asyncio.wrap_future(self._fetchers.submit(frame.open, self._rules))
                share.take(frame.held_bytes)

        remaining = iter(frames)
        lanes = [
            asyncio.create_task(fetch_in_turn(remaining)) for _ in frames[:FETCHES_PER_REQUEST]
        ]
        try:
            await asyncio.gather(*lanes)
        finally:
            while lanes:
                lanes.pop().cancel()

    def _open_and_finish(self, work: Unopened[T]) -> T:
        for frame in work.frames:
            frame.open(self._rules)
        return work.finish()


class _Share:
    """What one request has taken of the allowance."""

    def __init__(self, files: Allowance) -> None:
        self._files = files
        self._taken = 0

    def take(self, amount: int) -> None:
        if self._taken + amount > self._files.size:  # coming again would not help
            raise ApiError(400, f"the request's images have more than {self._files.size} bytes")
        self._files.take(amount)
        self._taken += amount

    def give_back(self) -> None:
        self._files.give_back(self._taken)
