import asyncio
import math
import time
from itertools import islice, pairwise
from statistics import fmean

import pytest

from tests.bench.serve.mock_server import PATIENCE_S, answer, running_mock
from tokenmill.bench.serve.client import connect
from tokenmill.bench.serve.load import Load, run_load
from tokenmill.bench.serve.target import Target
from tokenmill.bench.workload import Request


def run(url, count, load):
    async def send_all():
        async with connect(Target(url), PATIENCE_S) as client:
            return await run_load(client, count * [Request([1], 2, "test")], {}, load)

    return asyncio.run(send_all())


def test_arrivals_are_a_seeded_poisson_process():
    def arrivals(seed):
        return list(islice(Load(rate=50, seed=seed).arrivals(), 20_000))

    gaps = [later - earlier for earlier, later in pairwise(arrivals(1))]
    assert fmean(gaps) == pytest.approx(1 / 50, rel=0.03)
    assert fmean(gap > 1 / 50 for gap in gaps) == pytest.approx(1 / math.e, rel=0.03)
    assert arrivals(1) == arrivals(1) != arrivals(2)


@pytest.mark.parametrize(
    "load, count, most_open",
    [(Load(3), 12, 3), (Load(3, rate=500), 12, 3), (Load(rate=500), 12, 12), (Load(), 150, 150)],
)
def test_as_many_requests_are_open_as_the_load_allows(load, count, most_open):
    together, open_now, seen = asyncio.Barrier(most_open), set(), []

    async def wait_for_the_others(request, body):
        open_now.add(id(request))
        seen.append(len(open_now))
        await together.wait()
        await asyncio.sleep(0.02)  # for a request too many to show itself
        open_now.remove(id(request))
        return await answer(request, body)

    with running_mock() as mock:
        mock.reply = wait_for_the_others
        assert len(run(mock.url, count, load).replies) == count
    assert max(seen) == most_open


def test_no_request_is_sent_before_it_arrives():
    load = Load(rate=100)
    with running_mock() as mock:
        before = time.monotonic()
        sent = sorted(reply.measurement.submitted for reply in run(mock.url, 10, load).replies)

    assert all(at - before >= due for at, due in zip(sent, load.arrivals(), strict=False))
