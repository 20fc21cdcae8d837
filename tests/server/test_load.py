"""Clients that leave, stall, or come faster than they can be served."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.marks import slow
from tests.support.servers import COMPLETIONS, ENDLESS, error_of, serving, wait_until


@pytest.fixture(scope="module")
def narrow_server(model_folder, bare):
    """Runs one sequence at a time, in steps of 16 tokens, and queues two."""
    flags = ["--max-num-seqs", "1", "--max-num-batched-tokens", "16", "--max-queued-requests", "2"]
    with serving(model_folder, *bare, *flags, "--client-timeout", 2, OMP_NUM_THREADS="1") as server:
        yield server


@pytest.fixture
def narrow(narrow_server):
    yield narrow_server
    wait_until(narrow_server.is_idle)


def wait_for_load(server, running, waiting):
    def load():
        return server.metric("num_requests_running"), server.metric("num_requests_waiting")

    wait_until(lambda: load() == (running, waiting))


@pytest.mark.parametrize(
    "stage, stream",
    [
        ("queued", True),
        ("prefill", False),
        ("decode", False),
        ("decode", True),
        slow("queued", False),
        slow("prefill", True),
    ],
)
def test_work_stops_when_the_client_leaves(narrow, stage, stream):
    """F3. At this pace the request would outlast the test's patience."""
    aborted = narrow.metric("request_success_total", finished_reason="abort")
    prompts = narrow.metric("prompt_tokens_total")
    prompt = [7] * (1000 if stage == "prefill" else 1)
    with narrow.control("slow"), ExitStack() as others:
        ahead = int(stage == "queued")
        if ahead:
            others.enter_context(narrow.send_raw(COMPLETIONS, **ENDLESS))
            wait_for_load(narrow, 1, 0)
        with narrow.send_raw(COMPLETIONS, **ENDLESS | {"prompt": prompt, "stream": stream}):
            wait_for_load(narrow, 1, ahead)
            if stage == "decode":
                wait_until(lambda: narrow.metric("prompt_tokens_total") > prompts)
        wait_for_load(narrow, ahead, 0)
        assert narrow.metric("request_success_total", finished_reason="abort") == aborted + 1
        if stage == "prefill":
            assert narrow.metric("prompt_tokens_total") == prompts
        others.close()
        wait_until(narrow.is_idle)


def test_a_full_queue_answers_429_without_waiting_for_the_engine(narrow):
    """F7"""
    with narrow.control("slow"), narrow.send_raw(COMPLETIONS, **ENDLESS, n=3):
        wait_for_load(narrow, 1, 2)
        with narrow.control("hold"):
            refused = narrow.post(COMPLETIONS, prompt=[7], stream=True)
            assert narrow.http.get("/health").status_code == 200
    assert "max_queued_requests" in error_of(refused, 429)
    assert int(refused.headers["retry-after"]) >= 1
    wait_until(narrow.is_idle)
    assert len(narrow.complete([7], n=3)["choices"]) == 3
    assert "holds 3" in error_of(narrow.post(COMPLETIONS, prompt=[7], n=4))  # waiting cannot help


def test_an_urgent_request_overtakes_a_running_one(narrow):
    with narrow.control("slow"), narrow.send_raw(COMPLETIONS, **ENDLESS, n=2):
        wait_for_load(narrow, 1, 1)
        reply = narrow.complete([7], priority=-1, max_tokens=3, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 3
        wait_for_load(narrow, 1, 1)


@pytest.mark.slow
def test_a_client_that_stops_reading_keeps_its_place_until_it_is_dropped(narrow):
    """So the queue's limit bounds the memory of such clients too."""
    huge = {"prompt": [7] * 2000, "prompt_logprobs": 20, "max_tokens": 1, "n": 3}
    finished = narrow.metric("request_success_total", finished_reason="length")
    with narrow.send_raw(COMPLETIONS, **huge, ignore_eos=True) as stalled:
        stalled.recv(1)
        assert narrow.metric("request_success_total", finished_reason="length") == finished + 3
        error_of(narrow.post(COMPLETIONS, prompt=[7]), 429)
        wait_until(lambda: narrow.post(COMPLETIONS, prompt=[7]).status_code == 200)


def test_a_client_that_stops_sending_is_told_so(narrow):
    with narrow.send_head(COMPLETIONS, 100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("sent", [slow(b""), b"GET /health HTTP/1.1\r\n\r\nGET /hea"])
def test_a_connection_with_no_whole_head_is_closed(narrow, sent):
    with socket.create_connection(narrow.address, timeout=60) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").read().count(b"200 OK") == bool(sent)


def test_health_answers_during_an_endless_step(server):
    """F6"""
    with server.control("hold"), server.streaming(COMPLETIONS, **ENDLESS):
        assert server.http.get("/health").status_code == 200
        assert server.answer("/tokenize", prompt="a")["count"] == 2


def test_streams_flow_while_megabytes_are_tokenized(server):
    """F6. The order of events is checked: many of them fit inside the one large request."""
    with (
        ThreadPoolExecutor() as pool,
        server.control("slow"),
        server.streaming(COMPLETIONS, **ENDLESS) as chunks,
    ):
        large = pool.submit(
            server.complete, "the cat sat. " * 300_000, truncate_prompt_tokens=9, max_tokens=1
        )
        rounds = 0
        while not large.done():
            next(chunks)
            assert server.http.get("/health").status_code == 200
            rounds += 1
    assert large.result()["usage"]["prompt_tokens"] == 9 and rounds > 15


def test_an_idle_server_sleeps(server):
    """K8. Polling would take a whole core."""
    server.complete()
    processes = [psutil.Process(server.process.pid), server.engine]

    def busy_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    time.sleep(0.5)
    before = busy_seconds()
    time.sleep(2)
    assert busy_seconds() - before < 0.1


def count_objects(server, name):
    (server.engine if name == "engine" else server.process).send_signal(signal.SIGUSR2)
    note = server.controls / f"objects-{name}"
    wait_until(note.exists)
    counts = map(int, note.read_text().split())
    note.unlink()
    return counts


@pytest.mark.parametrize("name", ["server", "engine"])
def test_start_up_objects_are_out_of_the_collectors_way(server, name):
    """K8"""
    visited, frozen = count_objects(server, name)
    assert visited < 30_000 and frozen > 100_000


@pytest.mark.slow
def test_a_long_stream_gives_the_collector_little_to_visit(server):
    """K8"""
    before, _ = count_objects(server, "server")
    with server.streaming(COMPLETIONS, **ENDLESS, logprobs=20) as chunks:
        tokens = 0
        while tokens < 500:
            tokens += len(next(chunks)["choices"][0]["logprobs"]["tokens"])
        generated = server.metric("generation_tokens_total")
        during, _ = count_objects(server, "server")
        tokens += server.metric("generation_tokens_total") - generated
    assert during - before < 5 * tokens
