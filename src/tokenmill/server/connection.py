"""Limits on a request's head. uvicorn has none, and reads it before any key is checked."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenmill.server.errors import ApiError
from tokenmill.server.limits import MAX_HEAD_BYTES


def guarded_protocol(timeout: float) -> type[HttpToolsProtocol]:
    class GuardedProtocol(HttpToolsProtocol):
        _deadline: asyncio.TimerHandle | None = None
        _head_bytes = 0  # received since the parser last handed anything on

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._expect_head()

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_deadline()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            self._head_bytes += len(data)
            super().data_received(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self._refuse_head()

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._expect_head()

        def on_headers_complete(self) -> None:
            self._head_bytes = 0
            self._cancel_deadline()
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            super().on_body(body)

        def _expect_head(self) -> None:
            self._deadline = self._deadline or self.loop.call_later(timeout, self.transport.close)

        def _cancel_deadline(self) -> None:
            if self._deadline is not None:
                self._deadline.cancel()
                self._deadline = None

        def _refuse_head(self) -> None:
            refusal = ApiError(431, f"the headers are larger than {MAX_HEAD_BYTES} bytes")
            self.transport.write(
                b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
                b"content-type: application/json\r\nconnection: close\r\n\r\n"
                + refusal.response().body
            )
            self.transport.close()

    return GuardedProtocol
