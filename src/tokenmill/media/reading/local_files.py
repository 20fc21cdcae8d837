"""Opening files: any that the program names, and for a file: URL, those in the allowed folder."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from urllib.parse import unquote

from tokenmill.errors import RequestError
from tokenmill.media.reading.rules import MediaRules

# `?` and `#` count as part of the name, since most such URLs are "file://" + path.
_FILE_URL = re.compile(r"file:(?://(?:localhost)?|(?!//))(/.*)", re.IGNORECASE | re.DOTALL)
_LONGEST_URL = 16384


@contextmanager
def open_path(path: Path, rules: MediaRules) -> Iterator[BufferedReader]:
    with _explained(), path.open("rb") as file:
        rules.check_bytes(os.fstat(file.fileno()).st_size)
        yield file


@contextmanager
def open_file_url(url: str, rules: MediaRules) -> Iterator[BufferedReader]:
    if rules.folder is None:
        raise RequestError("file: URLs are not read unless allowed_local_media_path is set")
    names = _names_within(rules.folder, url)
    with _explained(), os.fdopen(_open_beneath(rules.folder, names), "rb") as file:
        status = os.fstat(file.fileno())
        _check_regular(status)
        rules.check_bytes(status.st_size)
        yield file


def _names_within(folder: Path, url: str) -> tuple[str, ...]:
    """Whatever is outside gets one message, so that none tells what exists there."""
    if len(url) > _LONGEST_URL or not (match := _FILE_URL.fullmatch(url)):
        raise RequestError("a file: URL takes an absolute path, as in file:///data/cat.jpg")
    try:
        path = Path(os.path.realpath(unquote(match[1], errors="surrogateescape")))
        return path.relative_to(folder).parts or (".",)
    except (OSError, ValueError):
        raise RequestError("the file is not under allowed_local_media_path") from None


def _open_beneath(folder: Path, names: tuple[str, ...]) -> int:
    """Follows no link, as one that is there now was made after the path was checked."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with ExitStack() as folders:
        parent = None
        for name in (str(folder), *names[:-1]):
            parent = os.open(name, flags | os.O_DIRECTORY, dir_fd=parent)
            folders.callback(os.close, parent)
        # Merely opening a device can have effects.
        _check_regular(os.stat(names[-1], dir_fd=parent, follow_symlinks=False))
        return os.open(names[-1], flags, dir_fd=parent)


def _check_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise RequestError("it is not a regular file")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"the file cannot be read: {cause}") from None
