"""Receiving a request's body, and working on it away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from tokenmill.config.serving import ServerSettings
from tokenmill.server.errors import ApiError
from tokenmill.server.json_body import Schema, parse
from tokenmill.server.limits import BODIES_HELD, Allowance
from tokenmill.server.pacer import Pacer

T = TypeVar("T")

_QUICK_BYTES = 2**15
_HUGE_BYTES = 2**20


class Intake:
    def __init__(self, settings: ServerSettings, pacer: Pacer) -> None:
        self._pacer = pacer
        self._max_size = settings.max_body_size
        self._timeout = settings.client_timeout
        self._bytes = Allowance(
            BODIES_HELD * self._max_size, "the server is reading too many large requests"
        )
        # Three queues, so that ordinary requests never wait behind slow ones. More quick
        # threads would only take the interpreter from each other and from the loop.
        self._quick = ThreadPoolExecutor(2, "tokenmill-quick")
        self._slow = ThreadPoolExecutor(8, "tokenmill-slow")
        self._huge = ThreadPoolExecutor(2, "tokenmill-huge")

    async def process(self, http: Request, schema: type[Schema], work: Callable[[Schema], T]) -> T:
        """Parses the body and calls `work` on it, both in a worker thread."""
        self._check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            more = True
            while more:
                more = await self._receive_into(body, http)
            if len(body) > _QUICK_BYTES:
                workers = self._huge if len(body) > _HUGE_BYTES else self._slow
                return await asyncio.wrap_future(workers.submit(lambda: work(parse(body, schema))))
            with self._pacer.making_way():
                done = await asyncio.wrap_future(
                    self._quick.submit(self._work_if_quick, body, schema, work)
                )
            return await asyncio.wrap_future(done) if isinstance(done, Future) else done
        finally:
            self._bytes.give_back(len(body))

    def _work_if_quick(
        self, body: bytearray, schema: type[Schema], work: Callable[[Schema], T]
    ) -> T | Future[T]:
        request = parse(body, schema)
        return self._slow.submit(work, request) if request.may_compile else work(request)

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
