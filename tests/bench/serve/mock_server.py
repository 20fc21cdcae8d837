"""An OpenAI-compatible server whose replies a test can script, on a free loopback port."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web

DONE = b"data: [DONE]\n\n"
PATIENCE_S = 30  # turns a hang into a failure


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def text(piece, finish_reason=None):
    return event(choices=[{"index": 0, "text": piece, "finish_reason": finish_reason}], usage=None)


def delta(finish_reason=None, **fields):
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish_reason}])


def usage(prompt_tokens, completion_tokens, **details):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return event(choices=[], usage=counts | {"prompt_tokens_details": details or None})


def refuse(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


async def stream(request, *pieces):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for piece in pieces:
        await response.write(piece)
    return response


async def answer(request, body):
    """A token a chunk. Every prompt counts as 10 tokens, of which 1 was cached."""
    count = body["max_tokens"]
    chunks = count * [text("a")] + [text("", "length")]
    if "messages" in body:
        chunks = [delta(role="assistant"), *count * [delta(content="a")], delta("length")]
    return await stream(request, *chunks, usage(10, count, cached_tokens=1), DONE)


class MockServer:
    def __init__(self):
        self.reply = answer
        self.api_key = None
        self.bodies = []
        self.site = self.port = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def loads(self):
        """The bodies that were not probes."""
        return [body for body in self.bodies if body["max_tokens"] > 1]

    async def handle(self, request):
        given = request.headers.get("Authorization")
        if self.api_key and given != f"Bearer {self.api_key}":
            return refuse(401, f"wrong key: {given}")
        if request.method == "GET":
            return web.json_response({"data": [{"id": "first"}, {"id": "second"}]})
        body = await request.json()
        assert body["stream"] and body["stream_options"]["include_usage"]
        assert ("messages" in body) == ("chat" in request.path) != ("prompt" in body)
        self.bodies.append(body)
        return await self.reply(request, body)


@contextmanager
def running_mock():
    mock, app = MockServer(), web.Application()
    app.router.add_get("/v1/models", mock.handle)
    app.router.add_post("/v1/completions", mock.handle)
    app.router.add_post("/v1/chat/completions", mock.handle)
    runner = web.AppRunner(app, handler_cancellation=True)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    mock.site = web.TCPSite(runner, "127.0.0.1", 0, backlog=1024)
    loop.run_until_complete(mock.site.start())
    mock.port = runner.addresses[0][1]
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield mock
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
