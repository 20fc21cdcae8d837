"""Local copies of MMLU, GSM8K and GPQA, read into the records that the Hub's copies hold."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.errors import FileError
from tokenmill.evals.tables import SUFFIXES, Row, read_rows

Record = dict[str, Any]

LETTERS = ("A", "B", "C", "D")
GPQA_ANSWERS = ("Correct Answer", *(f"Incorrect Answer {number}" for number in (1, 2, 3)))
_SHARD = re.compile(r"-\d{5}-of-(\d{5})$")


@dataclass(frozen=True)
class Layout:
    read: Callable[[Path, str], list[Record]]  # a file, and the part of the data set that it has
    stems: tuple[str, ...]  # where a split's file may be, less its suffix; the usual place first
    roots: tuple[str, ...] = ()  # the folders that the publisher's archive puts around them

    def places(self, part: str, split: str) -> list[str]:
        short = {"validation": "val"}.get(split, split)
        return [stem.format(part=part, split=split, short=short) for stem in self.stems]

    def find(self, folder: Path, part: str, split: str) -> list[Path]:
        """A split's file, or its shards. Empty if there is none."""
        for root in ("", *self.roots):
            for place in self.places(part, split):
                if files := _files_at(folder / root / place):
                    return files
        return []


def _files_at(stem: Path) -> list[Path]:
    named = [
        file
        for file in sorted(stem.parent.glob("*"))
        if _SHARD.sub("", file.stem).casefold() == stem.name.casefold()
    ]
    for suffix in SUFFIXES:
        if files := [file for file in named if file.suffix.lower() == suffix]:
            shard = _SHARD.search(files[0].stem)
            if len(files) != (expected := int(shard[1]) if shard else 1):
                raise FileError(f"{stem}*{suffix}: expected {expected} file(s), not {len(files)}")
            return files
    return []


def _read_mmlu(path: Path, subject: str) -> list[Record]:
    rows = read_rows(path, ("question", *LETTERS, "answer"), headless=True)
    return [
        {
            "question": row.text("question"),
            "subject": subject,
            "choices": _mmlu_choices(row),
            "answer": _mmlu_answer(row),
        }
        for row in rows
    ]


def _mmlu_choices(row: Row) -> list[str]:
    if not isinstance(choices := row.get("choices"), list):
        return [_mmlu_option(row, letter) for letter in LETTERS]
    if len(choices) != len(LETTERS):
        raise row.fault(f"{len(choices)} choices, but MMLU has {len(LETTERS)}")
    return [str(choice) for choice in choices]


def _mmlu_option(row: Row, letter: str) -> str:
    if row.get(letter) == "":
        row.doubt(f"option {letter} is empty")
        return ""
    return row.text(letter)


def _mmlu_answer(row: Row) -> int:
    answer = row.text("answer").strip().upper()
    if answer in LETTERS:
        return LETTERS.index(answer)
    # Only the Hub's records count from 0. Beside lettered columns, a number might count from 1.
    if isinstance(row.get("choices"), list) and answer in ("0", "1", "2", "3"):
        return int(answer)
    raise row.fault(f"the answer must be A, B, C or D, not {row.text('answer')[:40]!r}")


def _read_gsm8k(path: Path, _: str) -> list[Record]:
    records = []
    for row in read_rows(path, ("question", "answer")):
        # Answers are compared as text, so a stray space would make the right one wrong.
        question, answer = row.text("question"), row.text("answer").strip()
        if not re.search(r"#### -?\$?[\d.,]+\Z", answer):
            raise row.fault(f"the answer must end in '#### ' and a number, not {answer[-40:]!r}")
        records.append({"question": question, "answer": answer})
    return records


def _read_gpqa(path: Path, _: str) -> list[Record]:
    columns = ("Question", *GPQA_ANSWERS)
    return [{name: row.text(name) for name in columns} for row in read_rows(path, columns)]


MMLU = Layout(_read_mmlu, ("{short}/{part}_{short}", "{part}/{split}", "{part}_{short}"), ("data",))
GSM8K = Layout(_read_gsm8k, ("{split}", "{part}/{split}"), ("data", "grade_school_math/data"))
GPQA = Layout(_read_gpqa, ("{part}",), ("dataset",))

# By the names under which lm-eval's tasks ask the Hub for them.
LAYOUTS: Mapping[str, Layout] = {
    "cais/mmlu": MMLU,
    "hails/mmlu_no_train": MMLU,
    "openai/gsm8k": GSM8K,
    "gsm8k": GSM8K,
    "Idavidrein/gpqa": GPQA,
}
