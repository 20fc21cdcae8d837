"""Finding a task by its name or its file."""

import difflib
import functools
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.tasks import TaskManager
from lm_eval.tasks.manager import Entry, Kind, TaskIndex, load_yaml

from tokenmill.errors import FileError, SettingsError
from tokenmill.evals import gpqa

Index = dict[str, Entry]

# Indexing all of lm-eval's tasks reads over ten thousand files, so these folders are tried first.
_LIKELY_FOLDERS = ("mmlu/default", "gsm8k", "gpqa", "mmlu")


def find_task(name: str, seed: int) -> tuple[Entry, Index]:
    """A task, group or tag, and an index with its members, which the caller may change."""
    if name == gpqa.NAME:
        entry = TaskIndex.entry_from_config(gpqa.task_config(seed))
        return entry, {name: entry}
    if Path(name).suffix.lower() in (".yaml", ".yml"):
        return _from_file(Path(name))
    family = name.partition("_")[0]
    for folder in (*(each for each in _LIKELY_FOLDERS if each.startswith(family)), ""):
        if name in _index(folder):
            index = deepcopy(_index(folder))
            return index[name], index
    nearest = difflib.get_close_matches(name, [gpqa.NAME, *_index("")], n=3)
    advice = f"did you mean {' or '.join(nearest)}?" if nearest else "`lm-eval ls tasks` lists them"
    raise SettingsError(f"there is no task {name!r}; {advice}")


def leaves(member: Any, index: Index) -> Iterator[str]:
    """The names of the indexed tasks under a name, or under an item of a group's list."""
    if isinstance(member, list):
        for each in member:
            yield from leaves(each, index)
    elif isinstance(member, dict):
        yield from leaves(member.get("task") or member.get("group"), index)
    elif entry := index.get(member):
        if entry.kind is Kind.TAG:
            yield from sorted(entry.tags)
        elif entry.kind is Kind.GROUP:
            yield from leaves(entry.cfg.get("task"), index)
        else:
            yield member


@functools.cache
def _index(folder: str) -> Index:
    root = Path(lm_eval.tasks.__file__).parent
    return dict(TaskManager(include_path=root / folder, include_defaults=False).task_index)


def _from_file(path: Path) -> tuple[Entry, Index]:
    if not path.is_file():
        raise FileError(f"cannot read {path}: no such file")
    try:
        config = load_yaml(path, resolve_func=False)
        entry = TaskIndex.entry_from_config(config)
    except Exception as error:  # YAML's own, or lm-eval's
        raise FileError(f"{path} is not a task: {' '.join(str(error).split())}") from None
    if entry is None:
        raise FileError(f"{path} is not a task: it needs the key 'task' or 'group'")
    entry.yaml_path = path.resolve()
    index: Index = {}
    if entry.kind is Kind.GROUP:  # its members are lm-eval's, or lie beside it
        beside = TaskManager(include_path=path.parent, include_defaults=False).task_index
        index = deepcopy(_index("")) | beside
    return entry, index | {entry.name: entry}
