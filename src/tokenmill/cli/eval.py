"""`tokenmill eval`: a model's accuracy on lm-eval's tasks."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.bench.saving import check_destinations, save_report
from tokenmill.cli.flags import ModelArgument
from tokenmill.cli.options import settings_files, with_settings
from tokenmill.cli.terminal import show, show_log_of
from tokenmill.cli.torchrun import take_place_among_ranks
from tokenmill.config.files import parse_json
from tokenmill.config.sampling import SamplingParams
from tokenmill.config.saving import replace_file
from tokenmill.errors import FileError, SettingsError
from tokenmill.evals.extra import needing_lm_eval
from tokenmill.evals.report import format_scores
from tokenmill.evals.tables import SUFFIXES


def _flag(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False, **more)


@with_settings
def evaluate(
    context: typer.Context,
    model: ModelArgument,
    tasks: Annotated[
        list[str],
        typer.Argument(help="mmlu, gsm8k, gpqa_diamond, any lm-eval task, or a task's YAML file."),
    ],
    *,
    dataset_path: Annotated[
        Path | None, _flag("Questions", "A local copy of MMLU, GSM8K or GPQA.")
    ] = None,
    num_samples: Annotated[
        int | None,
        _flag("Questions", "Score only so many, shared among a group's tasks.", min=1),
    ] = None,
    confirm_run_unsafe_code: Annotated[
        bool,
        _flag("Questions", "Let a task run the model's code.", "--confirm-run-unsafe-code"),
    ] = False,
    num_fewshot: Annotated[
        int | None,
        _flag("Prompts", "Solved examples before each question. Default: the task's.", min=0),
    ] = None,
    apply_chat_template: Annotated[
        bool,
        _flag("Prompts", "Ask through the chat template.", "--apply-chat-template", "--chat"),
    ] = False,
    fewshot_as_multiturn: Annotated[
        bool | None,
        _flag("Prompts", "In a chat, make each example an exchange of its own. Default: on."),
    ] = None,
    system_prompt: Annotated[
        str | None, _flag("Prompts", "Text to put before all else.", "--system-prompt", "--system")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, _flag("Prompts", "Variables for the chat template.", metavar="JSON")
    ] = None,
    max_tokens: Annotated[
        int | None,
        _flag(
            "Sampling",
            "Most tokens in an answer. Default: the task's.",
            "--max-tokens",
            "--max-output-length",
        ),
    ] = None,
    temperature: Annotated[
        float | None, _flag("Sampling", "Default: the task's, which is nearly always 0.")
    ] = None,
    top_p: Annotated[
        float | None, _flag("Sampling", "Default: the task's, else the checkpoint's.")
    ] = None,
    report_json: Annotated[
        Path | None, _flag("Results", "Write every score, each subject's too, as JSON.")
    ] = None,
    output: Annotated[
        Path | None, _flag("Results", "Write each question's prompt, answer and score as JSONL.")
    ] = None,
    settings: dict[str, Any],
) -> None:
    """Measure accuracy on MMLU, GSM8K, GPQA or any other task of lm-eval."""
    take_place_among_ranks(settings)
    names = _task_names(tasks)
    generation = _generation(max_tokens, temperature, top_p)
    variables = _template_variables(chat_template_kwargs)
    if not apply_chat_template and (variables is not None or fewshot_as_multiturn):
        flag = "--fewshot-as-multiturn" if variables is None else "--chat-template-kwargs"
        raise SettingsError(f"{flag} needs --apply-chat-template")
    if dataset_path and not dataset_path.exists():
        raise FileError(f"cannot read {dataset_path}: no such file or folder")
    inputs = [*map(Path, names), *_data_files(dataset_path), *settings_files(context)]
    check_destinations({"--report-json": report_json, "--output": output}, inputs)

    with needing_lm_eval():
        from tokenmill.evals.run import Prompting, run_evaluation  # imports torch
        from tokenmill.evals.tasks import TaskOptions

    show_log_of("lm_eval", logging.WARNING)
    options = TaskOptions(
        dataset_path=dataset_path,
        num_fewshot=num_fewshot,
        generation=generation,
        allow_code=confirm_run_unsafe_code,
        seed=settings.get("seed") or 0,
    )
    prompting = Prompting(
        chat=apply_chat_template,
        system=system_prompt,
        multiturn=fewshot_as_multiturn is not False,
        template_variables=variables,
    )
    report, items = run_evaluation(
        model, settings, names, options, prompting, num_samples=num_samples
    )
    with ExitStack() as files:  # one output that fails must not cost the others
        if output:
            files.callback(_save_items, output, items)
        if report_json:
            files.callback(save_report, report_json, report)
        show(format_scores(report["scores"]) + "\n")


def _task_names(given: list[str]) -> list[str]:
    """lm-eval's users separate them with commas."""
    names = (
        name.strip() for each in given for name in ([each] if "." in each else each.split(","))
    )
    if not (distinct := list(dict.fromkeys(filter(None, names)))):
        raise SettingsError("name a task, such as mmlu, gsm8k or gpqa_diamond")
    return distinct


def _generation(
    max_tokens: int | None, temperature: float | None, top_p: float | None
) -> dict[str, Any]:
    """In the words of a task's `generation_kwargs`."""
    SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p)  # checks them
    keywords = {
        "max_gen_toks": max_tokens,
        "temperature": temperature,
        "do_sample": None if temperature is None else temperature > 0,
        "top_p": top_p,
    }
    return {name: value for name, value in keywords.items() if value is not None}


def _template_variables(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    if not isinstance(variables := parse_json(text, "--chat-template-kwargs"), dict):
        raise SettingsError("--chat-template-kwargs must be a JSON object, {...}")
    return variables


def _data_files(path: Path | None) -> list[Path]:
    """Those that might be read. Results may be kept beside them, under other names."""
    if path is None:
        return []
    folder, pattern = (path, "**/*") if path.is_dir() else (path.parent, "*")
    words = ("test", "train", "dev", "val", "gpqa")
    return [path] + [
        file
        for file in folder.glob(pattern)
        if file.suffix.lower() in SUFFIXES
        and (file.stem.lower().endswith(words) or file.stem.lower().startswith(words))
    ]


def _save_items(path: Path, items: list[dict[str, Any]]) -> None:
    lines = (json.dumps(item, default=_plain) + "\n" for item in items)
    replace_file(path, "".join(lines).encode())


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # numpy's, or a task's own
