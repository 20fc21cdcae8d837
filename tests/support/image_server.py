"""A web server on loopback for images, and for the ways in which fetching one goes wrong."""

import gzip
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        route = self.server.routes.get(self.path, reply(b"no such file", 404))
        with suppress(OSError):  # the client has had enough
            for piece in reply(route) if isinstance(route, bytes) else route:
                if isinstance(piece, bytes):
                    self.wfile.write(piece)
                elif self.server.closing.wait(piece):
                    return

    def log_message(self, *_):
        pass


class ImageServer(ThreadingHTTPServer):
    def __init__(self, host, certificate):
        super().__init__((host, 0), _Handler)
        self.routes, self.requests, self.closing = {}, [], threading.Event()
        self.origin = f"{'https' if certificate else 'http'}://{host}:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def add(self, route, path=None):
        """The URL of a file's bytes, or of an answer in pieces: bytes, and seconds to wait."""
        path = path or f"/{len(self.routes)}"
        self.routes[path] = route
        return self.origin + path


@contextmanager
def serving_images(host="127.0.0.1", certificate=None):
    with ImageServer(host, certificate) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


def head(status=200, **headers):
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"HTTP/1.1 {status} Reason\r\n{''.join(lines)}\r\n".encode()


def reply(body, status=200, **headers):
    return [head(status, content_length=len(body), **headers) + body]


def redirect(location, status=302):
    return reply(b"", status, location=location)


def gzipped(body):
    return reply(gzip.compress(body), content_encoding="gzip")


def chunked(body, size=50):
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    chunks = [b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""]]
    return [head(transfer_encoding="chunked"), *chunks]


def dripping(data, seconds=0.02):
    return [piece for byte in data for piece in (bytes([byte]), seconds)]
