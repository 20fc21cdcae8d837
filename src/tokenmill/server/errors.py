"""Every failure as a status and an error body in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from tokenmill.engine.router import OutputError
from tokenmill.errors import EngineError, RequestError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 2000  # a chat template may quote a whole conversation
_NO_ROUTE = "no such route; a client's base URL ends in /v1, and /openapi.json lists the routes"


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode())
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @staticmethod
    def of(error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case HTTPException(status_code=404):
                return ApiError(404, _NO_ROUTE)
            case HTTPException():
                return ApiError(error.status_code, error.detail, headers=error.headers)
            case OutputError():
                return ApiError(500, str(error))
            case RequestError():
                return ApiError(400, str(error))
            case EngineError():
                return ApiError(503, str(error))
        return ApiError(500, "the server has met a fault of its own; its log has the details")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        if self.status >= 500:
            kind = "server_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        content = msgspec.json.encode(self.body())
        return Response(content, self.status, self.headers, "application/json")
