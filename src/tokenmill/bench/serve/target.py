"""Where requests go, and what each of them says."""

from __future__ import annotations

import json
import mimetypes
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tokenmill.bench.photos import ImageFile
from tokenmill.bench.workload import Request
from tokenmill.config.declare import brief
from tokenmill.config.files import read_bytes
from tokenmill.errors import SettingsError

ENDPOINTS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}


@dataclass(frozen=True)
class Target:
    root: str  # the server's URL, without /v1
    path: str = ENDPOINTS["completions"]
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, base_url: str, endpoint: str, api_key: str | None) -> Target:
        path = ENDPOINTS.get(endpoint, endpoint)
        if not (path.startswith("/") and path.endswith("/completions")):
            raise SettingsError(
                "--endpoint must be completions, chat, or a path such as /v1/completions, "
                f"not {brief(endpoint)}"
            )
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise SettingsError("the API key holds characters that cannot go in an HTTP header")
        return cls(_root_of(base_url), path, api_key or None)

    @property
    def url(self) -> str:
        return self.root + self.path

    @property
    def is_chat(self) -> bool:
        return self.path.endswith("/chat/completions")

    def body(self, request: Request, fields: Mapping[str, Any]) -> bytes:
        prompt: dict[str, Any] = {"prompt": request.prompt}
        if self.is_chat:
            prompt = {"messages": request.messages(_visual_parts(request))}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return json.dumps(
            {**fields, **prompt, "max_tokens": request.output_len, **streamed}
        ).encode()


def _visual_parts(request: Request) -> list[dict[str, Any]]:
    """OpenAI's parts for images, and vLLM's for videos."""
    urls = [("image_url", _image_url(image)) for image in request.images]
    for frames in request.videos:
        if any(isinstance(frame, str) for frame in frames):
            raise SettingsError(f"{request.origin}: to go to a server, frames must be files")
        encoded = ",".join(_image_url(frame).partition(",")[2] for frame in frames)
        urls.append(("video_url", f"data:video/jpeg;base64,{encoded}"))
    return [{"type": kind, kind: {"url": url}} for kind, url in urls]


def _image_url(file: ImageFile) -> str:
    if isinstance(file, str):
        return file
    kind = None
    if isinstance(file, Path):
        kind, file = mimetypes.guess_type(file)[0], read_bytes(file)
    return f"data:{kind or 'image/jpeg'};base64,{b64encode(file).decode()}"


def _root_of(base_url: str) -> str:
    """Errors do not quote the URL, which may hold a secret."""
    try:
        parts = urlsplit(base_url if "://" in base_url else f"http://{base_url}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise SettingsError("the server's URL must look like http://HOST:PORT")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise SettingsError("the server's URL cannot hold a password or a query; see --api-key")
    return parts.geturl().rstrip("/").removesuffix("/v1")
