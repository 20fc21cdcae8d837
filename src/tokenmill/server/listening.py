"""The server's socket, and uvicorn on it."""

import asyncio
import ipaddress
import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from tokenmill.config.open_files import allow_many_connections
from tokenmill.config.serving import ServerSettings
from tokenmill.errors import SettingsError
from tokenmill.server.connection import guarded_protocol

logger = logging.getLogger(__name__)

_BACKLOG = 8192
# Longer than clients and load balancers keep idle connections, so that they are the ones to close.
_KEEP_ALIVE_S = 75


class Listener:
    """Takes its port at once, so that a clash shows before the weights load."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        _check_certificate(settings)
        with _explaining_failure(settings):
            found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(found)  # IPv4, where a name has both
            self.socket = socket.socket(family, kind, protocol)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops clients that stop reading
            timeout_ms = int(1000 * settings.client_timeout)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
        host, port = self.socket.getsockname()[:2]
        if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
            logger.warning("anyone who can reach %s can use this server; set --api-key", host)
        scheme = "https" if settings.ssl_certfile else "http"
        self.url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"

    def open(self, app: ASGIApp) -> "HttpServer":
        """Until now connections were refused. The caller runs `serve([listener.socket])`."""
        with _explaining_failure(self._settings):
            self.socket.listen(_BACKLOG)
        allow_many_connections()
        config = uvicorn.Config(
            app,
            http=guarded_protocol(self._settings.client_timeout),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=self._settings.access_log,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            ssl_certfile=self._settings.ssl_certfile,
            ssl_keyfile=self._settings.ssl_keyfile,
        )
        config.load()
        return HttpServer(config)


class HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are handled from before the model loads

    async def drain(self) -> None:
        """Closes the port, and returns once every reply has been sent.

        `serve` also waits for idle connections to close, which under TLS is up to their clients.
        """
        self.should_exit = True
        state = self.server_state
        while state.tasks or any(c.transport.get_write_buffer_size() for c in state.connections):
            await asyncio.sleep(0.05)


def _check_certificate(settings: ServerSettings) -> None:
    if settings.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        except OSError as error:
            raise SettingsError(
                f"cannot use ssl_certfile and ssl_keyfile, which must be PEM files: {error}"
            ) from None


@contextmanager
def _explaining_failure(settings: ServerSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SettingsError(
            f"cannot listen on {settings.host}, port {settings.port}: {reason}"
        ) from None
