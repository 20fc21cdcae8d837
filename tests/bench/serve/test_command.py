import asyncio
import json
import re
import signal
import socket
import subprocess
import sys

import pytest
from aiohttp import web

from tests.bench.serve.mock_server import (
    DONE,
    PATIENCE_S,
    answer,
    delta,
    event,
    refuse,
    running_mock,
    stream,
    text,
    usage,
)
from tokenmill.bench.serve.plot import draw

SMALL = "--input-len 6 --output-len 3 --num-requests 4"
SECRET = "sk-very-secret"


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with running_mock() as server:
        yield server


@pytest.fixture
def bench(mock, run_bench):
    return lambda flags, where=f"--base-url {mock.url}": run_bench("serve", f"{where} {flags}")


def write_dataset(folder, *prompts):
    keys = {str: "prompt", list: "input_ids"}
    lines = [json.dumps({keys[type(prompt)]: prompt, "output_tokens": 2}) for prompt in prompts]
    (folder / "data.jsonl").write_text("\n".join(lines))


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_a_run_prints_and_saves_figures_with_the_servers_token_counts(bench, mock, suffix):
    """B3"""
    code, shown, report = bench(SMALL, where=f"--base-url {mock.url}{suffix}")

    assert code == 0, shown
    assert [len(body["prompt"]) for body in mock.loads] == (2 + 4) * [6]
    for body in mock.loads:
        assert (body["model"], body["temperature"], body["ignore_eos"]) == ("first", 0, True)
        assert all(type(token) is int for token in body["prompt"])
    [run] = report["runs"]
    speed = run["performance"]
    assert speed["system_total_throughput_tok_s"] * speed["total_latency_ms"] == pytest.approx(52e3)
    assert f"[TTFT] P99    : {run['streaming_metrics']['ttft_percentiles']['p99']:.4f}" in shown
    assert "[GAP] P50" in shown and re.search(r"Prefix cache hit rate: +10\.0%", shown)


def test_vllms_spellings_are_accepted(bench, mock):
    flags = (
        "--model second --backend openai-chat --endpoint /v1/chat/completions --ignore-eos "
        "--dataset-name random --random-input-len 7 --random-output-len 2 --num-prompts 3 "
        "--max-concurrency 2 --request-rate inf --top_k 5"
    )
    code, shown, report = bench(flags, where=f"--host 127.0.0.1 --port {mock.port}")

    assert code == 0, shown
    body = mock.loads[-1]
    assert (body["model"], body["max_tokens"], body["top_k"]) == ("second", 2, 5)
    assert len(body["messages"][0]["content"].split()) == 7
    load = report["runs"][0]["load"]
    assert (load["concurrency"], load["request_rate"], load["num_sent"]) == (2, None, 3)


def test_odd_but_legal_events_are_read_over_a_socket(bench, mock):
    """B2"""

    async def dribble(request, body):
        chunks = [delta(role="assistant"), b": hold on\n\n", *2 * [delta(content="a b c")]]
        data = b"".join([*chunks, delta("length"), usage(5, 6), DONE]).replace(b"\n", b"\r\n")
        response = await stream(request)
        for start in range(0, len(data), 23):
            await response.write(data[start : start + 23])
            await asyncio.sleep(0.001)
        return response

    mock.reply = dribble
    code, shown, report = bench("--endpoint chat --output-len 6 --num-requests 2")

    assert code == 0, shown
    assert report["runs"][0]["dataset"]["seq_len_stats"]["minimum"] == 11


def test_a_sweep_prints_a_table_and_plots_it(bench, tmp_path, mock):
    async def in_two_parts(request, body):
        response = await stream(request, text("a"))
        await asyncio.sleep(0.05)
        await response.write(text("b", "length") + usage(5, 2) + DONE)
        return response

    mock.reply = in_two_parts
    code, shown, report = bench("--output-len 2 --concurrency 8,4 --plot curve.png")

    assert code == 0, shown
    points = []
    for run, start in zip(report["runs"], ["8 +32", "4 +16"], strict=True):
        total = run["performance"]["system_output_throughput_tok_s"]
        per_user = run["streaming_metrics"]["token_output_speed_tok_s"]
        assert re.search(f"^ +{start} +0 +{total:,.1f} +{per_user:,.1f} ", shown, re.MULTILINE)
        points.append([total, per_user])
    assert draw(report).axes[0].lines[0].get_xydata().tolist() == points[::-1]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_runs_share_no_prefix_and_a_repeated_command_has_other_salts(bench, mock):
    """B1"""
    for seed in (0, 0, 1):
        bench(f"{SMALL} --concurrency 1,1 --seed {seed}")

    first, again, other = ([b["prompt"] for b in mock.loads[i : i + 10]] for i in (0, 10, 20))
    assert first == again != other
    assert len({prompt[0] for prompt in first}) == 10
    assert len({body["cache_salt"] for body in mock.loads}) == 9


def test_a_dataset_starts_differently_in_each_run(bench, mock, tmp_path):
    """B1"""
    write_dataset(tmp_path, "Hi there", [7, 8])

    assert bench("--dataset data.jsonl --concurrency 1,1 --warmup 1")[0] == 0
    prompts = [body["prompt"] for body in mock.loads]
    assert prompts == ["2. Hi there", "Hi there", [7, 8], "1. Hi there", [1, 7, 8]]


@pytest.mark.parametrize(
    "accepts, prompts, salted",
    [
        (lambda body: isinstance(body["prompt"], str), "random words", True),
        (lambda body: max(body["prompt"]) < 300, "random ids below 256", True),
        (lambda body: "cache_salt" not in body, "random ids below 32000", False),
    ],
)
def test_requests_take_a_form_that_the_server_accepts(bench, mock, accepts, prompts, salted):
    async def strict(request, body):
        return await answer(request, body) if accepts(body) else refuse(400, "no")

    mock.reply = strict
    code, shown, report = bench(SMALL)

    assert code == 0, shown
    assert prompts in shown and report["server"]["cache_salt"] == salted


def test_a_server_that_refuses_every_form_is_quoted(bench, mock):
    async def strict(request, body):
        return (
            refuse(400, "what is ignore_eos?")
            if "ignore_eos" in body
            else await answer(request, body)
        )

    mock.reply = strict
    code, shown, report = bench(SMALL)

    assert (code, report) == (1, None) and "HTTP 400: what is ignore_eos?" in shown
    assert bench(f"{SMALL} --no-ignore-eos")[0] == 0


def test_failures_are_counted_by_cause_and_left_out_of_the_figures(bench, mock, tmp_path):
    """B3"""

    async def as_the_prompt_says(request, body):
        match body["prompt"]:
            case "busy":
                return refuse(429, "the queue is full")
            case "error":
                return await stream(request, text("a"), event(error={"message": "lost"}), DONE)
            case "nothing":
                return await stream(request)
            case "cut":
                response = await stream(request, text("a"))
                request.transport.close()
                return response
            case "dropped":
                request.transport.close()
                return web.Response()
            case "whole":
                return web.json_response({"choices": []})
            case "slow":
                await asyncio.sleep(PATIENCE_S)
        return await answer(request, body)

    mock.reply = as_the_prompt_says
    bad = ["busy", "busy", "error", "nothing", "cut", "dropped", "whole", "slow"]
    write_dataset(tmp_path, "good", *bad, "good")
    code, shown, report = bench("--dataset data.jsonl --warmup 0 --timeout 2")

    assert code == 1
    [run] = report["runs"]
    assert {failure["cause"]: failure["count"] for failure in run["failures"]} == {
        "HTTP 429": 2,
        "error in the stream": 1,
        "stream cut short": 2,
        "connection failed": 1,
        "reply not streamed": 1,
        "timed out": 1,
    }
    assert "2 x HTTP 429 (the queue is full)" in shown
    assert (run["load"]["num_sent"], run["request_info"]["num_requests"]) == (10, 2)


@pytest.mark.parametrize("concurrency", ["2", "1,2"])
def test_a_server_that_goes_away_leaves_a_report_without_figures(bench, mock, concurrency):
    async def stop_listening(request, body):
        if "cache_salt" in body:  # the last probe
            await mock.site.stop()
        response = web.Response(body=text("a", "length"), content_type="text/event-stream")
        response.force_close()
        return response

    mock.reply = stop_listening
    code, shown, report = bench(f"{SMALL} --concurrency {concurrency} --plot curve.png")

    assert code == 1 and "4 x cannot connect" in shown and "nothing to plot" in shown
    assert "performance" not in report["runs"][-1]


@pytest.mark.parametrize("model", ["", "first"])
def test_a_wrong_address_ends_the_command_at_once(bench, mock, model):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        code, shown, _ = bench(model, where=f"--port {not_listening.getsockname()[1]}")
    assert code == 1 and "cannot connect" in shown and shown.count("\n") == 1

    code, shown, _ = bench(model, where=f"--base-url {mock.url}/elsewhere")
    assert code == 1 and "HTTP 404" in shown and shown.count("\n") == 1


def test_the_key_is_sent_but_never_shown_or_saved(bench, mock, monkeypatch):
    async def quote_the_key(request, body):
        return refuse(429, f"{190 * '.'}{SECRET} is over its limit")

    mock.api_key = "another"
    code, shown, _ = bench(f"{SMALL} --api-key {SECRET}")
    assert code == 1 and "HTTP 401" in shown and "sk-" not in shown

    mock.api_key, mock.reply = SECRET, quote_the_key
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    _, shown, report = bench(SMALL)
    assert "4 x HTTP 429" in shown and "sk-" not in shown + json.dumps(report) + bench("--help")[1]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--concurrency 1,,2", "a number or a list"),
        ("--concurrency 4,0", "must be 1 or more"),
        ("--request-rate 0", "above 0"),
        ("--request-rate nan", "above 0"),
        ("--timeout 0", "above 0"),
        ("--endpoint /v1/embeddings", "--endpoint must be"),
        ("--host 127.0.0.1", "not both"),
        ("one --model two", "given twice"),
        ("--api-key clé", "cannot go in an HTTP header"),
        ("--dataset data.jsonl --endpoint chat", "data.jsonl, line 1: chat"),
        ("--dataset data.jsonl --report-json data.jsonl", "would overwrite"),
        ("--plot curve.doc", "must end in"),
        ("--plot absent/curve.png", "cannot write"),
        ("--plot curve.png --report-json curve.png", "both name"),
        ("--base-url ftp://127.0.0.1:{port}", "must look like"),
        ("--base-url http://127.0.0.1:{port}x", "must look like"),
        ("--base-url http://me:sk-1@127.0.0.1:{port}", "cannot hold a password"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(bench, mock, tmp_path, flags, message):
    write_dataset(tmp_path, [1, 2])

    code, shown, _ = bench(flags.format(port=mock.port))

    assert code == 1 and message in shown and shown.count("\n") == 1
    assert not mock.bodies and "sk-" not in shown


def test_a_plot_without_matplotlib_names_the_extra(bench, mock, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)

    code, shown, _ = bench("--plot curve.png")

    assert code == 1 and "pip install matplotlib" in shown and not mock.bodies


def test_ctrl_c_keeps_the_finished_runs_and_torch_is_never_imported(mock, tmp_path):
    async def interrupt_the_second_run(request, body):
        if len(mock.loads) == 5:
            client.send_signal(signal.SIGINT)
            await asyncio.sleep(PATIENCE_S)
        return await answer(request, body)

    mock.reply = interrupt_the_second_run
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "sys.modules['torch'] = None; from tokenmill.cli.main import main; main()"
    )
    flags = f"{SMALL} --port {mock.port} --warmup 0 --concurrency 2,1 --report-json report.json"
    client = subprocess.Popen(
        [sys.executable, "-c", script, "bench", "serve", *flags.split()],
        cwd=tmp_path,
    )

    assert client.wait(PATIENCE_S) == 130
    [run] = json.loads((tmp_path / "report.json").read_text())["runs"]
    assert run["request_info"]["num_requests"] == 4
