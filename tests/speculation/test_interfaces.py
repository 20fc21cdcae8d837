"""What users see of drafts: in Python, from the server and in `bench`."""

import json
import re

import pytest

from tests.bench.test_command import bench  # noqa: F401
from tests.cli.conftest import tokenmill  # noqa: F401
from tests.support.drafts import pinned
from tests.support.servers import COMPLETIONS, serving, wait_until
from tests.support.tiny_llm import greedy, open_llm, write_tiny_chat_model
from tests.support.tiny_models import SMOLLM
from tokenmill import LLM, SamplingParams

PASSAGE = (
    "The harbour froze in the first week of January, and the ferry stayed tied up until March. "
    "Those who had business on the mainland walked across, following a line of spruce branches "
    "that the postman had stuck in the ice. Nobody could remember a colder winter."
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with open_llm(folder, speculative_config=pinned()) as llm:
        yield llm


@pytest.fixture(scope="module")
def letter(llm):
    """A bias that makes every token an x, so that every draft stands."""
    return {llm.get_tokenizer().convert_tokens_to_ids("x"): 100}


def test_acceptance_length_is_tokens_a_step_after_the_first(llm, folder, letter):
    def length(llm, **params):
        (result,) = llm.generate("hello", greedy(logit_bias=letter, **params))
        return result.metrics.acceptance_length

    assert [length(llm, max_tokens=n) for n in (1, 2, 9, 11)] == [None, 1, 4, 10 / 3]
    assert length(llm, max_tokens=9, n=2, logprobs=1) == 4
    with open_llm(folder) as plain:
        assert length(plain, max_tokens=9) == 1


@pytest.mark.parametrize("letters", range(2, 8))
def test_a_stop_string_inside_a_run_ends_text_and_tokens_there(llm, letter, letters):
    """D2"""
    stop = {"stop": "x" * letters, "include_stop_str_in_output": True}
    params = greedy(logit_bias=letter, max_tokens=30, logprobs=0, **stop)
    updates = [each.outputs[0] for each in llm.generate_async("hello", params, streaming=True)]
    assert "".join(each.text_diff for each in updates) == "x" * letters
    assert len(updates[-1].token_ids) == len(updates[-1].logprobs) == letters


def test_the_server_counts_drafts_and_only_the_tokens_that_it_sends(folder, letter):
    flags = "--device", "cpu", "--speculative-config", json.dumps(pinned())
    with serving(folder, *flags, "--kv-cache-memory-bytes", "4MiB", rigged=False) as server:
        asked = {"prompt": "hello", "temperature": 0, "logit_bias": letter, "max_tokens": 9}
        chunks = server.stream(COMPLETIONS, **asked)
        names = ("drafts", "draft_tokens", "accepted_tokens")
        assert [server.metric(f"spec_decode_num_{name}_total") for name in names] == [2, 6, 6]
        assert server.metric("spec_decode_acceptance_length") == 4
        stopped = server.complete(**asked, stop="xxx")
        wait_until(server.is_idle)
        assert server.metric("generation_tokens_total") == 9 + 3
    assert "".join(each["choices"][0]["text"] for each in chunks) == "x" * 9
    assert stopped["usage"]["completion_tokens"] == 3


def test_bench_prints_acceptance_beside_the_speed_for_each_user(bench, llm, folder, tmp_path):  # noqa: F811
    """B4"""
    prompts = [[5, 6, 7] * 4, [9], [200, 201]]
    lines = [json.dumps({"input_ids": each, "output_tokens": 60}) for each in prompts]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    speculation = json.dumps(pinned(), separators=(",", ":"))
    flags = f"--dataset data.jsonl --report-json r.json --speculative-config {speculation}"

    code, out, err = bench("latency", folder, f"{flags} --tokenizer {folder}")

    assert code == 0, err
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=60))
    low, middle, high = sorted(each.metrics.acceptance_length for each in results)
    stats = json.loads((tmp_path / "r.json").read_text())["decoding_stats"]
    want = {"minimum": low, "maximum": high, "average": (low + middle + high) / 3, "p50": middle}
    want |= dict.fromkeys(("p90", "p95", "p99"), high)
    assert low < high and stats["acceptance_percentiles"] == pytest.approx(want)
    for name, value in want.items():
        assert re.search(rf"^\[AL\] {name.upper()} *: {value:.4f}$", out, re.MULTILINE)
    assert low < stats["acceptance_length"] < high and "Per User Output Speed" in out


@pytest.mark.slow
def test_ngram_gains_when_smollm_repeats_a_passage():
    chat = [{"role": "user", "content": f"Repeat this passage exactly:\n\n{PASSAGE}"}]
    results = []
    for speculation in (None, pinned()):
        with LLM(SMOLLM, dtype="float32", speculative_config=speculation) as llm:
            results += llm.chat(chat, SamplingParams(temperature=0, max_tokens=80))
    plain, drafted = results
    assert drafted.outputs[0].token_ids == plain.outputs[0].token_ids
    assert drafted.metrics.acceptance_length >= 2
