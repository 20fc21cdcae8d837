"""The output folder: whole or absent, and never in the place of something that is needed."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.checkpoint.json_files import read_json
from tokenmill.config.files import expand_home
from tokenmill.errors import FileError, ModelError

_MODEL_SUBFOLDERS = {"additional_chat_templates", ".cache"}


class Destination:
    """Making one checks that it can be written. A link is followed, and stays a link."""

    def __init__(self, path: Path, inputs: Iterable[Path], *, overwrite: bool) -> None:
        self._name = path
        self._overwrite = overwrite
        self.path = Path(os.path.realpath(expand_home(path)))
        self.protect(inputs)
        with self._reporting_failure():
            self._check_replaceable()
            self._make_workspace().rmdir()

    def protect(self, inputs: Iterable[Path]) -> None:
        """Refuse to replace any of `inputs`, by whatever name or link they are reached."""
        with self._reporting_failure():
            for path in filter(os.path.exists, inputs) if self.path.exists() else ():
                # A link may lead into the destination, or lie in it and lead out.
                places = path.resolve(), *path.resolve().parents, path.parent
                if any(map(self.path.samefile, places)):
                    raise FileError(f"writing {self._name} would destroy {path}; name a new folder")

    def check_room(self, size: int) -> None:
        with self._reporting_failure():
            free = shutil.disk_usage(self._nearest_parent()).free
        if free < size:
            raise FileError(
                f"cannot write {self._name}: it needs {size / 1e6:,.0f} MB, "
                f"and its disk has {free / 1e6:,.0f} MB free"
            )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A folder to fill, which takes the destination's place if the block ends well."""
        with self._reporting_failure():
            workspace = self._make_workspace()
            new, old = workspace / "new", workspace / "old"
            try:
                new.mkdir()
                yield new
                _flush(new)
                self._check_replaceable()  # hours may have passed
                self.path.parent.mkdir(parents=True, exist_ok=True)
                if self.path.exists():
                    self.path.rename(old)
                new.rename(self.path)
            finally:
                if old.exists() and new.exists():
                    old.rename(self.path)
                shutil.rmtree(workspace, ignore_errors=True)

    def _check_replaceable(self) -> None:
        path, name = self.path, self._name
        try:
            entries = sorted(path.iterdir())
        except FileNotFoundError:
            return
        except NotADirectoryError:
            raise FileError(f"cannot write {name}: it is a file, or lies below one") from None
        if os.path.ismount(path) or path.samefile("."):
            kind = "a mount point" if os.path.ismount(path) else "the current folder"
            raise FileError(f"{name} is {kind}, which cannot be replaced; name a folder inside it")
        if not os.access(path, os.W_OK):
            raise FileError(f"cannot write {name}: it is read-only")
        if not entries:
            return
        if not _is_model(path):
            raise FileError(f"{name} is not empty, and is not a model; name a new folder")
        for entry in entries:
            if entry.is_dir() and entry.name not in _MODEL_SUBFOLDERS:
                raise FileError(f"{name} holds {entry.name}/ besides a model; name a new folder")
        if not self._overwrite:
            raise FileError(f"{name} already holds a model; --overwrite replaces it")

    def _nearest_parent(self) -> Path:
        return next(parent for parent in self.path.parents if parent.exists())

    def _make_workspace(self) -> Path:
        """On the destination's disk, so that moving into place is one step."""
        prefix = f"{self.path.name[:50]}.partial-"
        return Path(tempfile.mkdtemp(prefix=prefix, dir=self._nearest_parent()))

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(f"cannot write {self._name}: {error.strerror or error}") from error


def _is_model(folder: Path) -> bool:
    try:
        has_config = "model_type" in read_json(folder / "config.json")
    except ModelError:
        return False
    return has_config and any(folder.glob("*.safetensors"))


def _flush(folder: Path) -> None:
    """Or a power cut could keep the rename and lose the data. Some disks report full only now."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
