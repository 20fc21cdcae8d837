"""The rows of a CSV, JSON or Parquet file, with every cell of a CSV kept as text."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.config.files import looks_like_json, parse_records, placed_records, read_text
from tokenmill.errors import FileError

logger = logging.getLogger(__name__)

_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
# In order of preference. Workbooks are found only to be refused by name.
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".txt", *_WORKBOOKS)
_DELIMITERS = ",;\t|"
# What a spreadsheet leaves of a text that it took for a formula, such as "-x + 1".
_FORMULA_ERROR = re.compile(r"#(NAME\?|VALUE!|REF!|DIV/0!|NUM!|ERROR!)|Err:5\d\d")

_Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Row:
    where: str
    cells: Mapping[str, Any]  # by `_key`

    def get(self, column: str) -> Any:
        return self.cells.get(_key(column))

    def text(self, column: str) -> str:
        value = self.get(column)
        if value is None or not str(value).strip():
            raise self.fault(f"{column!r} is missing or empty")
        if isinstance(value, list | dict):
            raise self.fault(f"{column!r} must be text, not a {type(value).__name__}")
        if _FORMULA_ERROR.fullmatch(str(value).strip()):
            self.doubt(
                f"{column!r} is {value.strip()}, as a spreadsheet took it for a formula; "
                "if the original differs, import its columns as text and save it again"
            )
        return str(value)

    def doubt(self, reason: str) -> None:
        """For flaws that a publisher's own file may have, which must still run."""
        logger.warning("%s: %s", self.where, reason)

    def fault(self, reason: str) -> FileError:
        return FileError(f"{self.where}: {reason}")


def read_rows(path: Path, columns: Sequence[str], *, headless: bool = False) -> list[Row]:
    """A CSV needs a header with `columns`, or if `headless` may have just those, in order."""
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        raise FileError(f"{path} is a workbook; save it as CSV in UTF-8")
    if suffix == ".parquet":
        rows = [_row(*each) for each in placed_records(_read_parquet(path), path)]
    elif looks_like_json(path, text := read_text(path)):
        rows = [_row(*each) for each in parse_records(text, path)]
    else:
        rows = list(_csv_rows(path, text, columns, headless))
    if not rows:
        raise FileError(f"{path} has no questions")
    return rows


def _key(column: str) -> str:
    return re.sub(r"[\s_-]+", "", column).casefold()


def _row(where: str, record: dict[str, Any]) -> Row:
    cells = {_key(name): value for name, value in record.items()}
    if len(cells) < len(record):
        raise FileError(f"{where}: two keys differ only in case or spacing")
    return Row(where, cells)


def _read_parquet(path: Path) -> Any:
    import pyarrow.parquet  # comes with lm-eval

    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise FileError(f"cannot read {path} as Parquet: {error}") from None


def _csv_rows(path: Path, text: str, columns: Sequence[str], headless: bool) -> Iterator[Row]:
    text = re.sub(r'\A"?sep=."?.*', "", text)  # Excel's hint; its line end keeps the numbering
    if not text.strip():
        return
    delimiter, header_line, names = _find_columns(path, text, columns, headless)
    for number, cells in _lines(path, text, delimiter, strict=True):
        if number <= header_line or list(map(_key, cells)) == names:  # joined files repeat it
            continue
        where = f"{path}, line {number}"
        if len(cells) > len(names):
            raise FileError(
                f"{where}: {len(cells)} cells, but {len(names)} columns; "
                f"a cell with {delimiter!r} in it needs quotes"
            )
        if not header_line and len(cells) < len(names):
            raise FileError(
                f"{where}: {len(cells)} of the {len(names)} cells {', '.join(columns)}; "
                "if it is a title, delete it"
            )
        yield Row(where, dict(zip(names, cells, strict=False)))


def _find_columns(
    path: Path, text: str, columns: Sequence[str], headless: bool
) -> tuple[str, int, list[str]]:
    """-> the delimiter, the header's line (0 for none) and the columns' keys.

    Questions are full of commas and semicolons, so only the columns can tell the delimiter.
    """
    wanted = list(map(_key, columns))
    fitting = {}
    for delimiter in _DELIMITERS:
        lines = list(_lines(path, text, delimiter, strict=False))
        for number, cells in lines[:20]:  # a title may stand above the header
            names = list(map(_key, cells))
            if set(wanted) <= set(names):
                if repeated := [name for name in columns if names.count(_key(name)) > 1]:
                    raise FileError(f"{path}, line {number}: two columns are {repeated[0]!r}")
                return delimiter, number, names
        fitting[delimiter] = sum(len(cells) == len(wanted) for _, cells in lines)
    listed = ", ".join(columns)
    if not headless:
        raise FileError(f"{path}: found no header with the columns {listed}")
    if not any(fitting.values()):
        raise FileError(f"{path}: no row has the {len(wanted)} cells {listed}")
    return max(fitting, key=fitting.__getitem__), 0, wanted


def _lines(path: Path, text: str, delimiter: str, *, strict: bool) -> Iterator[_Line]:
    """Each row that is not empty, less the empty cells at its end, and the line it starts on."""
    # An option may really begin with a space, but not a column's name or an answer's letter.
    first = next((line for line in io.StringIO(text) if delimiter in line), "")
    padded = first.rpartition(delimiter)[2].startswith(" ") and first.count('"') % 2 == 0
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=padded, strict=strict
    )
    number = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise FileError(f"{path}, line {number}: not valid CSV ({error})") from None
