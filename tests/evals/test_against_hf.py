"""SmolLM2 in float32, through our command and through lm-eval's own `hf` model."""

import json
from pathlib import Path

import pytest
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from tests.evals.copies import write_jsonl
from tests.support.tiny_models import SMOLLM

pytestmark = pytest.mark.slow

CONTEXT_SIZE = 160
FACTS = [
    ("What is the capital of France?", ["Paris", "New York City", "Rome", "a kind of cheese"], 0),
    ("Which animal barks?", ["the cat", "the dog", "the goldfish", "the owl"], 1),
    ("What is 2 + 2?", ["3", "22", "4", "5"], 2),
    ("What do bees make?", ["milk", "steel", "paper", "honey"], 3),
    ("Which planet do we live on?", ["Earth", "Mars", "Jupiter", "Planet Nine"], 0),
    ("How does one say 'summer' in French?", ["hiver", "été", "夏", "Sommer"], 1),
    ("What is frozen water called?", ["steam", "sand", "ice", "glass"], 2),
    ("It rained all day. " * 40 + "How was the street?", ["dry", "hot", "dusty", "wet"], 3),
]
LETTERED = (
    "{{question}}\nA. {{options[0]}}\nB. {{options[1]}}\nC. {{options[2]}}\nD. {{options[3]}}\n"
    "Answer:"
)
ASKED = "Question: {{question}}\nAnswer:"
CHOICE = {"output_type": "multiple_choice", "doc_to_target": "right"}
TASKS = {
    "letters": CHOICE | {"doc_to_text": LETTERED, "doc_to_choice": ["A", "B", "C", "D"]},
    "phrases": CHOICE | {"doc_to_text": ASKED, "doc_to_choice": "options"},
    "free": {
        "output_type": "generate_until",
        "doc_to_text": ASKED,
        "doc_to_target": "{{options[right]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 10, "do_sample": False},
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
        "num_fewshot": 0,
    },
}


def write_tasks(folder, names):
    records = [dict(zip(("question", "options", "right"), fact, strict=True)) for fact in FACTS]
    files = {
        "test": str(write_jsonl(folder / "test.jsonl", records)),
        "train": str(write_jsonl(folder / "train.jsonl", records[:3])),
    }
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "hf")},
        "test_split": "test",
        "fewshot_split": "train",
    }
    for name in names:
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | TASKS[name]))
    return [str(folder / f"{name}.yaml") for name in names]


@pytest.mark.parametrize(
    "names, chat, hf_length",
    [
        # `hf` can score two more tokens in a context of the same size, and generates as we do.
        (("letters", "phrases", "rolling"), False, CONTEXT_SIZE - 2),
        (("letters", "phrases"), True, CONTEXT_SIZE - 2),
        (("free",), False, CONTEXT_SIZE),
        (("free",), True, CONTEXT_SIZE),
    ],
)
def test_each_question_scores_as_in_hf(names, chat, hf_length, tokenmill, tmp_path, offline):
    tasks = write_tasks(tmp_path, names)
    flags = ["--device", "cpu", "--dtype", "float32", "--max-model-len", CONTEXT_SIZE]
    flags += ["--num-fewshot", 2, "--output", "items.jsonl", *["--chat"] * chat]
    outcome = tokenmill("eval", SMOLLM, *tasks, *flags)
    assert outcome.code == 0, outcome.err
    items = list(map(json.loads, Path("items.jsonl").read_text().splitlines()))

    samples = simple_evaluate(
        "hf",
        {"pretrained": SMOLLM, "dtype": "float32", "max_length": hf_length},
        tasks,
        num_fewshot=2,
        device="cpu",
        apply_chat_template=chat,
        task_manager=TaskManager(include_defaults=False),
    )["samples"]

    assert len(items) == len(names) * len(FACTS)
    for item in items:
        theirs = samples[item["task"]][item["index"]]
        assert item["requests"] == json.loads(json.dumps(theirs["arguments"]))
        for ours, expected in zip(item["answers"], theirs["filtered_resps"], strict=True):
            assert ours == pytest.approx(expected, abs=1e-3)
        for metric, value in item["scores"].items():
            assert value == pytest.approx(theirs[metric], abs=1e-3)
