"""Fetching an http(s) URL that a stranger chose. No proxy is used: it would hide the address."""

import gzip
import ssl
import zlib
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead, responses
from io import BufferedIOBase
from socket import socket
from string import punctuation
from typing import Self, cast
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

from tokenmill.config.kinds import Domain, Unfit
from tokenmill.errors import RequestError
from tokenmill.media.reading.connections import Connection, Deadline, connect
from tokenmill.media.reading.formats import MEDIA_TYPES
from tokenmill.media.reading.rules import MediaRules
from tokenmill.media.reading.streams import read_all
from tokenmill.version import __version__

MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 16384
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}
_ROOM_FOR_HEADERS = 1 << 20
_HEADERS = {
    "User-Agent": f"tokenmill/{__version__}",
    "Accept": f"{', '.join(MEDIA_TYPES)}, */*;q=0.1",
    "Connection": "close",
}


@dataclass(frozen=True)
class _Target:
    """A URL, parsed once for both the checks and the request."""

    secure: bool
    host: str
    port: int
    path: str
    headers: dict[str, str]

    @classmethod
    def of(cls, url: str) -> Self:
        if len(url) > _MAX_URL_LENGTH:
            raise RequestError(f"the URL has more than {_MAX_URL_LENGTH:,} characters")
        try:
            parts = urlsplit(url)
            if parts.scheme not in _PORTS:
                raise RequestError("only http and https URLs are fetched")
            host, port = Domain().check(parts.hostname), parts.port
            path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
            headers = {**_HEADERS, "Host": authority}
            if parts.username is not None:
                login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
                headers["Authorization"] = f"Basic {b64encode(login).decode()}"
            port = _PORTS[parts.scheme] if port is None else port
            return cls(parts.scheme == "https", host, port, quote(path, punctuation), headers)
        except RequestError:
            raise
        except (Unfit, ValueError):
            raise RequestError("the URL is malformed") from None


def fetch(url: str, rules: MediaRules) -> bytes:
    deadline = Deadline(rules.fetch_timeout)
    for hop in range(MAX_REDIRECTS + 1):
        with _explained(rules, redirected=hop > 0), _get(url, rules, deadline) as response:
            location = response.getheader("Location")
            if response.status not in _REDIRECTS or not location:
                return _read_body(response, rules)
            # Headers are read as Latin-1, whatever bytes the server meant.
            url = urljoin(url, quote(location.strip(), punctuation, encoding="latin-1"))
    raise RequestError(f"the URL redirects more than {MAX_REDIRECTS} times")


@contextmanager
def _get(url: str, rules: MediaRules, deadline: Deadline) -> Iterator[HTTPResponse]:
    target = _Target.of(url)
    if not rules.allows_host(target.host):
        raise RequestError(f"the host {target.host} is not in allowed_media_domains")
    with connect(
        target.host, target.port, deadline, secure=target.secure, allow_private=rules.allow_private
    ) as peer:
        connection = Connection(peer, deadline, 2 * rules.max_bytes + _ROOM_FOR_HEADERS)
        client = HTTPConnection(target.host, target.port)
        client.sock = connection
        client.request("GET", target.path, headers=target.headers)
        with HTTPResponse(cast(socket, connection), method="GET") as response:
            response.begin()
            yield response


def _read_body(response: HTTPResponse, rules: MediaRules) -> bytes:
    if response.status != 200:
        status = f"{response.status} {responses.get(response.status, '')}"
        raise RequestError(f"the server answered {status.strip()}")
    rules.check_bytes(response.length or 0)
    body: BufferedIOBase = response
    # None is asked for, but object stores send a file in the encoding that it was uploaded in.
    encoding = response.getheader("Content-Encoding", "").strip().lower()
    if encoding in ("gzip", "x-gzip"):
        body = gzip.GzipFile(fileobj=response)
    elif encoding in ("br", "compress", "deflate", "zstd"):
        raise RequestError(f"the server sent the file in {encoding} encoding, which is not read")
    data = read_all(body, rules)
    if response.length:
        raise IncompleteRead(b"")
    return data


@contextmanager
def _explained(rules: MediaRules, redirected: bool) -> Iterator[None]:
    """No message repeats what a server sent: it may be one that the client cannot reach."""
    try:
        yield
    except (OSError, HTTPException, ValueError, EOFError, zlib.error) as error:
        cause = _cause(error, rules)
        raise RequestError(f"after a redirect, {cause}" if redirected else cause) from None


def _cause(error: Exception, rules: MediaRules) -> str:
    match error:
        case RequestError():
            return str(error)
        case TimeoutError():
            return f"the fetch took more than {rules.fetch_timeout:g} s (media_fetch_timeout)"
        case ssl.SSLCertVerificationError():
            return f"the server's certificate is not trusted: {error.verify_message}"
        case ssl.SSLError():
            return f"no secure connection could be made ({error.reason})"
        case IncompleteRead() | EOFError():
            return "the server's answer ends before the file does"
        case gzip.BadGzipFile() | zlib.error():
            return "the server's answer is not valid gzip"
        case OSError():
            return f"the connection failed: {error.strerror or 'the server closed it'}"
        case _:
            return "the server's answer is not valid HTTP"
