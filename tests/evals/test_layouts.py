import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.evals import copies as data
from tests.evals.copies import write_csv, write_jsonl
from tokenmill.errors import FileError
from tokenmill.evals.layouts import GPQA, GSM8K, MMLU

ROWS = data.MMLU["anatomy"]
RECORDS = [
    {"question": row[0], "subject": "anatomy", "choices": row[1:5], "answer": answer}
    for row, answer in zip(ROWS, (1, 0, 3), strict=True)
]
HEADER = ["Question", "A", "B", "C", "D", "Answer"]


@pytest.mark.parametrize(
    "rows, options",
    [
        (ROWS, {"lineterminator": "\n"}),
        (ROWS, {"encoding": "utf-8-sig", "delimiter": ";"}),
        (ROWS, {"encoding": "utf-16", "delimiter": "\t"}),
        (ROWS, {"quoting": csv.QUOTE_ALL, "lineterminator": "\r"}),
        ([["sep=|"], *ROWS], {"delimiter": "|"}),
        ([*([*row, "", ""] for row in ROWS), [""] * 8, []], {}),
        ([["Anatomy, 2024"], [], HEADER, ROWS[0], HEADER, *ROWS[1:]], {"delimiter": ";"}),
        ([["", *HEADER[::-1]], *([7, *row[::-1]] for row in ROWS)], {}),
        ([[*row[:5], f" {row[5].lower()} "] for row in ROWS], {}),
    ],
)
def test_mmlu_reads_alike_however_it_was_saved(rows, options, tmp_path):
    assert MMLU.read(write_csv(tmp_path / "a.csv", rows, **options), "anatomy") == RECORDS


@pytest.mark.parametrize(
    "line, first", [('q, a, "b, c", d, e, A', "a"), ('q, a,"b, c",d,e,A', " a")]
)
def test_spaces_are_dropped_only_where_they_pad_the_delimiter(line, first, tmp_path):
    (tmp_path / "a.csv").write_text(line)
    assert MMLU.read(tmp_path / "a.csv", "part")[0]["choices"] == [first, "b, c", "d", "e"]


def test_damaged_options_are_kept_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("q,#NAME?,,c,d,C")
    assert MMLU.read(tmp_path / "a.csv", "part")[0]["choices"] == ["#NAME?", "", "c", "d"]
    assert "line 1: 'A' is #NAME?, as a spreadsheet took it for a formula" in caplog.text
    assert "line 1: option B is empty" in caplog.text


def test_the_hubs_shards_are_read_in_order_and_must_all_be_there(tmp_path):
    (tmp_path / "anatomy").mkdir()
    shards = [tmp_path / "anatomy" / f"test-0000{number}-of-00002.parquet" for number in (0, 1)]
    for shard, records in zip(shards, (RECORDS[:2], RECORDS[2:]), strict=True):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), shard)

    found = MMLU.find(tmp_path, "anatomy", "test")
    assert [record for file in found for record in MMLU.read(file, "anatomy")] == RECORDS
    shards[0].unlink()
    with pytest.raises(FileError, match="expected 2 file"):
        MMLU.find(tmp_path, "anatomy", "test")


@pytest.mark.parametrize(
    "layout, part, split, name",
    [
        (MMLU, "anatomy", "validation", "data/val/anatomy_val.csv"),
        (GSM8K, "main", "train", "grade_school_math/data/train.jsonl"),
        (GSM8K, "main", "test", "Test.CSV"),
        (GPQA, "gpqa_diamond", "train", "dataset/gpqa_diamond.csv"),
    ],
)
def test_files_are_found_where_archives_put_them(layout, part, split, name, tmp_path):
    file = write_csv(tmp_path / name, [])
    file.with_stem(f"{file.stem}_socratic").touch()
    assert layout.find(tmp_path, part, split) == [file]


def test_gsm8k_reads_alike_from_jsonl_an_array_and_a_sheet(tmp_path):
    records = data.GSM8K["test"]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    rows = [["Question", "Answer"], *([each["question"], each["answer"] + " "] for each in records)]
    write_csv(tmp_path / "a.csv", rows, delimiter=";")
    write_jsonl(tmp_path / "a.jsonl", records)
    for name in ("a.json", "a.csv", "a.jsonl"):
        assert GSM8K.read(tmp_path / name, "main") == records


@pytest.mark.parametrize(
    "layout, name, content, message",
    [
        (MMLU, "a.csv", b'"q\nq",a,b,c,d,A\nq,a,b,c,d,E', "line 3: the answer must be A, B, C or"),
        (MMLU, "a.csv", b"q,a,b,c,d,1", "line 1: the answer must be"),
        (MMLU, "a.csv", b"q,a,b,c,d,A\nq,a,b,c,A", "line 2: 5 of the 6 cells"),
        (MMLU, "a.csv", b"Anatomy\nq,a,b,c,d,A", "line 1: .* if it is a title, delete it"),
        (MMLU, "a.csv", b"q,a,b,c,d,A\nq,1,5,b,c,d,A", "line 2: 7 cells, but 6 columns"),
        (MMLU, "a.csv", b'q,a,b,c,d,A\n"q,a,b,c,d,A\nq,a,b,c,d,A', "line 2: not valid CSV"),
        (MMLU, "a.csv", b"q,a,b,c,d,A\nna\xefve,a,b,c,d,A", "line 2: not valid UTF-8"),
        (MMLU, "a.csv", b"q,a,b,A", "no row has the 6 cells"),
        (MMLU, "a.csv", b"\n", "has no questions"),
        (MMLU, "a.xlsx", b"PK", "is a workbook; save it as CSV"),
        (MMLU, "a.parquet", b"version https://git-lfs", "as Parquet"),
        (MMLU, "a.jsonl", b'{"question": "q", "choices": ["a"], "answer": 0}', "1 choices"),
        (GSM8K, "a.jsonl", b'\n{"question": "q", "answer": 4}', "line 2: .* end in '#### '"),
        (GSM8K, "a.jsonl", b'{"question": "q"}', "'answer' is missing"),
        (GSM8K, "a.csv", b"question,answer,Answer\nq,#### 1,#### 2", "two columns are 'answer'"),
        (GPQA, "a.csv", b"Question,Correct Answer\nq,a", "no header with .* Incorrect Answer 3"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(layout, name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FileError, match=message):
        layout.read(tmp_path / name, "part")
