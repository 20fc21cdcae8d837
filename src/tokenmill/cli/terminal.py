"""What commands show a person. Answers go to stdout; all else goes to stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.errors import FileError

# Control characters would let a file's or a model's text drive the terminal.
_VISIBLE = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}


@contextmanager
def reporting_write_failure(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has seen enough; that needs no message
    except OSError as error:
        raise FileError(f"cannot write {name}: {error.strerror}") from None


def show(text: str) -> None:
    """Write an answer's text at once: exactly to a pipe or file, defused to a terminal."""
    if sys.stdout.isatty():
        text = text.replace("\r", "").translate(_VISIBLE)
    with reporting_write_failure("standard output"):
        sys.stdout.write(text)
        sys.stdout.flush()


def tell(message: str) -> None:
    print(message.translate(_VISIBLE), file=sys.stderr, flush=True)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            tell(level + self.format(record))
        except Exception:
            self.handleError(record)


_HANDLER = _StderrHandler()


def set_up_logging(*, verbose: bool) -> None:
    show_log_of("tokenmill", logging.INFO if verbose else logging.WARNING)


def show_log_of(name: str, level: int) -> None:
    logger = logging.getLogger(name)
    logger.addHandler(_HANDLER)
    logger.setLevel(level)
