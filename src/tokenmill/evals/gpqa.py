"""GPQA Diamond as it is usually reported: no examples, free reasoning, then a letter."""

import random
from functools import partial
from typing import Any

from datasets import Dataset

from tokenmill.evals.layouts import GPQA_ANSWERS, LETTERS

NAME = "gpqa_diamond"
_INSTRUCTION = (
    "Work through this multiple-choice question step by step. End your reply with a line of the "
    "form 'Answer: $LETTER', where $LETTER is one of A, B, C and D."
)


def task_config(seed: int) -> dict[str, Any]:
    return {
        "task": NAME,
        "dataset_path": "Idavidrein/gpqa",
        "dataset_name": NAME,
        "test_split": "train",  # its only one
        "num_fewshot": 0,
        "output_type": "generate_until",
        "process_docs": partial(_pose, seed=seed),
        "doc_to_text": "prompt",
        "doc_to_target": "letter",
        "generation_kwargs": {"until": [], "do_sample": False, "max_gen_toks": 32768},
        "filter_list": [
            {
                "name": "answer-line",
                "filter": [
                    {"function": "regex", "regex_pattern": r"(?i)Answer[ \t]*:[ \t]*([A-D])\b"},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [
            {
                "metric": "exact_match",
                "aggregation": "mean",
                "higher_is_better": True,
                "ignore_case": True,
            }
        ],
    }


def _pose(questions: Dataset, *, seed: int) -> Dataset:
    draws = random.Random(seed)  # lm-eval calls this several times, and all must agree
    posed = []
    for question in questions:
        order = draws.sample(GPQA_ANSWERS, len(GPQA_ANSWERS))
        options = "\n".join(
            f"{letter}) {question[column].strip()}"
            for letter, column in zip(LETTERS, order, strict=True)
        )
        prompt = f"{_INSTRUCTION}\n\n{question['Question'].strip()}\n\n{options}"
        posed.append({"prompt": prompt, "letter": LETTERS[order.index(GPQA_ANSWERS[0])]})
    return Dataset.from_list(posed)
