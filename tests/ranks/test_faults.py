"""Ranks that die, freeze, hang or are orphaned."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.support.marks import slow
from tests.support.servers import (
    COMPLETIONS,
    ENDLESS,
    PATIENCE_S,
    find_ranks,
    is_gone,
    kill_family,
    launched,
    refuses_connections,
    wait_until,
)
from tests.support.tiny_llm import greedy, open_llm
from tests.support.tiny_models import write_tiny_model
from tokenmill import EngineError

FLAGS = "--device", "cpu", "--kv-cache-memory-bytes", "16MiB", "--skip-tokenizer-init"
SECONDS = 20  # beyond the silence that is allowed

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills frozen orphans")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It splits over two or three ranks."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 6, "intermediate_size": 96}
    sizes |= {"hidden_size": 48, "max_position_embeddings": 8192}
    return write_tiny_model(tmp_path_factory.mktemp("model"), **sizes)


@contextmanager
def started(folder, count, *flags, **options):
    with launched(folder, *FLAGS, "-tp", count, *flags, **options) as server:
        ranks = find_ranks(server.process, count)
        try:
            yield server, ranks
        finally:
            for rank in filter(psutil.Process.is_running, ranks):
                rank.kill()


def has_imported_torch(process):
    return any("libtorch" in each.path for each in process.memory_maps())


@pytest.mark.parametrize(
    "count, rank, fault, is_busy, message",
    [
        slow(2, 1, "kill", True, "rank 1 was killed"),
        slow(3, 2, "kill", True, "rank 2 was killed"),
        slow(2, 1, "freeze", True, "rank 1 has not answered"),
        slow(3, 1, "kill", False, "rank 1 was killed"),
        slow(2, 0, "kill", True, "rank 0 was killed"),
        slow(3, 2, "freeze", False, "rank 2 has not answered"),
        slow(2, 0, "freeze", True, "rank 0 has not answered"),
        slow(2, 0, "freeze", False, "rank 0 has not answered"),
        slow(3, 2, "fault", True, "rank 2 failed: RuntimeError: CUDA error"),
        slow(2, 0, "fault", True, "rank 0 failed: RuntimeError: CUDA error"),
        slow(3, 1, "hang", True, "s: rank 1 is stuck at sitecustomize.py"),
        slow(2, 0, "hang", True, "s: rank 0 is stuck at sitecustomize.py"),
    ],
)
def test_a_ranks_fault_ends_the_server_and_is_named(folder, count, rank, fault, is_busy, message):
    """F4. In CI, the ranks that test_launch.py starts anyway are killed and frozen."""
    controls = ["impatient"] if fault == "hang" else []
    with started(folder, count, controls=controls) as (server, ranks), ExitStack() as stack:
        server.connect()
        if is_busy:
            chunks = stack.enter_context(server.streaming(COMPLETIONS, **ENDLESS))
            next(chunks)
        if fault in ("kill", "freeze"):
            ranks[rank].send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        else:
            (server.controls / f"{fault}-{rank}").touch()

        assert server.process.wait(SECONDS) == 1
        if is_busy:
            assert message in list(chunks)[-1]["error"]["message"]
        verdict = server.log.splitlines()[-1]
        assert message in verdict and verdict.count("rank ") == 1
        assert refuses_connections(server)
        wait_until(lambda: all(map(is_gone, ranks)))


@on_linux
@pytest.mark.parametrize("stage, frozen", [("loading", 1), slow("busy", 0), slow("busy", 1)])
@pytest.mark.slow
def test_no_rank_outlives_a_killed_server_even_if_frozen(folder, stage, frozen):
    """F5"""
    with started(folder, 2, rigged=False) as (server, ranks), ExitStack() as stack:
        if stage == "loading":
            wait_until(lambda: has_imported_torch(ranks[1]))
            assert "serving" not in server.log
        else:
            next(stack.enter_context(server.connect().streaming(COMPLETIONS, **ENDLESS)))
        ranks[frozen].suspend()
        server.process.kill()
        wait_until(lambda: all(map(is_gone, ranks)))
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_rank_that_dies_while_loading_is_named(folder):
    with started(folder, 2, rigged=False) as (server, ranks):
        ranks[1].kill()
        assert server.process.wait(SECONDS) == 1
        assert "rank 1 was killed" in server.log.splitlines()[-1]


@pytest.mark.slow
def test_suspending_is_no_fault_and_sigterm_drains(folder):
    """F5. A laptop suspends every process, and Ctrl-Z the server's alone."""
    with started(folder, 2, controls=["impatient"]) as (server, ranks):
        parent = psutil.Process(server.connect().process.pid)
        with server.streaming(COMPLETIONS, **ENDLESS) as chunks:
            next(chunks)
            for processes in ([parent, *ranks], [parent]):
                for each in processes:
                    each.suspend()
                time.sleep(12)
                for each in processes:
                    each.resume()
                assert server.complete([2], max_tokens=3)["usage"]["completion_tokens"] == 3

        with (
            server.control("slow"),
            server.streaming(COMPLETIONS, **ENDLESS | {"max_tokens": 30}) as s,
        ):
            server.process.terminate()
            assert list(s)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(PATIENCE_S) == 0 and all(map(is_gone, ranks))


@pytest.mark.slow
def test_an_llm_names_a_frozen_rank_0(folder):
    """F4"""
    with open_llm(folder, tensor_parallel_size=2, skip_tokenizer_init=True) as llm:
        ranks = find_ranks(psutil.Process(), 2)
        ranks[0].suspend()
        handle = llm.generate_async([1], greedy())
        for call in (llm._frontend.stats, handle.result):
            with pytest.raises(EngineError, match="rank 0 has not answered"):
                call()
        wait_until(lambda: all(map(is_gone, ranks)))


@pytest.mark.slow
def test_ctrl_c_while_an_llm_loads_ends_the_ranks(folder):
    """F5. The program goes on, as a notebook would."""
    program = f"""
import signal, time
from tokenmill import LLM
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
try:
    LLM({str(folder)!r}, device="cpu", tensor_parallel_size=2, skip_tokenizer_init=True)
except KeyboardInterrupt:
    print("interrupted", flush=True)
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as script:
        try:
            ranks = find_ranks(script, 2)
            script.send_signal(signal.SIGINT)
            assert script.stdout.readline() == b"interrupted\n"
            wait_until(lambda: all(map(is_gone, ranks)))
        finally:
            kill_family(script)
