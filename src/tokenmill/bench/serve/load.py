"""Send many requests, at a rate, a concurrency or both."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from tokenmill.bench.serve.client import Client
from tokenmill.bench.serve.stream import Failure, Reply
from tokenmill.bench.workload import Request


@dataclass(frozen=True)
class Load:
    concurrency: int | None = None  # None: no limit
    rate: float = math.inf  # requests a second
    seed: int = 0

    def arrivals(self) -> Iterator[float]:
        """A Poisson process, in seconds from the first request."""
        generator = random.Random(self.seed)
        arrival = 0.0
        while True:
            yield arrival
            arrival += generator.expovariate(self.rate)


@dataclass(frozen=True)
class LoadRun:
    load: Load
    replies: list[Reply]
    failures: list[Failure]
    client_cpu: float  # as a share of the one core that the client can use


async def run_load(
    client: Client,
    requests: Sequence[Request],
    fields: Mapping[str, Any],
    load: Load,
    title: str = "Measuring",
) -> LoadRun:
    """`fields` go in every request's body. A request's clock starts when it is sent."""
    bodies = [client.target.body(request, fields) for request in requests]
    slots = asyncio.Semaphore(load.concurrency or len(requests))
    outcomes: list[Reply | Failure] = []

    async def send(request: Request, body: bytes) -> None:
        outcomes.append(await client.send(request, body))
        slots.release()
        progress.update()

    with tqdm(total=len(requests), desc=title, unit="req", leave=False, disable=None) as progress:
        started, cpu_started = time.monotonic(), time.thread_time()
        async with asyncio.TaskGroup() as tasks:
            for request, body, arrival in zip(requests, bodies, load.arrivals(), strict=False):
                if (early := started + arrival - time.monotonic()) > 0:
                    await asyncio.sleep(early)
                await slots.acquire()
                tasks.create_task(send(request, body))
        client_cpu = (time.thread_time() - cpu_started) / (time.monotonic() - started)
    return LoadRun(
        load,
        replies=[outcome for outcome in outcomes if isinstance(outcome, Reply)],
        failures=[outcome for outcome in outcomes if isinstance(outcome, Failure)],
        client_cpu=client_cpu,
    )
