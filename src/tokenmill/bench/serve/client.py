"""The HTTP client. A request gives a `Reply` or a `Failure`; neither ever holds the API key."""

from __future__ import annotations

import asyncio
import gc
import sys
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp

from tokenmill.bench.serve.stream import Failure, Reply, Stream, error_message
from tokenmill.bench.serve.target import Target
from tokenmill.bench.workload import Request
from tokenmill.config.open_files import allow_many_connections
from tokenmill.errors import SettingsError

T = TypeVar("T")

UNREACHABLE = "cannot connect"

_LONGEST_DETAIL = 200
# Shorter than any server's, so that no request goes out on a connection just as it is closed.
_KEEP_ALIVE_S = 1


def run_client(main: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, but set up to time tens of thousands of events a second."""
    new_loop = None
    if sys.platform != "win32":
        import uvloop

        new_loop = uvloop.new_event_loop
        allow_many_connections()
    gc.freeze()  # a full collection would look like a pause of the server's
    try:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return runner.run(main)
    finally:
        gc.unfreeze()


@asynccontextmanager
async def connect(target: Target, timeout_s: float) -> AsyncIterator[Client]:
    # A compressed stream would be held back until a block is full.
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if target.api_key:
        headers["Authorization"] = f"Bearer {target.api_key}"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        cookie_jar=aiohttp.DummyCookieJar(),  # or a balancer could pin all to one replica
        headers=headers,
        timeout=aiohttp.ClientTimeout(total=timeout_s),
    ) as session:
        yield Client(target, session)


class Client:
    def __init__(self, target: Target, session: aiohttp.ClientSession) -> None:
        self.target = target
        self._session = session

    async def first_model(self) -> str:
        url = f"{self.target.root}/v1/models"
        try:
            async with self._response("GET", url) as response:
                return str((await response.json(content_type=None))["data"][0]["id"])
        except Failure as failure:
            raise SettingsError(f"{url}: {failure}") from None
        except (ValueError, LookupError, TypeError):
            raise SettingsError(f"{url} lists no model; name one") from None

    async def send(self, request: Request, body: bytes) -> Reply | Failure:
        stream = Stream(request, submitted=time.monotonic())
        try:
            async with self._response("POST", self.target.url, body) as response:
                if response.content_type == "application/json":
                    raise Failure("reply not streamed", error_message(await response.read()))
                while received := await response.content.readany():
                    stream.feed(received, time.monotonic())
                return stream.reply()
        except Failure as failure:
            return failure

    @asynccontextmanager
    async def _response(
        self, method: str, url: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Whatever goes wrong, also while the caller reads, is raised as a `Failure`."""
        try:
            async with self._session.request(
                method, url, data=body, allow_redirects=False
            ) as response:
                if (status := response.status) != 200:
                    raise Failure(f"HTTP {status}", error_message(await response.read()), status)
                yield response
        except (Failure, aiohttp.ClientError, OSError) as error:
            failure = _as_failure(error)
            raise Failure(failure.cause, self._printable(failure.detail), failure.status) from None

    def _printable(self, detail: str) -> str:
        if self.target.api_key:  # some servers quote a key that they refuse
            detail = detail.replace(self.target.api_key, "[API key]")
        return " ".join(detail.split())[:_LONGEST_DETAIL]


def _as_failure(error: Exception) -> Failure:
    match error:
        case Failure():
            return error
        case TimeoutError():
            return Failure("timed out", "see --timeout")
        case aiohttp.ClientConnectorError():
            return Failure(UNREACHABLE, str(error))
        case aiohttp.ClientPayloadError():
            return Failure("stream cut short")
        case _:
            return Failure("connection failed", str(error))
