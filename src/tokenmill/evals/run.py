"""One whole evaluation: load the tasks, start the engine, score."""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import lm_eval
from lm_eval.evaluator import evaluate

from tokenmill.errors import SettingsError
from tokenmill.evals.backend import Backend
from tokenmill.evals.report import items_of, scores_of
from tokenmill.evals.tasks import TaskOptions, load_task
from tokenmill.version import __version__


@dataclass(frozen=True, kw_only=True)
class Prompting:
    chat: bool = False
    system: str | None = None
    multiturn: bool = True
    template_variables: Mapping[str, Any] | None = None


def run_evaluation(
    model: str,
    settings: Mapping[str, Any],
    names: Sequence[str],
    options: TaskOptions,
    prompting: Prompting,
    *,
    num_samples: int | None,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """-> the report, and a record for each question."""
    scores, items = [], []
    with redirect_stdout(sys.stderr):  # lm-eval and its tasks print as they go
        loaded = [load_task(name, options) for name in names]
        backend = Backend(model, chat_template_kwargs=prompting.template_variables, **settings)
        with backend.llm:
            if prompting.chat and not backend.tokenizer.chat_template:
                raise SettingsError(f"{model} has no chat template: drop --apply-chat-template")
            for each in loaded:
                results = evaluate(
                    lm=backend,
                    task_dict=each,
                    limit=num_samples and math.ceil(num_samples / len(each["tasks"])),
                    system_instruction=prompting.system,
                    apply_chat_template=prompting.chat,
                    fewshot_as_multiturn=prompting.chat and prompting.multiturn,
                    confirm_run_unsafe_code=options.allow_code,
                )
                scores += scores_of(results)
                items += items_of(results)
    report = {
        "model": model,
        "engine": str(backend.info),
        "versions": {"tokenmill": __version__, "lm_eval": lm_eval.__version__},
        "options": {
            "dataset_path": options.dataset_path and str(options.dataset_path),
            "num_samples": num_samples,
            "apply_chat_template": prompting.chat,
            "fewshot_as_multiturn": prompting.chat and prompting.multiturn,
            "chat_template_kwargs": prompting.template_variables,
            "system_prompt": prompting.system,
            "generation": dict(options.generation),
            "seed": options.seed,
        },
        "scores": scores,
    }
    return report, items
