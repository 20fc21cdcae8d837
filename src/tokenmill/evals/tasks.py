"""Loading a task and its data, and applying the user's choices, all before a model is loaded."""

import functools
import logging
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.group import Group
from lm_eval.api.task import Task
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks.manager import Entry, Kind, TaskFactory

from tokenmill.errors import FileError, SettingsError, TokenmillError
from tokenmill.evals.catalog import Index, find_task, leaves
from tokenmill.evals.layouts import LAYOUTS
from tokenmill.evals.local import lacking_subjects, read_splits

logger = logging.getLogger(__name__)

_USUAL_SHOTS = {"mmlu": 5}  # as it is reported; lm-eval's file leaves the number open


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    dataset_path: Path | None = None
    num_fewshot: int | None = None
    generation: Mapping[str, Any] = field(default_factory=dict)  # beats `generation_kwargs`
    allow_code: bool = False
    seed: int = 0


def load_task(name: str, options: TaskOptions) -> dict[str, Any]:
    """What lm-eval's `evaluate` takes: the `tasks` and `groups` under this name."""
    # Tasks shuffle with the global generators. Seed 0 gives lm-eval's own draws.
    random.seed(options.seed)
    np.random.seed((DEFAULT_OTHER_SEED + options.seed) % 2**32)
    entry, index = find_task(name, options.seed)
    overrides = _read_locally(options.dataset_path, entry, index) if options.dataset_path else None
    try:
        built = TaskFactory().build(entry, overrides=overrides, registry=index)
    except TokenmillError:
        raise
    except Exception as error:  # a task is a program, and its data is usually a download
        sources = {index[leaf].cfg.get("dataset_path") for leaf in leaves(entry.name, index)}
        could_be_local = not overrides and sources & LAYOUTS.keys()
        raise FileError(
            f"cannot load the task {name}: {type(error).__name__}: {' '.join(str(error).split())}"
            + ("; --dataset-path reads a local copy" if could_be_local else "")
        ) from error
    if isinstance(built, Group):
        _drop_empty_groups(built)
    loaded: dict[str, Any] = TaskManager(include_defaults=False).load(built)

    shots = _USUAL_SHOTS.get(name) if options.num_fewshot is None else options.num_fewshot
    for task in loaded["tasks"].values():
        _check_runnable(task, options)
        if overrides:
            _process_once(task, options.seed)
        _set_examples(task, shots, options.seed)
    generative = [task for task in loaded["tasks"].values() if task.OUTPUT_TYPE == "generate_until"]
    for task in generative:
        task.set_config("generation_kwargs", dict(options.generation), update=True)
    if options.generation and not generative:
        logger.warning("%s generates no text, so the sampling flags have no effect on it", name)
    return loaded


def _read_locally(path: Path, entry: Entry, index: Index) -> dict[str, Any]:
    """-> what to override in each task. Subjects that the copy lacks are taken out of `index`."""
    members = {name: index[name] for name in leaves(entry.name, index)}
    lacking = lacking_subjects(path, {name: each.cfg for name, each in members.items()})
    for each in index.values():
        if each.kind is Kind.TAG:
            each.tags -= lacking
    by_source = {str(each.yaml_path or "inline"): each.cfg for each in members.values()}

    def read(config_source: str, **_: Any) -> Any:
        return read_splits(path, by_source[config_source])

    logging.getLogger("lm_eval.api.task").addFilter(_is_not_about_custom_data)
    return {"custom_dataset": read}


def _is_not_about_custom_data(record: logging.LogRecord) -> bool:
    """lm-eval advertises a flag of its own command for each task that has a reader."""
    return "--metadata" not in str(record.msg)


def _process_once(task: Task, seed: int) -> None:
    """lm-eval prepares the questions again to mark them, and some tasks shuffle options in that.

    Only datasets' cache keeps the order the same, and data in memory has none.
    """
    if (process := task.config.process_docs) is None:
        return
    task.config.process_docs = functools.cache(process)
    if task.fewshot_cfg.process_docs is process:
        task.fewshot_cfg.process_docs = task.config.process_docs
    random.seed(seed)
    if hasattr(task, "sampler"):  # a question is kept out of its own examples by equality
        task.sampler.replace_df(list(task.fewshot_docs()))


def _drop_empty_groups(group: Group) -> None:
    for inner in group.get_all_groups(recursive=False):
        if inner.get_all_tasks():
            _drop_empty_groups(inner)
        else:
            group.pop(inner.name)


def _check_runnable(task: Task, options: TaskOptions) -> None:
    if getattr(task, "MULTIMODAL", False):
        raise SettingsError(f"{task.task_name} has images or sound, but only text tasks run")
    if getattr(task, "UNSAFE_CODE", False) and not options.allow_code:
        raise SettingsError(
            f"{task.task_name} runs code that the model writes, with your rights; "
            "--confirm-run-unsafe-code allows that"
        )


def _set_examples(task: Task, asked: int | None, seed: int) -> None:
    own = task.get_config("num_fewshot")
    if own == 0 and asked:
        logger.warning("%s takes no examples, so --num-fewshot has no effect", task.task_name)
    shots = own or 0 if asked is None or own == 0 else asked
    available = len(task.sampler.df) if hasattr(task, "sampler") else 0
    if shots > available:
        split = task.fewshot_cfg.split
        raise SettingsError(
            f"{task.task_name} is to show {shots} examples, but has {available}"
            + (f" in its split {split!r}" if split else "")
            + f"; add them, or give --num-fewshot {available}"
        )
    task.set_config("num_fewshot", shots)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED + seed)
