"""Sending a reply while it is generated, and noticing a client that leaves."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from copy import copy
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.server.errors import ApiError
from tokenmill.server.reply import Json, Reply
from tokenmill.server.service import Job, Service

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]
_DONE = b"data: [DONE]\n\n"
_SLICE_BYTES = 2**18

encode = msgspec.json.Encoder().encode


class EncodedResponse(Response):
    """JSON in slices. `send` waits while a client does not read, so no socket buffers much."""

    media_type = "application/json"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(_start(self.raw_headers))
        for start in range(0, len(self.body), _SLICE_BYTES):
            await send(_body(self.body[start : start + _SLICE_BYTES]))
        await send(_body(b"", more=False))


class GeneratedResponse(Response):
    """Its requests run while it is being sent, and no longer."""

    def __init__(self, service: Service, reply: Reply) -> None:
        self.background = None
        self._service = service
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        with self._service.running(
            reply.requests, reply.sketches, streaming=reply.streaming
        ) as job:
            client_left = asyncio.create_task(self._abort_when_client_leaves(job, receive))
            try:
                await job.images_done.wait()  # so that a broken one gets a status, even in a stream
                if reply.streaming and job.error is None:
                    await self._stream(job, send)
                    return
                while not job.finished:
                    await job.change()
                if job.error is not None:
                    raise copy(job.error)
                if not client_left.done():
                    content = await self._write(lambda: encode(reply.whole()))
                    await EncodedResponse(content)(scope, receive, send)
            finally:
                client_left.cancel()

    async def _abort_when_client_leaves(self, job: Job, receive: Receive) -> None:
        await client_leaving(receive)
        self._service.abort(job)

    async def _write(self, writer: Callable[[], bytes]) -> bytes:
        return await asyncio.to_thread(writer) if self._reply.is_slow_to_write else writer()

    async def _stream(self, job: Job, send: Send) -> None:
        """While `send` waits for a slow reader, tokens gather, and then go in one chunk."""
        reply = self._reply
        await send(_start(_STREAM_HEADERS))
        try:
            finished = False
            while not finished:
                await job.change()
                finished = job.finished
                data = await self._write(lambda: _events(reply.updates()))
                if data and not finished:
                    await send(_body(data))
            data += _events([ApiError.of(job.error).body()] if job.error else reply.closing())
        except Exception as fault:  # the status has gone out, so the stream must tell
            logger.exception("a stream failed")
            data = _events([ApiError.of(fault).body()])
        await send(_body(data + _DONE))
        await send(_body(b"", more=False))


async def client_leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(chunk) for chunk in chunks])


def _start(headers: list[tuple[bytes, bytes]]) -> dict[str, Any]:
    return {"type": "http.response.start", "status": 200, "headers": list(headers)}


def _body(data: bytes | memoryview, *, more: bool = True) -> dict[str, Any]:
    return {"type": "http.response.body", "body": data, "more_body": more}
