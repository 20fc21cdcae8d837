"""Starting several ranks on one machine, from a script and from the commands."""

import json
import logging
import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import tokenmill
from tests.support.servers import (
    COMPLETIONS,
    PATIENCE_S,
    TOKENMILL,
    error_of,
    find_ranks,
    is_gone,
    listening_hosts,
    rigging,
    serving,
    wait_until,
)
from tests.support.tiny_llm import greedy, open_llm, write_tiny_chat_model
from tests.support.tiny_models import write_tiny_model
from tokenmill import LLM, EngineError, ModelError, SettingsError
from tokenmill.config.settings import Settings
from tokenmill.engine.process.logs import MergedLog
from tokenmill.engine.process.messages import Logged
from tokenmill.engine.ranks.joining import check_enough_gpus, join
from tokenmill.engine.ranks.torchrun import Place
from tokenmill.engine.startup import Startup
from tokenmill.runner.timing import PhaseTimer

PROMPTS = ["hello world", "the cat sat on the mat " * 8, "a"]
TOKEN_PROMPTS = [[1, 2, 3], list(range(5, 55)), [9]]
SMALL = "--dtype", "float32", "--kv-cache-memory-bytes", "4MiB", "--device", "cpu"

SCRIPT = """
import json, logging, os, socket, sys, time
import psutil
from tokenmill import LLM, EngineError, SamplingParams

print("started")
logging.basicConfig()
socket.setdefaulttimeout(0.001)
before = dict(os.environ)
settings = dict(device="cpu", skip_tokenizer_init=True, kv_cache_max_tokens=192)
llm = LLM("model", tensor_parallel_size=2, **settings)
prompts = json.loads(sys.argv[1])
params = SamplingParams(temperature=0, ignore_eos=True, logprobs=1)
first, again = llm.generate(prompts, params), llm.generate(prompts, params)
llm.reset_prefix_cache()
afresh = llm.generate(prompts, params)

ranks = psutil.Process().children(recursive=True)
sockets = [each for rank in ranks for each in rank.net_connections("inet")]
group = sys.modules.get("torch.distributed")
found = {
    "tokens": [each.outputs[0].token_ids for each in first],
    "logprobs": [each.outputs[0].cumulative_logprob for each in first],
    "cached": [run[1].num_cached_tokens for run in (first, again, afresh)],
    "queried": llm._frontend.stats().prompt_tokens_queried,
    "hosts": sorted({each.laddr.ip.removeprefix("::ffff:") for each in sockets}),
    "changed": [key for key in os.environ if key.startswith(("GLOO", "NCCL", "PYTHON", "OMP"))
                and os.environ[key] != before.get(key)],
    "in a group": bool(group and group.is_initialized()),
}
ranks[1].kill()
llm._frontend._thread._thread.join(60)  # with no request to wake it
try:
    llm.generate([1])
except EngineError as error:
    found["fault"] = str(error)
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_chat_model(tmp_path_factory.mktemp("work") / "model")


def check_same(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        assert got.outputs[0].token_ids == wanted.outputs[0].token_ids
        assert got.outputs[0].cumulative_logprob == pytest.approx(
            wanted.outputs[0].cumulative_logprob, abs=1e-3
        )


@pytest.mark.slow
def test_a_script_with_no_guard_matches_one_rank_and_hears_of_a_fault(folder):
    (folder.parent / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", json.dumps(TOKEN_PROMPTS)]
    done = subprocess.run(
        command, cwd=folder.parent, capture_output=True, text=True, timeout=2 * PATIENCE_S
    )
    assert done.returncode == 0, done.stderr
    started, report = done.stdout.splitlines()  # so no rank has run the script, or printed
    found = json.loads(report)

    with open_llm(folder, skip_tokenizer_init=True) as llm:
        expected = llm.generate(TOKEN_PROMPTS, greedy(logprobs=1))
    assert started == "started"
    assert found["tokens"] == [list(each.outputs[0].token_ids) for each in expected]
    logprobs = [each.outputs[0].cumulative_logprob for each in expected]
    assert found["logprobs"] == pytest.approx(logprobs, abs=1e-3)
    assert found["cached"] == [0, 32, 0]
    assert found["queried"] == 3 * sum(len(each.prompt_token_ids) for each in expected)
    assert found["hosts"] == ["127.0.0.1"]
    assert not found["changed"] and not found["in a group"]
    assert found["fault"].startswith("rank 1 was killed")
    assert done.stderr.count("The context is") == 1  # which both ranks find


@pytest.mark.slow
def test_attention_dp_serves_constrained_requests_until_a_rank_freezes(tmp_path):
    """F4"""
    folder = write_tiny_chat_model(tmp_path, family="mixtral")
    flags = "-tp", 2, "--enable-attention-dp", "--eplb-config", '{"step_interval": 2}'
    with open_llm(folder) as llm:
        params = greedy(max_tokens=12, structured_outputs={"regex": "[a-f]{8}"})
        expected = [each.outputs[0].text for each in llm.generate(PROMPTS, params)]

    with serving(folder, *SMALL, *flags, rigged=False) as server:
        # Sent together, they are dealt to both ranks.
        reply = server.complete(PROMPTS, temperature=0, max_tokens=12, guided_regex="[a-f]{8}")
        assert [choice["text"] for choice in reply["choices"]] == expected
        for path, prefix in [("/metrics", "vllm:"), ("/prometheus/metrics", "trtllm_")]:
            name = f"{prefix}expert_load_imbalance"
            gauges = {s.labels["layer"]: s.value for s in server.samples(path) if s.name == name}
            assert gauges.keys() == {"0", "1"} and all(0 <= each <= 1 for each in gauges.values())
        ranks = find_ranks(server.process, 2)
        assert listening_hosts(ranks) == {"127.0.0.1"}

        ranks[1].suspend()
        verdict = "rank 1 has not answered"
        assert verdict in error_of(server.post(COMPLETIONS, prompt=PROMPTS), 503)
        assert server.process.wait(5) == 1 and verdict in server.log.splitlines()[-1]
        wait_until(lambda: all(map(is_gone, ranks)))


def test_a_split_that_does_not_divide_is_refused_from_the_config(folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    with pytest.raises(SettingsError, match=r"tensor_parallel_size=3 .* 1, 2, 4"):
        Startup(str(tmp_path), Settings(device="cpu", tensor_parallel_size=3), PhaseTimer())


def test_too_few_gpus_are_refused_with_sizes_that_split_the_model(folder, monkeypatch):
    startup = Startup(str(folder), Settings(device="cpu"), PhaseTimer())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    check_enough_gpus(torch.device("cuda:0"), 4, startup.can_split)
    with pytest.raises(SettingsError, match=r"only 3 GPU\(s\) from cuda:1 on.*work: 1, 2\."):
        check_enough_gpus(torch.device("cuda:1"), 4, startup.can_split)
    fifth = Place(rank=12, ranks=16, machine=1, local_rank=4, local_ranks=8)
    with pytest.raises(SettingsError, match="--nproc-per-node 4 at most"):
        join(None, fifth, Settings(device="cuda:0"))


def test_settings_that_cannot_be_sent_are_named(folder):
    with pytest.raises(SettingsError, match=r"hf_overrides .* plain data"):
        LLM(folder, tensor_parallel_size=2, hf_overrides={"x": object()})


def test_a_warning_of_all_ranks_is_shown_each_time_but_not_for_each_rank():
    shown = []
    log = MergedLog(lambda entry: shown.append(entry.text))
    for rank, text in [(0, "a"), (1, "a"), (2, "b"), (2, "a"), (1, "a"), (0, "a"), (0, "b")]:
        log.add(rank, Logged(logging.WARNING, text))
    assert shown == ["a", "rank 2: b", "rank 1: a"]


@pytest.mark.slow
def test_an_llm_outlives_the_thread_that_made_it_and_shutdown_ends_the_ranks(folder):
    with ThreadPoolExecutor(1) as pool:
        llm = pool.submit(open_llm, folder, tensor_parallel_size=4).result()
    with llm, open_llm(folder) as alone:
        ranks = find_ranks(psutil.Process(), 4)
        params = greedy(logprobs=1, prompt_logprobs=1, n=2, stop="\ud800")  # not even UTF-8
        check_same(llm.generate(PROMPTS, params), alone.generate(PROMPTS, params))
        aborted = llm.generate_async("a", greedy(max_tokens=100), streaming=True)
        next(aborted)
        aborted.abort()
        assert aborted.result(PATIENCE_S).finished and llm._frontend.stats().running == 0
    assert not any(each.is_running() for each in ranks)
    with pytest.raises(EngineError, match="shut down"):
        llm.generate("a")


@pytest.mark.slow
def test_errors_at_start_up_keep_their_type(folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    with pytest.raises(SettingsError, match="tensor_parallel_size=3"):
        open_llm(tmp_path, tensor_parallel_size=3)
    with pytest.raises(ModelError, match="safetensors"):
        open_llm(tmp_path, tensor_parallel_size=2, skip_tokenizer_init=True)
    with pytest.raises(SettingsError, match="max_model_len is 128"):
        open_llm(folder, tensor_parallel_size=2, kv_cache_max_tokens=32)


@pytest.mark.slow
def test_ranks_find_the_package_where_the_program_did(folder, tmp_path):
    """It is on no path but the program's, which then moves elsewhere."""
    copy = tmp_path / "tokenmill"
    subprocess.run(["cp", "-r", Path(tokenmill.__file__).parent, copy], check=True)
    with (copy / "engine" / "ranks" / "lockstep.py").open("a") as module:
        module.write(
            f"\nPath({str(tmp_path)!r}, f'seen-{{__import__(\"os\").getpid()}}').touch()\n"
        )
    program = f"""
        import os
        from tokenmill import LLM
        os.chdir("/")
        llm = LLM({str(folder)!r}, device="cpu", tensor_parallel_size=2, skip_tokenizer_init=True)
        llm.generate([1, 2])
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=2 * PATIENCE_S)
    assert len(list(tmp_path.glob("seen-*"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("command", [["generate", "hello"], ["chat"]], ids=["generate", "chat"])
def test_commands_print_what_one_rank_does(folder, command):
    def run(*flags):
        name, *prompt = command
        sampling = "--temperature", "0", "--max-tokens", "8"
        arguments = [*TOKENMILL, name, folder, *prompt, *SMALL, *sampling, *flags]
        done = subprocess.run(arguments, input=b"hello\n", capture_output=True, timeout=PATIENCE_S)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert run("-tp", "2") == run()


@pytest.mark.gpu
def test_two_ranks_that_share_a_card_match_one(tmp_path, monkeypatch):
    folder = write_tiny_model(tmp_path / "model")
    prompts, params = [*TOKEN_PROMPTS, list(range(5, 90))], greedy(logprobs=1)
    settings = {"device": "cuda", "dtype": "float32", "skip_tokenizer_init": True}
    settings |= {"max_num_seqs": 4, "max_num_batched_tokens": 64, "enforce_eager": True}
    if torch.cuda.device_count() == 1:
        with pytest.raises(
            SettingsError, match=re.escape("only 1 GPU(s); sizes that would work: 1")
        ):
            open_llm(folder, tensor_parallel_size=2, **settings)
    with open_llm(folder, **settings) as alone:
        expected = alone.generate(prompts, params)

    (tmp_path / "one-gpu").touch()
    rig = rigging(tmp_path)
    monkeypatch.setenv("TOKENMILL_TEST_CONTROLS", rig["TOKENMILL_TEST_CONTROLS"])
    monkeypatch.syspath_prepend(rig["PYTHONPATH"].split(os.pathsep)[0])
    with open_llm(folder, tensor_parallel_size=2, **settings) as llm:
        assert llm._frontend.info.device == "cuda:0"
        check_same(llm.generate(prompts, params), expected)
