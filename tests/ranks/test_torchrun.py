"""Two torchrun nodes on loopback stand for two machines."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.support.servers import (
    COMPLETIONS,
    PATIENCE_S,
    is_gone,
    kill_family,
    launched,
    listening_hosts,
    refuses_connections,
    wait_until,
)
from tests.support.tiny_llm import greedy, open_llm
from tests.support.tiny_models import write_tiny_model
from tokenmill import LLM, SettingsError
from tokenmill.cli.main import main
from tokenmill.engine.ranks.meeting import accept_followers, connect
from tokenmill.engine.ranks.torchrun import Place, loopback_address

FLAGS = "--device", "cpu", "--kv-cache-memory-bytes", "4MiB", "--skip-tokenizer-init"
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# torchrun's store would listen on every interface. It shares one that is already on its port.
FIRST_NODE = """
import sys, torch.distributed.run
descriptor, port = map(int, sys.argv[1:3])
store = torch.distributed.TCPStore(
    "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=descriptor
)
torch.distributed.run.main(sys.argv[3:])
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the nodes are set up for Linux")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


class Nodes:
    def __init__(self, logs, stack):
        self._logs, self._stack = logs, stack
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.fds = [self._listener.fileno()]

    def torchrun(self, node, each=1):
        port = self._listener.getsockname()[1]
        program = ["-m", "torch.distributed.run"] if node else ["-c", FIRST_NODE, *self.fds, port]
        flags = "--nnodes", 2, "--node-rank", node, "--nproc-per-node", each
        meeting = "--master-addr", "127.0.0.1", "--master-port", port
        return [sys.executable, *program, *flags, *meeting]

    def start(self, node, *arguments, each=1):
        command = list(map(str, [*self.torchrun(node, each), *arguments]))
        with (
            (self._logs / f"out{node}").open("w") as out,
            (self._logs / f"err{node}").open("w") as err,
        ):
            process = subprocess.Popen(
                command,
                stdout=out,
                stderr=err,
                env=os.environ | ENVIRONMENT,
                pass_fds=() if node else self.fds,
            )
        self._stack.callback(kill_family, process)
        return process

    def run(self, *arguments, each=1):
        """The exit codes of both."""
        processes = [self.start(node, *arguments, each=each) for node in (0, 1)]
        return [process.wait(2 * PATIENCE_S) for process in processes]

    def read(self, name):
        return (self._logs / name).read_text()

    @contextmanager
    def serving(self, folder):
        """The second node is given no model that exists: it takes rank 0's."""
        second = self.start(1, "-m", "tokenmill", "serve", "./absent", "-tp", 2)
        program = [*self.torchrun(0), "-m", "tokenmill"]
        options = {"program": program, "fds": self.fds, **ENVIRONMENT}
        with launched(folder, *FLAGS, "-tp", 2, **options) as server:
            yield server.connect(), second


@pytest.fixture
def nodes(tmp_path):
    with ExitStack() as stack:
        yield Nodes(tmp_path, stack)


def family_of(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


@pytest.mark.slow
def test_two_nodes_serve_as_one_rank_does_and_drain_on_sigterm(nodes, folder):
    """F5"""
    with open_llm(folder, skip_tokenizer_init=True) as llm:
        expected = llm.generate([1, 2, 3], greedy(max_tokens=30))[0].outputs[0].token_ids
    request = {"prompt": [1, 2, 3], "temperature": 0, "max_tokens": 30, "return_token_ids": True}

    with nodes.serving(folder) as (server, second):
        first_node, second_node = family_of(server.process), family_of(second)
        assert listening_hosts(first_node + second_node) == {"127.0.0.1"}
        with ExitStack() as stack:
            with server.control("hold"):
                chunks = stack.enter_context(server.streaming(COMPLETIONS, **request))
                for _, worker, *_ in (second_node, first_node):
                    worker.terminate()  # as torchrun would, which then hides their exit codes
                wait_until(lambda: refuses_connections(server))
            tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        assert tokens == list(expected)
        assert [each.wait(PATIENCE_S) for each in (server.process, second)] == [0, 0]
        assert all(map(is_gone, first_node + second_node))
        assert not nodes.read("out1") and "serving" not in nodes.read("err1")


@pytest.mark.slow
@pytest.mark.parametrize("rank, message", [(1, "rank 1 has died"), (0, "rank 0 was killed")])
def test_a_fault_on_one_node_ends_both(nodes, folder, rank, message):
    """F4"""
    with nodes.serving(folder) as (server, second):
        family_of(second if rank else server.process)[-1].kill()
        assert server.process.wait(PATIENCE_S) != 0 and second.wait(PATIENCE_S) != 0
        assert f"error: {message}" in server.log
        assert rank or "error: rank 0 is gone" in nodes.read("err1")


@pytest.mark.slow
def test_killing_the_first_torchrun_ends_both_nodes(nodes, folder):
    """F5"""
    with nodes.serving(folder) as (server, second):
        workers = family_of(server.process)[1:] + family_of(second)[1:]
        server.process.kill()
        wait_until(lambda: all(map(is_gone, workers)))


@pytest.mark.slow
def test_bench_reports_once_and_claims_no_limit(nodes, folder, tmp_path):
    workload = "--input-len", 8, "--output-len", 4, "--num-requests", 6
    saving = "--report-json", tmp_path / "report.json"
    command = "-m", "tokenmill", "bench", "throughput", folder, *FLAGS, *workload, *saving
    assert nodes.run(*command, "-tp", 4, "--enable-attention-dp", each=2) == [0, 0]

    report, text = json.loads(saving[1].read_text()), nodes.read("out0")
    assert text.count("== Performance") == 1 and not nodes.read("out1")
    assert "4 (attention DP)" in text and report["world_info"]["world_size"] == 4
    speed = report["performance"]
    total = speed["system_output_throughput_tok_s"]
    assert speed["output_throughput_per_gpu_tok_s"] == pytest.approx(total / 4)
    assert report["limit"]["share"] is None and report["limit"]["reason"] in text


@pytest.mark.slow
def test_a_script_goes_on_in_the_first_process_alone(nodes, folder, tmp_path):
    (tmp_path / "script.py").write_text(f"""
from tokenmill import LLM, SettingsError
settings = dict(device="cpu", skip_tokenizer_init=True, tensor_parallel_size=2)
print("before")
with LLM({str(folder)!r}, **settings) as llm:
    print(len(llm.generate([1, 2])))
try:
    LLM({str(folder)!r}, **settings)
except SettingsError as error:
    print(error)
""")
    assert nodes.run(tmp_path / "script.py") == [0, 0]
    assert nodes.read("out0").startswith("before\n1\nunder torchrun a program can make only one")
    assert nodes.read("out1") == "before\n"


@pytest.mark.slow
def test_another_version_is_refused(nodes, folder, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, tokenmill.version
if os.environ["RANK"] == "1":
    tokenmill.version.__version__ = "0.0.0"
tokenmill.LLM({str(folder)!r}, device="cpu", tensor_parallel_size=2)
""")
    assert 0 not in nodes.run(tmp_path / "script.py")
    assert "SettingsError: rank 1 runs tokenmill 0.0.0" in nodes.read("err0")
    assert "and rank 1 runs 0.0.0" in nodes.read("err1")


@pytest.fixture
def as_rank_5_of_16(monkeypatch):
    numbers = {"RANK": 5, "WORLD_SIZE": 16, "GROUP_RANK": 0, "LOCAL_RANK": 5, "LOCAL_WORLD_SIZE": 8}
    for name, value in (numbers | {"TORCHELASTIC_RUN_ID": "test"}).items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    "command, message",
    [
        ("serve model", "set it to 16"),
        ("bench latency model -tp 8", "set it to 16"),
        ("generate model hello -tp 32", "set it to 16"),
        ("chat model", "set it to 16"),
        ("quantize model out --format fp8", "leave out torchrun"),
    ],
)
def test_commands_refuse_another_number_of_ranks(as_rank_5_of_16, capsys, command, message):
    with pytest.raises(SystemExit, match="1"):
        main(command.split())
    assert message in capsys.readouterr().err


def test_an_llm_of_one_rank_takes_no_notice_of_torchrun(as_rank_5_of_16, folder):
    with pytest.raises(SettingsError, match="set it to 16"):
        LLM(folder, tensor_parallel_size=2)
    with open_llm(folder, skip_tokenizer_init=True) as llm:
        assert llm.generate([1, 2], greedy())[0].finished


@pytest.mark.parametrize(
    "master, local_ranks, address",
    [
        ("127.0.0.2", 2, "127.0.0.2"),
        ("::1", 2, "::1"),
        ("first-node", 4, "127.0.0.1"),
        ("first-node", 2, None),
        ("192.0.2.1", 2, None),
    ],
)
def test_rank_0_keeps_to_loopback_where_that_is_enough(monkeypatch, master, local_ranks, address):
    monkeypatch.setenv("MASTER_ADDR", master)
    assert loopback_address(Place(0, 4, 0, 0, local_ranks)) == address


def test_only_those_with_the_secret_become_ranks():
    secret = bytes(range(32))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        address = listener.getsockname()
        accepted = pool.submit(accept_followers, listener, secret, 3)
        socket.create_connection(address).close()
        refused = connect(address, bytes(32), 1) + connect(address, secret, 3)
        second, first = connect(address, secret, 2), connect(address, secret, 1)
        for theirs, ours in zip(accepted.result(PATIENCE_S), (first, second), strict=True):
            assert [each.getpeername() for each in theirs] == [each.getsockname() for each in ours]
    assert [each.recv(1) for each in refused] == [b""] * 4
