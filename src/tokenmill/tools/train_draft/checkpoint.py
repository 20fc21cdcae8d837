"""The folder that a run resumes from. Each file in it is replaced in one step."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file as save_arrays

from tokenmill.config import files
from tokenmill.errors import FileError, SettingsError
from tokenmill.tools.train_draft.examples import Ids

if TYPE_CHECKING:
    from torch import Tensor

FORMAT, VERSION = "tokenmill-draft-checkpoint", 1

_RUN, _STATE, _ANSWERS = "run.json", "state.safetensors", "answers-{}.safetensors"
_PARTIAL = ".partial-{}"
_START_AGAIN = "start again with --overwrite in place of --resume"
_DIGESTS = {"model": "another model", "data": "other data"}


class Checkpoint:
    """Making one checks that its folder may be used, and changes nothing."""

    def __init__(self, out: Path, *, resume: bool, overwrite: bool) -> None:
        self.folder = folder = out.with_name(f"{out.name}.checkpoint")
        self._saved_run: dict[str, Any] | None = None
        self.started = datetime.now().astimezone()
        with self._reporting_failure():
            is_empty = folder.is_dir() and {*folder.iterdir()} <= {*self._partial_files()}
            if is_empty or not os.path.lexists(folder):
                return
            path = folder / _RUN
            run = files.parse_json(files.read_text(path), str(path)) if self.exists else None
        if not isinstance(run, dict) or run.get("format") != FORMAT:
            raise FileError(f"{folder} is needed for checkpoints, but holds something else")
        if resume:
            if run.get("version") != VERSION:
                raise FileError(
                    f"{folder} has version {run.get('version')} of the checkpoint format, "
                    f"and this tokenmill reads version {VERSION}"
                )
            self._saved_run = run
            with suppress(KeyError, TypeError, ValueError):  # the data's digest tells if it matters
                self.started = datetime.fromisoformat(run["started"])
        elif not overwrite:
            raise FileError(
                f"{folder} holds an unfinished run; --resume continues it, "
                "and --overwrite starts again"
            )

    @property
    def exists(self) -> bool:
        return (self.folder / _RUN).is_file()

    @property
    def state_bytes(self) -> int:
        path = self.folder / _STATE
        return path.stat().st_size if path.is_file() else 0

    def check_options(self, data: Mapping[str, Any], training: Mapping[str, Any]) -> None:
        """Those of training may change until it has begun, so that the answers are not lost."""
        if self._saved_run is not None:
            self._check_same(self._saved_run, data)
            if (self.folder / _STATE).exists():
                with self._opening(_STATE, "np") as file:
                    saved = json.loads(file.metadata()["options"])
                self._check_same(saved, training, f"delete its {_STATE} to train afresh")

    def begin(self, run: Mapping[str, Any]) -> None:
        """`run` has all that decides the examples: options, and digests of the model and data."""
        if self._saved_run is not None:
            self._check_same(self._saved_run, run)
            with self._reporting_failure():
                for path in self._partial_files():
                    path.unlink()
            return
        self.remove()
        header = {"format": FORMAT, "version": VERSION, "started": self.started.isoformat()}
        text = json.dumps({**header, **run}, indent=2) + "\n"
        self._replace(_RUN, lambda path: path.write_text(text))

    def read_answers(self) -> list[Ids]:
        answers: list[Ids] = []
        while (self.folder / (name := _ANSWERS.format(len(answers)))).exists():
            with self._opening(name, "np") as file:
                answers += np.split(file.get_tensor("ids"), file.get_tensor("ends")[:-1])
        return answers

    def save_answers(self, start: int, answers: list[list[int]]) -> list[Ids]:
        arrays = [np.array(answer, np.int32) for answer in answers]
        tensors = {"ids": np.concatenate(arrays), "ends": np.cumsum(list(map(len, arrays)))}
        self._replace(_ANSWERS.format(start), lambda path: save_arrays(tensors, path))
        return arrays

    def read_state(self) -> "dict[str, Tensor] | None":
        if not (self.folder / _STATE).exists():
            return None
        with self._opening(_STATE, "pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}

    def save_state(self, state: "dict[str, Tensor]", options: Mapping[str, Any]) -> None:
        from safetensors.torch import save_file  # imports torch

        self._replace(_STATE, lambda path: save_file(state, path, {"options": json.dumps(options)}))

    def remove(self) -> None:
        """Whatever else a user has put there stays."""
        with self._reporting_failure():
            answers = self.folder.glob(_ANSWERS.format("*"))
            for path in (
                self.folder / _STATE,
                *answers,
                *self._partial_files(),
                self.folder / _RUN,
            ):
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()

    def _check_same(
        self, saved: Mapping[str, Any], given: Mapping[str, Any], way_out: str = _START_AGAIN
    ) -> None:
        for key, value in given.items():
            if saved.get(key) != value:
                was = _DIGESTS.get(key) or _as_flag(key, saved.get(key))
                raise SettingsError(
                    f"cannot resume: the run in {self.folder} was started with {was}; "
                    f"repeat its command, or {way_out}"
                )

    def _partial_files(self) -> list[Path]:
        """safetensors writes through a temporary file of its own."""
        return [*self.folder.glob(_PARTIAL.format("*")), *self.folder.glob(".tmp*")]

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        partial = self.folder / _PARTIAL.format(os.getpid())
        with self._reporting_failure():
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                write(partial)
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())  # or a power cut could keep the name and lose the data
                partial.replace(self.folder / name)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _opening(self, name: str, framework: str) -> Iterator[Any]:
        try:
            with safe_open(self.folder / name, framework) as file:
                yield file
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise FileError(
                f"cannot read {self.folder / name}: {error}; delete it to redo its part of the run"
            ) from None

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            reason = getattr(error, "strerror", None) or error
            raise FileError(f"cannot write {self.folder}: {reason}") from None


def _as_flag(key: str, value: object) -> str:
    flag = f"--{key.replace('_', '-')}"
    if value is None or value is False:
        return f"no {flag}"
    return flag if value is True else f"{flag} {value}"
