"""The API key. Plain ASGI, as Starlette's BaseHTTPMiddleware would hide disconnects."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.server.errors import ApiError


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        open_paths = "/health", scope.get("root_path", "") + "/health"
        if scope["path"] in open_paths or self._has_key(scope):
            return await self._app(scope, receive, send)
        refusal = ApiError(
            401,
            "this server needs its API key, in the header 'Authorization: Bearer KEY'",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )
        return await refusal.response()(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        given = _digest(key)
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        return scheme.lower() == b"bearer" and any(matches)


def _digest(key: bytes) -> bytes:
    """Of equal length, so that a comparison's time does not tell a key's length either."""
    return hashlib.sha256(key.strip()).digest()
