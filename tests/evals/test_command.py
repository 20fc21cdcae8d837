import json
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.evals.copies import GPQA, write_jsonl
from tokenmill.errors import TokenmillError
from tokenmill.evals.backend import Backend
from tokenmill.evals.tasks import TaskOptions, load_task

SMALL = ("--device", "cpu", "--kv-cache-memory-bytes", 2**22)


@pytest.fixture
def evaluate(tokenmill, model, copies):
    """-> the table's rows, the questions' records, and stderr."""

    def run(task, data, *flags):
        local = ("--dataset-path", copies / data) if data else ()
        outcome = tokenmill("eval", model, task, *local, *SMALL, "--output", "items.jsonl", *flags)
        assert outcome.code == 0, outcome.err
        rows = [re.split(r"\s{2,}", line.strip()) for line in outcome.out.splitlines()]
        items = list(map(json.loads, Path("items.jsonl").read_text().splitlines()))
        return rows, items, outcome.err

    return run


def answer_with(monkeypatch, reply):
    """Random weights would get every question wrong, however it is marked."""
    monkeypatch.setattr(
        Backend, "generate_until", lambda _, requests: [reply(*each.args) for each in requests]
    )


def test_mmlu_is_five_shot_and_weighs_subjects_by_their_questions(evaluate, monkeypatch):
    def prefer_d(_, requests):
        return [(-1.0 if each.args[1] == " D" else -2.0, False) for each in requests]

    monkeypatch.setattr(Backend, "loglikelihood", prefer_d)
    rows, items, err = evaluate("mmlu", "mmlu", "--report-json", "report.json")

    assert rows == [
        ["Task", "Metric", "Shots", "Score", "Std. error", "Count"],
        ["mmlu", "acc", "5", "25.00%", "25.00%", "4"],
        ["mmlu_stem", "acc", "5", "33.33%", "33.33%", "3"],
        ["mmlu_humanities", "acc", "5", "0.00%", "-", "1"],
    ]
    assert "has 2 of the 57 subjects" in err
    prompt = items[0]["requests"][0][0]
    assert "about anatomy.\n\na0?\nA. w\nB. x\nC. y\nD. z\nAnswer: A\n\na1?" in prompt
    assert prompt.endswith("A\n\nHow many hearts has a human?\nA. None\nB. 1\nC. 2\nD. NA\nAnswer:")
    scores = json.loads(Path("report.json").read_text())["scores"]
    by_subject = {each["task"]: each["value"] for each in scores if not each["is_group"]}
    assert by_subject == {"mmlu_anatomy": pytest.approx(1 / 3), "mmlu_world_religions": 0}


@pytest.mark.slow
def test_num_samples_is_shared_among_subjects(evaluate):
    rows, items, _ = evaluate("mmlu", "mmlu", "--num-samples", 3, "--num-fewshot", 0)
    assert [(item["task"], item["index"]) for item in items] == [
        ("mmlu_anatomy", 0),
        ("mmlu_anatomy", 1),
        ("mmlu_world_religions", 0),
    ]
    right = 0
    for item in items:
        logprobs = [logprob for logprob, _ in item["answers"]]
        right += logprobs.index(max(logprobs)) == item["target"]
    assert rows[1][2:4] == ["0", f"{right / 3:.2%}"]


def test_gsm8k_is_marked_strictly_and_flexibly(evaluate, monkeypatch):
    answer_with(monkeypatch, lambda prompt, _: "#### 1200" if "Ann" in prompt else "1, so -3.")
    rows, items, _ = evaluate("gsm8k", "gsm8k/test.jsonl")
    assert rows[1:] == [
        ["gsm8k", "exact_match (strict-match)", "5", "50.00%", "50.00%", "2"],
        ["gsm8k", "exact_match (flexible-extract)", "5", "100.00%", "0.00%", "2"],
    ]
    assert items[0]["requests"][0][0].count("Answer: Twice") == 5


def test_a_report_that_cannot_be_saved_does_not_cost_the_answers(tokenmill, monkeypatch):
    def run_evaluation(*_, **__):
        Path("gone").rmdir()
        return {"scores": []}, [{"index": 0}]

    monkeypatch.setattr("tokenmill.evals.run.run_evaluation", run_evaluation)
    Path("gone").mkdir()
    files = "--report-json", "gone/report.json", "--output", "items.jsonl"

    assert "cannot write gone/report.json" in tokenmill("eval", "model", "gsm8k", *files).errors[0]
    assert Path("items.jsonl").read_text() == '{"index": 0}\n'


@pytest.mark.slow
@pytest.mark.parametrize("flag, turns", [((), 3), (("--no-fewshot-as-multiturn",), 1)])
def test_chat_and_sampling_flags_reach_the_requests(evaluate, flag, turns):
    chat = ("--chat", "--system", "Be brief.", "--chat-template-kwargs", '{"speaker": "bot"}')
    sampling = ("--max-tokens", 2, "--temperature", 0.5)
    _, items, _ = evaluate("gsm8k", "gsm8k", "--num-fewshot", 2, *chat, *sampling, *flag)
    prompt, keywords = items[0]["requests"][0]
    assert prompt.startswith("<s>system: Be brief.\nuser: Question:") and prompt.endswith("bot:")
    assert (prompt.count("user:"), prompt.count("Twice")) == (turns, 2)
    assert keywords | {"max_gen_toks": 2, "temperature": 0.5, "do_sample": True} == keywords


def test_gpqa_shuffles_by_the_seed_and_finds_the_letter(evaluate, copies, monkeypatch):
    def solve(prompt, _):
        letter = re.search(r"^(.)\) right \d$", prompt, re.MULTILINE)[1]
        return "No idea." if "Puzzle 0" in prompt else f"Answer: as follows.\nanswer : {letter}"

    answer_with(monkeypatch, solve)
    rows, items, _ = evaluate("gpqa_diamond", "gpqa")
    options = TaskOptions(dataset_path=copies / "gpqa" / "gpqa_diamond.csv", seed=1)
    reseeded = load_task("gpqa_diamond", options)["tasks"]["gpqa_diamond"].eval_docs

    assert rows[1][2:] == ["0", "87.50%", "12.50%", str(len(GPQA))]
    letters = [item["target"] for item in items]
    assert len(set(letters)) > 2 and letters != [each["letter"] for each in reseeded]


def test_a_task_that_shuffles_local_data_asks_and_marks_in_one_order(copies):
    name = "gpqa_diamond_n_shot"
    task = load_task(name, TaskOptions(dataset_path=copies / "gpqa"))["tasks"][name]
    assert list(task.eval_docs) == list(task.eval_docs) == task.sampler.df


def write_task(tmp_path, **keys):
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": "the cat"}, {"text": "hello world"}])
    config = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(texts)}, "cache_dir": str(tmp_path / "hf")},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
    }
    (tmp_path / "mine.yaml").write_text(json.dumps(config | keys))
    return tmp_path / "mine.yaml"


@pytest.mark.slow
def test_a_task_of_ones_own_runs_from_its_file(evaluate, tmp_path, offline):
    rows, items, _ = evaluate(write_task(tmp_path), None)
    nats = -sum(item["answers"][0] for item in items)
    (row,) = (row for row in rows if row[1] == "bits_per_byte")
    assert float(row[3]) == pytest.approx(nats * 1.442695 / 18, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys, flags, message",
    [
        ({"unsafe_code": True}, (), "--confirm-run-unsafe-code allows that"),
        ({"test_split": "other"}, (), "cannot load the task .*other"),
        ({}, ("--dataset-path", "."), "reads copies of MMLU, GSM8K and GPQA, but mine uses json"),
    ],
)
def test_a_task_that_cannot_run_says_why(tokenmill, tmp_path, offline, keys, flags, message):
    outcome = tokenmill("eval", "./no-model", write_task(tmp_path, **keys), *flags)
    assert outcome.code == 1 and re.search(message, outcome.errors[0])


@pytest.mark.parametrize(
    "name, data, shots, message",
    [
        ("gsm8k", "gpqa", None, "has no test.csv, nor a .jsonl"),
        ("gsm8k", "gsm8k", 7, "has 6 in its split 'train'"),
        ("gsm8k", "gsm8k/train.jsonl", None, "show 5 examples, but has 0"),
        ("mmlu_virology", "mmlu", None, "has no test/virology_test.csv"),
        ("mmlu_anatomy", "mmlu/test/anatomy_test.csv", None, "MMLU is a folder"),
        ("absent.yaml", "mmlu", None, "cannot read absent.yaml"),
    ],
)
def test_a_copy_that_does_not_suit_the_task_is_refused(copies, name, data, shots, message):
    with pytest.raises(TokenmillError, match=message):
        load_task(name, TaskOptions(dataset_path=copies / data, num_fewshot=shots))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments, message",
    [
        ("gsm8k --dataset-path nowhere", "cannot read nowhere"),
        ("gsm8k --dataset-path copies/gsm8k --output copies/gsm8k/test.jsonl", "would overwrite"),
        ("gsm8k --fewshot-as-multiturn", "needs --apply-chat-template"),
        ("gsm8k --chat --chat-template-kwargs [1]", "must be a JSON object"),
        ("gsm8k --temperature -1", "temperature"),
        (",", "name a task"),
        ("gsm8", "no task 'gsm8'; did you mean gsm8k"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(tokenmill, copies, arguments, message):
    outcome = tokenmill("eval", "./no-model", *arguments.split())
    assert outcome.code == 1 and message in outcome.errors[0]


@pytest.mark.slow
def test_a_base_model_cannot_chat(tokenmill, model, copies, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    (base / "tokenizer_config.json").write_text("{}")
    outcome = tokenmill("eval", base, "gsm8k", "--dataset-path", copies / "gsm8k", "--chat", *SMALL)
    assert "has no chat template: drop --apply-chat-template" in outcome.errors[0]


def test_without_lm_eval_the_command_says_what_to_install(tokenmill, monkeypatch):
    monkeypatch.delitem(sys.modules, "tokenmill.evals.run", raising=False)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["eval"]
    outcome = tokenmill("eval", "./no-model", "mmlu")
    assert outcome.errors == [f"error: eval needs lm-eval: pip install '{requirement}'"]

    monkeypatch.setitem(sys.modules, "lm_eval.__main__", None)
    with pytest.raises(SystemExit, match=re.escape(outcome.errors[0])):
        runpy.run_module("tokenmill.evals", run_name="__main__")


@pytest.mark.slow
def test_lm_evals_own_command_finds_the_backend(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "tokenmill.evals", "--model", "tokenmill", "--device", "cpu"]
    command += ["--model_args", f"pretrained={model}", "--tasks", write_task(tmp_path)]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert "bits_per_byte" in finished.stdout
