"""Calibration and quality texts, as people save them."""

import json
import sys
import tracemalloc

import pytest

from tests.support.tiny_tokenizers import BOS, write_sentencepiece
from tokenmill.errors import FileError, ModelError
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.tools import corpus
from tokenmill.tools.corpus import Corpus

CHAT = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "world"}]
RECORDS = [{"text": "the cät", "id": 1}, {"text": None, "prompt": "sat 🐈"}, {"messages": CHAT}]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = write_sentencepiece(tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder, trust_remote_code=False)


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def contents(path):
    return [document.content for document in Corpus.read(path).documents]


def sequences(text, tokenizer, **options):
    options = {"vocab_size": 384, "length": 64, "most_tokens": 1000} | options
    return text.sample(tokenizer, **options).sequences


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_encoding_and_line_end_gives_the_same_text(tmp_path, encoding, line_end):
    path = tmp_path / "text"
    path.write_text("\nthe cät\n\nsat 🐈\n\n", encoding, newline=line_end)
    assert contents(path) == ["the cät\n\nsat 🐈"]
    padded = "\n" + jsonl([*RECORDS, {"text": " \n"}, {"text": ""}]).replace("\n", "\n \n")
    path.write_text(padded, encoding, newline=line_end)
    assert contents(path) == ["the cät", "sat 🐈", CHAT]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_long_file_may_be_cut_at_any_byte(tmp_path, monkeypatch, encoding):
    path = tmp_path / "text"
    for most in range(120, 160):
        monkeypatch.setattr(corpus, "MOST_BYTES", most)
        path.write_text("a 🐈 ä " * 99, encoding)
        assert ("a 🐈 ä " * 99).startswith(*contents(path)) and len(*contents(path)) > 30
        path.write_text(jsonl([{"text": "🐈🐈"}] * 99), encoding)
        assert set(contents(path)) == {"🐈🐈"}


def test_a_huge_file_is_not_read_whole(tmp_path):
    with (path := tmp_path / "huge.txt").open("w") as file:
        file.write("the cat sat\n" * 400_000)
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        Corpus.read(path)
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "holds no text"),
        (b"\xef\xbb\xbf \r\n", "holds no text"),
        (b'{"text": ""}\n{"text": null}\n', "holds no text"),
        (b"one\ncaf\xe9\n", "line 2: not valid UTF-8"),
        (b"PAR1\0\0\0\x01x", "not text"),
        (b'{"text": "a"}\n\n{"body": "b"}\n', "line 3: needs one of messages, text, prompt"),
        (b'{"text": "a"}\n{"text": "b\n', "line 2: not valid JSON"),
        (b'{"text": 0}\n', "line 1: text must be a string"),
        (b'{"messages": "hi"}\n', "line 1: messages must be a list"),
        (b'{"messages": [{"from": "human"}]}\n', "line 1: message 0 must be a mapping"),
        (b'{"text": "\\ud83d"}\n', "line 1: .* lone surrogate"),
        (b'[{"text": "a"}]\n', "found a JSON array"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, tokenizer, content, message):
    (path := tmp_path / "text").write_bytes(content)
    with pytest.raises(FileError, match=message):
        sequences(Corpus.read(path), tokenizer)


def test_each_record_is_a_sequence_and_a_chat_takes_the_template(tmp_path, tokenizer):
    (path := tmp_path / "text").write_text(jsonl(RECORDS * 2), "utf-8")
    found = sequences(Corpus.read(path), tokenizer)
    assert [tokenizer.decode(each, skip_special_tokens=False) for each in found] == [
        "<s> the cät",
        "<s> sat 🐈",
        "<s>user: hello\nassistant: world\n",
    ]


def test_a_long_text_is_cut_capped_and_kept_apart(tmp_path, tokenizer):
    (path := tmp_path / "text").write_text(" ".join(map(str, range(100))))
    text, ids = Corpus.read(path), tokenizer.encode(path.read_text())
    first = sequences(text, tokenizer, length=11, most_tokens=30)
    assert first == [(BOS, *ids[1:11]), (BOS, *ids[11:21])]
    rest = sequences(text, tokenizer, length=11, without=first)
    assert [token for each in rest for token in each[1:]] == ids[21:]
    with pytest.raises(FileError, match="too little text besides what calibration uses"):
        sequences(text, tokenizer, length=11, without=first + rest)
    with pytest.raises(ModelError, match="the model has only 200 tokens"):
        sequences(text, tokenizer, vocab_size=200)


def test_the_default_texts_share_no_paragraph():
    first, second = (Corpus.python_reference(half).documents[0].content for half in (0, 1))
    assert min(len(first), len(second)) > 100_000
    assert not set(first.split("\n\n")) & set(second.split("\n\n"))


def test_a_python_without_its_documentation_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydoc_data.topics", None)
    with pytest.raises(FileError, match="lacks pydoc_data"):
        Corpus.python_reference(0)
