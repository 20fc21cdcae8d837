import shutil
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import pytest

from tests.support.marks import slow
from tests.support.servers import (
    COMPLETIONS,
    ENDLESS,
    PATIENCE_S,
    is_gone,
    launched,
    refuses_connections,
    serving,
    wait_until,
)


@pytest.mark.parametrize("cause", ["SIGKILL", slow("illegal memory access")])
def test_the_engines_death_fails_open_requests_and_ends_the_server(model_folder, bare, cause):
    """F2"""
    with (
        serving(model_folder, *bare) as server,
        server.control("slow"),
        server.send_raw(COMPLETIONS, **ENDLESS) as unstreamed,
        server.streaming(COMPLETIONS, **ENDLESS) as chunks,
        server.send_head(COMPLETIONS, 100),  # a stalled client must not hold up the exit
    ):
        wait_until(lambda: server.metric("num_requests_running") == 2)
        if cause == "SIGKILL":
            server.engine.kill()
        else:
            (server.controls / "fault").touch()
        assert server.process.wait(timeout=5) == 1
        assert cause in list(chunks)[-1]["error"]["message"]
        assert unstreamed.recv(100).startswith(b"HTTP/1.1 503")
        assert cause in server.log.splitlines()[-1]


@pytest.mark.parametrize("stage", ["loading", slow("in a step")])
def test_no_child_outlives_a_killed_server(model_folder, bare, stage):
    """F5"""
    with launched(model_folder, *bare, rigged=stage != "loading") as server:
        engine = server.engine
        if stage == "loading":
            wait_until(lambda: any("libtorch" in each.path for each in engine.memory_maps()))
            assert "serving" not in server.log
        else:
            (server.controls / "hold").touch()
            with server.connect().streaming(COMPLETIONS, **ENDLESS):
                pass
        server.process.kill()
        wait_until(lambda: is_gone(engine))
        assert "Traceback" not in server.log


def test_sigterm_refuses_new_work_and_drains_up_to_a_deadline(model_folder, bare):
    """F5"""
    with (
        serving(model_folder, *bare, "--shutdown-timeout", 4) as server,
        server.control("slow"),
        server.streaming(COMPLETIONS, **ENDLESS) as endless,
    ):
        engine = server.engine
        with server.streaming(COMPLETIONS, **ENDLESS | {"max_tokens": 30}) as short:
            with server.control("hold"):
                server.process.terminate()
                wait_until(lambda: refuses_connections(server))
            assert list(short)[-1]["choices"][0]["finish_reason"] == "length"
        assert "shut down" in list(endless)[-1]["error"]["message"]
        assert server.process.wait(PATIENCE_S) == 0 and is_gone(engine)
        assert "Traceback" not in server.log


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.slow
def test_https_is_served_and_an_idle_client_does_not_delay_the_exit(model_folder, bare, tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    flags = "--ssl-certfile", tmp_path / "cert", "--ssl-keyfile", tmp_path / "key"
    with (
        serving(model_folder, *bare, *flags, "--shutdown-timeout", 600) as server,
        httpx.Client(verify=ssl.create_default_context(cafile=tmp_path / "cert")) as client,
    ):
        assert server.url.startswith("https:")
        assert client.post(server.url + COMPLETIONS, json={"prompt": [7]}).status_code == 200
        server.process.terminate()
        assert server.process.wait(timeout=20) == 0  # TLS itself gives up after 30 s
        assert "Traceback" not in server.log


def test_ctrl_c_while_loading_stops_both_processes(model_folder, bare):
    """F5"""
    with launched(model_folder, *bare, controls=["hold-start"]) as server:
        engine = server.engine
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE_S) == 0 and is_gone(engine)
        assert server.log == ""


def fails_with(model, *flags):
    with launched(model, *flags, rigged=False) as server:
        assert server.process.wait(PATIENCE_S) == 1
        assert "Traceback" not in server.log
        return server.log.splitlines()[-1]


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (tmp_path / "server.yaml").write_text(f"port: {taken.getsockname()[1]}")
        command = ["serve", tmp_path / "absent", "--config", tmp_path / "server.yaml"]
        done = subprocess.run(
            [sys.executable, "-m", "tokenmill", *command], capture_output=True, text=True
        )
    assert done.returncode == 1 and "already in use" in done.stderr


@pytest.mark.slow
def test_a_fault_that_shows_only_with_the_tokenizer_is_one_line(model_folder, small):
    assert "hermes" in fails_with(model_folder, *small, "--tool-call-parser", "homer")


@pytest.mark.slow
def test_faults_at_start_up_are_one_line(model_folder, tmp_path):
    assert "is not a folder" in fails_with(tmp_path / "absent")
    assert "cannot read" in fails_with(model_folder, "--chat-template", tmp_path / "absent")
    assert "PEM" in fails_with(model_folder, "--ssl-certfile", model_folder / "config.json")
    assert "api_key" in fails_with(model_folder, "--api-key", "")
    (tmp_path / "server.yaml").write_text("api-key:")
    assert "api_key is empty" in fails_with(model_folder, "--config", tmp_path / "server.yaml")


@pytest.mark.slow
def test_the_in_process_engine_imports_nothing_of_the_server(model_folder):
    program = f"""
import contextlib, sys, tokenmill.bench.benchmark, tokenmill.cli.main
from tokenmill import LLM
LLM({str(model_folder)!r}, device="cpu").generate("a")
tokenmill.bench.ceilings.CPU_READ_BYTES = 1 << 20
flags = "--device cpu --input-len 4 --output-len 2 --num-requests 1".split()
try:
    with contextlib.redirect_stdout(sys.stderr):
        tokenmill.cli.main.main(["bench", "latency", {str(model_folder)!r}, *flags])
except SystemExit as ended:
    assert ended.code == 0
print({{"fastapi", "starlette", "uvicorn", "msgspec", "aiohttp", "zmq"}} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr


def test_the_server_imports_no_torch():
    """Some versions of transformers do, when they load a tokenizer."""
    program = "import sys, tokenmill.server.run; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
