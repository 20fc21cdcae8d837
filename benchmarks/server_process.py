"""A `tokenmill serve` process on a free loopback port."""

from __future__ import annotations

import json
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

HOST = "127.0.0.1"
SHUTDOWN_S = 10


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process

    def cpu_seconds(self) -> dict[str, float]:
        children = self.process.children(recursive=True)
        return {"http": _cpu_seconds(self.process), "engine": sum(map(_cpu_seconds, children))}


@contextmanager
def running_server(model: str, settings: Mapping[str, Any], timeout: float) -> Iterator[Server]:
    """The server writes to this process's stderr."""
    port = _free_port()
    with tempfile.TemporaryDirectory(prefix="tokenmill-serving-") as folder:
        config = Path(folder) / "settings.yaml"
        config.write_text(json.dumps(settings), encoding="utf-8")
        command = [sys.executable, "-m", "tokenmill", "serve", model, "--config", config]
        process = psutil.Popen([*command, "--port", str(port)], stdout=sys.stderr)
        try:
            _wait_until_healthy(process, port, timeout)
            yield Server(f"http://{HOST}:{port}", process)
        finally:
            _stop(process)


def _free_port() -> int:
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        return holder.getsockname()[1]


def _wait_until_healthy(process: psutil.Popen, port: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while process.poll() is None:
        with suppress(OSError), closing(HTTPConnection(HOST, port, timeout=1)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        if time.monotonic() > deadline:
            raise TimeoutError(f"the server was not ready within {timeout:.0f} s")
        time.sleep(0.1)
    raise RuntimeError("the server's process ended; its error is above")


def _stop(process: psutil.Popen) -> None:
    if process.poll() is not None:
        return
    family = [process, *process.children(recursive=True)]
    process.terminate()
    with suppress(psutil.TimeoutExpired):
        process.wait(SHUTDOWN_S)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
