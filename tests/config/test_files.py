from pathlib import Path

import pytest

from tokenmill.config.files import expand_home, parse_jsonl, placed_lines, read_text
from tokenmill.config.yaml_file import read_yaml
from tokenmill.errors import FileError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read_lines(path):
    return list(placed_lines(read_text(path), "f"))


def read_jsonl(path):
    return list(parse_jsonl(read_text(path), path))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_files_read_alike_however_they_were_saved(saved, encoding, end):
    def save(*lines):
        return saved(end.join(lines).encode(encoding))

    lines = read_lines(save("", "Café 東京 🙂", " \t", "  indented ", ""))
    assert lines == [("f, line 2", "Café 東京 🙂"), ("f, line 4", "  indented ")]
    path = save('{"a": "x\u2028y"}', "", '{"b": 2}')
    assert read_jsonl(path) == [
        (f"{path}, line 1", {"a": "x\u2028y"}),
        (f"{path}, line 3", {"b": 2}),
    ]
    assert read_yaml(save("a: é", "", "b:", "  c: 2")) == {"a": "é", "b": {"c": 2}}


def test_files_joined_with_their_byte_order_marks_read_as_one(saved):
    path = saved("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig"))
    assert read_lines(path) == [("f, line 1", "a"), ("f, line 2", "b")]


@pytest.mark.parametrize(
    "content, message",
    [
        ('{}\r\n{"a": "é"}'.encode("cp1252"), "line 2: not valid UTF-8 .*save the file as UTF-8"),
        (b'{"a": 1}\n{"a": 2}\n\0\0\0\0', "line 3: not text"),
        ('{}\n\n{"a": 1,}', "line 3: not valid JSON at column"),
        ("{}\n1", "line 2: each line must hold one JSON object"),
        ('[\n  {"a": 1}\n]', "line 1: found a JSON array"),
        ('{"a": 1, "a": 2}', "line 1: the key 'a' is given twice"),
        pytest.param('{"a":' * 100_000, "line 1", id="deep"),
    ],
)
def test_bad_jsonl_is_reported_with_its_line(saved, content, message):
    path = saved(content)
    with pytest.raises(FileError, match=message) as caught:
        read_jsonl(path)
    assert str(caught.value).startswith(str(path))


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert expand_home("~/model") == expand_home(Path("~/model")) == tmp_path / "model"


@pytest.mark.parametrize("name", ["~no-such-user/model", "~a\0b/model", "./~/model"])
def test_a_tilde_that_names_no_home_stays(name):
    assert expand_home(name) == Path(name)


def test_a_missing_file_or_a_folder_is_a_file_error(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(FileError, match="cannot read"):
            read_lines(path)


@pytest.mark.parametrize(
    "content, meant",
    [
        ("# nothing set\n", {}),
        ("---\na: 1\n---\n", {"a": 1}),
        ("a: 1e6\nb: 010\nc: 0x10\nd: 1_000", {"a": 1e6, "b": 10, "c": 16, "d": 1000}),
        ("a: &x {b: 1, c: 1}\nd: {<<: *x, b: 2}", {"a": {"b": 1, "c": 1}, "d": {"b": 2, "c": 1}}),
    ],
)
def test_yaml_reads_as_it_was_meant(saved, content, meant):
    assert read_yaml(saved(content)) == meant


@pytest.mark.parametrize(
    "content, message",
    [
        ("a: 1\nb: 2\na: 3", "line 3: .*'a' is given twice"),
        ("a: 1\n b: 2", "line 2: not valid YAML"),
        ("a: !!python/name:os.getcwd", "line 1: not valid YAML"),
        ("a:\n\tb: 2", "line 2 has a tab"),
        ("a:\xa01\nb: 2", "line 1 has a no-break space"),
        ("a: 2026-13-45", "not valid YAML"),
        ("a=1", "must hold one mapping"),
        ("a: 1\n---\nb: 2", "must hold one mapping"),
    ],
)
def test_bad_yaml_is_explained(saved, content, message):
    with pytest.raises(FileError, match=message):
        read_yaml(saved(content))
