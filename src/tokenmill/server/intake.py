"""Receiving a request's body, and working on it away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from tokenmill.config.serving import ServerSettings
from tokenmill.server.errors import ApiError
from tokenmill.server.json_body import Schema, parse
from tokenmill.server.limits import BODIES_HELD, Allowance

T = TypeVar("T")

_LARGE_BODY_BYTES = 2**20


class Intake:
    def __init__(self, settings: ServerSettings) -> None:
        self._max_size = settings.max_body_size
        self._timeout = settings.client_timeout
        self._bytes = Allowance(
            BODIES_HELD * self._max_size, "the server is reading too many large requests"
        )
        # Two queues, so that small requests never wait behind large ones.
        self._workers = ThreadPoolExecutor(16, "tokenmill-requests")
        self._large_workers = ThreadPoolExecutor(2, "tokenmill-large-requests")

    async def process(self, http: Request, schema: type[Schema], work: Callable[[Schema], T]) -> T:
        """Parses the body and calls `work` on it, both in a worker thread."""
        self._check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            more = True
            while more:
                more = await self._receive_into(body, http)
            workers = self._large_workers if len(body) > _LARGE_BODY_BYTES else self._workers
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(workers, lambda: work(parse(body, schema)))
        finally:
            self._bytes.give_back(len(body))

    async def _receive_into(self, body: bytearray, http: Request) -> bool:
        """Returns whether there is more."""
        try:
            async with asyncio.timeout(self._timeout):
                message = await http.receive()
        except TimeoutError:
            raise ApiError(
                408,
                f"the body stopped coming for {self._timeout:g} s",
                headers={"Connection": "close"},
            ) from None
        if message["type"] == "http.disconnect":
            raise ApiError(400, "the client left before sending the whole body")
        piece = message.get("body", b"")
        self._check_size(len(body) + len(piece))
        self._bytes.take(len(piece))
        body += piece
        return bool(message.get("more_body"))

    def _check_size(self, size: int) -> None:
        if size > self._max_size:
            raise ApiError(413, f"the body is larger than {self._max_size} bytes (max_body_size)")
