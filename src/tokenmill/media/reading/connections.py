"""Connections to checked addresses, on which every wait counts against one deadline."""

import functools
import io
import socket
import ssl
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.media.reading.addresses import is_public

_Route = tuple[socket.AddressFamily, Any]  # and the address, as `connect` takes it


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        """In seconds. Raises TimeoutError if there are none."""
        if (seconds := self._end - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds


class Connection(io.RawIOBase):
    """A socket's own timeout starts anew with each read, so a dripping server never meets it."""

    def __init__(self, peer: socket.socket, deadline: Deadline, most_bytes: int) -> None:
        self._peer, self._deadline, self._bytes_left = peer, deadline, most_bytes

    def sendall(self, data: bytes) -> None:
        self._peer.settimeout(self._deadline.left())
        self._peer.sendall(data)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._peer.settimeout(self._deadline.left())
        count = self._peer.recv_into(buffer)
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise RequestError("the server sends far more than max_image_bytes")
        return count

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)


def connect(
    host: str, port: int, deadline: Deadline, *, secure: bool, allow_private: bool
) -> socket.socket:
    """The name is looked up once, so it cannot lead elsewhere by the time of connecting."""
    routes = _look_up(host, port, deadline)
    allowed = [route for route in routes if allow_private or is_public(route[1][0])]
    if not allowed:
        raise RequestError(
            f"{host} is not at a public address; send a data: URL, or set allow_private_media_urls"
        )
    peer = _connect_to_any(allowed, deadline)
    if not secure:
        return peer
    with peer:  # which the secure socket takes over
        context = _tls_context()
        peer.settimeout(deadline.left())
        return context.wrap_socket(peer, server_hostname=host)


def _look_up(host: str, port: int, deadline: Deadline) -> list[_Route]:
    """The resolver takes no timeout, so it gets a thread that can be left behind."""
    routes: Future[list[_Route]] = Future()

    def ask() -> None:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            routes.set_result([(family, address) for family, *_, address in found])
        except (OSError, ValueError):
            routes.set_exception(RequestError(f"the host {host} cannot be found"))

    threading.Thread(target=ask, name="tokenmill-lookup", daemon=True).start()
    return routes.result(deadline.left())


def _connect_to_any(routes: list[_Route], deadline: Deadline) -> socket.socket:
    for route in routes[:-1]:
        with suppress(OSError):  # one that is silent must leave time for the next
            return _connect_to(route, deadline.left() / 3)
    return _connect_to(routes[-1], deadline.left())


def _connect_to(route: _Route, seconds: float) -> socket.socket:
    family, address = route
    peer = socket.socket(family, socket.SOCK_STREAM)
    try:
        peer.settimeout(seconds)
        peer.connect(address)
    except BaseException:
        peer.close()
        raise
    return peer


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Trusts the system's authorities, or those in SSL_CERT_FILE."""
    return ssl.create_default_context()
