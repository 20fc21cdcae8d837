import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny_models import SMOLLM
from tokenmill.cli.results import ResultWriter

EXACT = ("--device", "cpu", "--dtype", "float32", "--temperature", 0)


@pytest.fixture
def generate(tokenmill, tiny):
    return lambda *arguments, **options: tokenmill("generate", tiny, *EXACT, *arguments, **options)


def write_jsonl(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def read_jsonl(name):
    lines = Path(name).read_text(encoding="utf-8").splitlines()
    return sorted(map(json.loads, lines), key=lambda record: record["index"])


def texts(records):
    return [record["outputs"][0]["text"] for record in records]


def test_a_real_model_answers_on_stdout_with_its_speed_on_stderr(tokenmill):
    code, out, err = tokenmill(
        "generate", SMOLLM, "What is the capital of France?", "--chat", *EXACT
    )
    assert code == 0
    assert out.startswith("The capital of France is Paris")
    assert re.search(r"^\d+ tokens in .* tokens/s, the first after \d+ ms\n\Z", err, re.MULTILINE)


@pytest.mark.parametrize(
    "arguments, stdin, seen_by_the_model",
    [
        (["Hello"], b"unread", "Hello"),
        ([], "Hello\r\n".encode("utf-16"), "Hello"),
        (["Hello", "--chat"], b"", "<u>Hello<a>"),
        (["-", "--system", "Be brief"], b"Hello\n", "<s>Be brief<u>Hello<a>"),
    ],
)
def test_one_prompt_matches_transformers(generate, greedy, arguments, stdin, seen_by_the_model):
    code, out, err = generate(*arguments, "--max-tokens", 9, stdin=stdin)
    assert (code, out) == (0, greedy(seen_by_the_model, 9) + "\n")
    assert "cut off by --max-tokens" in err


def test_a_stop_flag_and_further_choices(generate, greedy):
    answer = greedy("Hello", 9)
    kept = answer[: answer.index(answer[5:7])]
    out = generate("Hello", "--stop", "never", f"--stop={answer[5:7]}", "--n", 2).out
    assert out == f"{kept}\n\n--- answer 2 ---\n{kept}\n"


def test_a_seed_repeats_a_run_but_not_its_equal_prompts(tokenmill, tiny):
    flags = ("--input", "-", "--seed", 1, "--temperature", 5, "--max-tokens", 8)
    first, second = (tokenmill("generate", tiny, *flags, stdin=b"Hi\nHi\n") for _ in range(2))
    assert first.records == second.records
    assert len(set(texts(first.records))) == 2


def test_each_kind_of_jsonl_line(generate, greedy):
    records = [
        {"prompt": "Hello", "id": "first", "max_tokens": 12},
        {"prompt_token_ids": [ord("H") - 0x20, ord("i") - 0x20], "logprobs": 2},
        {"messages": [{"role": "user", "content": "Hi"}], "n": 2, "prompt_logprobs": 0},
    ]
    write_jsonl("in.jsonl", records)
    code, out, _ = generate("--input", "in.jsonl", "--output", "out.jsonl", "--max-tokens", 4)
    first, second, third = results = read_jsonl("out.jsonl")
    assert (code, out) == (0, "")
    assert texts(results) == [greedy("Hello", 12), greedy("Hi", 4), greedy("<u>Hi<a>", 4)]
    assert (first["id"], first["prompt"], first["num_prompt_tokens"]) == ("first", "Hello", 5)
    [choice] = second["outputs"]
    assert choice["logprobs"][0][str(choice["token_ids"][0])]["rank"] == 1
    assert (len(third["outputs"]), len(third["prompt_logprobs"])) == (2, len("<u>Hi<a>"))


@pytest.mark.parametrize(
    "bad_line",
    ['{"prompt": ', '{"prompt_token_ids": [999]}', json.dumps({"prompt": "long" * 99})],
    ids=["syntax", "vocabulary", "length"],
)
def test_a_bad_line_40_costs_no_other_result_and_can_be_resumed(generate, greedy, bad_line):
    lines = [json.dumps({"prompt": f"Number {index}"}) for index in range(45)]
    flags = ("--input", "in.jsonl", "--output", "out.jsonl", "--max-tokens", 2)
    flags += ("--max-model-len", 64, "--max-num-seqs", 4)
    Path("in.jsonl").write_text("\n".join([*lines[:39], bad_line, *lines[40:]]))
    outcome = generate(*flags)
    [error] = outcome.errors
    assert outcome.code == 1
    assert error.startswith("error: in.jsonl, line 40: ")
    before = Path("out.jsonl").read_bytes()
    assert before.count(b"\n") == 44

    Path("in.jsonl").write_text("\n".join(lines))
    Path("out.jsonl").write_bytes(before + b'{"index": 39, "pro')  # as a kill would leave it
    assert generate(*flags, "--resume").code == 0
    assert Path("out.jsonl").read_bytes().startswith(before)
    assert texts(read_jsonl("out.jsonl")) == [greedy(f"Number {index}", 2) for index in range(45)]


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_never_overwritten(generate, link):
    Path("in.txt").write_text("Hello\n")
    if link:
        link("in.txt", "link")
    outcome = generate(
        "--input", "in.txt", "--output", "link" if link else "./in.txt", "--overwrite"
    )
    assert "same file as the input" in outcome.errors[0]
    assert Path("in.txt").read_text() == "Hello\n"


def test_old_results_go_only_when_asked_and_a_new_one_is_ready(tokenmill, generate):
    flags = ("--output", "out.jsonl", "--max-tokens", 1)
    generate("Old", *flags)
    old = Path("out.jsonl").read_bytes()
    assert "--resume" in generate("New", *flags).errors[0]
    assert "line 1 does not answer this input" in generate("New", *flags, "--resume").errors[0]
    assert "already holds all 1" in generate("Old", *flags, "--resume").err
    assert tokenmill("generate", "./absent", "New", *flags, "--overwrite").code == 1
    assert Path("out.jsonl").read_bytes() == old

    assert generate("New", *flags, "--overwrite").code == 0
    assert [record["prompt"] for record in read_jsonl("out.jsonl")] == ["New"]


def test_resuming_leaves_a_file_of_something_else_alone(generate):
    Path("notes.txt").write_text("no line end")
    assert "cannot resume" in generate("Hi", "--output", "notes.txt", "--resume").errors[0]
    assert Path("notes.txt").read_text() == "no line end"


def test_a_model_that_fails_to_load_is_one_line_and_leaves_no_file(tokenmill):
    code, _, err = tokenmill("generate", "./absent", "Hi", "--output", "out.jsonl")
    assert (code, err.count("\n")) == (1, 1)
    assert not Path("out.jsonl").exists()


def test_each_result_is_on_disk_before_the_next_and_survives_ctrl_c(generate, monkeypatch):
    write = ResultWriter.write
    on_disk = []

    def write_then_interrupt(self, prompt, result):
        write(self, prompt, result)
        on_disk.append(len(read_jsonl("out.jsonl")))
        if len(on_disk) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ResultWriter, "write", write_then_interrupt)
    flags = ("--input", "-", "--output", "out.jsonl", "--max-tokens", 2, "--max-num-seqs", 2)
    code, _, err = generate(*flags, stdin=b"Hello\n" * 50)
    assert code == 130
    assert on_disk[:3] == [1, 2, 3]
    assert len(read_jsonl("out.jsonl")) == len(on_disk) < 50
    assert "Interrupted" in err


@pytest.mark.slow
def test_a_closed_pipe_ends_the_process_quietly(tiny):
    program = "from tokenmill.cli.main import main; main()"
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        command = [sys.executable, "-c", program, "generate", tiny, "Hello", "--device", "cpu"]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, timeout=300)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_one_message(generate):
    code, _, err = generate("Hi", "--max-tokens", 1, "--output", "/dev/full")
    assert code == 1
    assert err.endswith("error: cannot write /dev/full: No space left on device\n")
