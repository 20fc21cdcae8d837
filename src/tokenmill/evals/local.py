"""Giving lm-eval's tasks a local copy of their data in place of the Hub's."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

from tokenmill.errors import FileError
from tokenmill.evals.layouts import LAYOUTS, MMLU, Layout

logger = logging.getLogger(__name__)

Config = Mapping[str, Any]  # a task's YAML

_SPLIT_KEYS = ("test_split", "validation_split", "fewshot_split", "training_split")


def read_splits(path: Path, config: Config) -> DatasetDict:
    """`path` is a folder, or the file of the questions to score, with any others beside it."""
    layout = _layout_of(config)
    part = config.get("dataset_name") or "main"
    scored, *others = dict.fromkeys(config[key] for key in _SPLIT_KEYS if config.get(key))
    folder = path if path.is_dir() else path.parent
    files = {split: layout.find(folder, part, split) for split in others}
    if path.is_dir():
        files[scored] = layout.find(folder, part, scored)
    elif layout is MMLU:
        raise FileError(f"{path} is a file, but MMLU is a folder with dev/ and test/ in it")
    else:
        # Its own questions, with their answers, must not become its examples.
        files = {split: [] if path in found else found for split, found in files.items()}
        files[scored] = [path]
    if not files[scored]:
        usual = layout.places(part, scored)[0]
        raise FileError(f"{path} has no {usual}.csv, nor a .jsonl or .parquet file of that name")
    return DatasetDict(
        {
            split: Dataset.from_list([each for file in found for each in layout.read(file, part)])
            for split, found in files.items()
        }
    )


def lacking_subjects(path: Path, configs: Mapping[str, Config]) -> set[str]:
    """Those of a group's tasks whose MMLU subject is not in this copy, if any other's is."""
    subjects = {
        name: config["dataset_name"]
        for name, config in configs.items()
        if _layout_of(config) is MMLU
    }
    lacking = {name for name in subjects if not MMLU.find(path, subjects[name], "test")}
    if not lacking or len(lacking) == len(subjects):
        return set()
    logger.warning(
        "%s has %d of the %d subjects, and the score covers only those; it lacks %s",
        path,
        len(subjects) - len(lacking),
        len(subjects),
        _some(subjects[name] for name in lacking),
    )
    return lacking


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if ordered[3:] else "")


def _layout_of(config: Config) -> Layout:
    source = str(config.get("dataset_path"))
    if source not in LAYOUTS:
        raise FileError(
            f"--dataset-path reads copies of MMLU, GSM8K and GPQA, but {config['task']} uses "
            f"{source}; for other local data, name a task's YAML file that points to it"
        )
    return LAYOUTS[source]
