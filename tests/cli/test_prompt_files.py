import json

import pytest

from tokenmill.cli.prompts import InputFormat, read_prompts
from tokenmill.config.sampling import SamplingParams
from tokenmill.errors import FileError

FLAGS = SamplingParams(max_tokens=7, temperature=0.5)
GOOD = '{"prompt": "Hello"}'


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, *lines, input_format=InputFormat.AUTO):
        (tmp_path / name).write_text("\r\n".join(lines), encoding="utf-8-sig", newline="")
        return read_prompts(str(tmp_path / name), input_format, FLAGS)

    return save_and_read


def test_text_lines_are_kept_as_written_and_blank_ones_take_no_index(read):
    prompts, _ = read("p.txt", "", "{name} is", " ", "  def f(): ")
    assert [(each.index, each.content) for each in prompts] == [
        (0, "{name} is"),
        (1, "  def f(): "),
    ]
    assert prompts[1].where.endswith("p.txt, line 4")


def test_jsonl_is_known_by_its_content_unless_told_otherwise(read):
    assert read("p.txt", GOOD)[0][0].content == "Hello"
    assert read("p.jsonl", GOOD, input_format=InputFormat.TEXT)[0][0].content == GOOD


@pytest.mark.parametrize(
    "fields, max_tokens",
    [
        ({"max_tokens": 12}, 12),
        ({"max_tokens": 12.0}, 12),
        ({"max_tokens": "12"}, 12),
        ({"max_tokens": None, "messages": None}, 7),
    ],
)
def test_a_lines_fields_beat_the_flags_as_exporters_write_them(read, fields, max_tokens):
    [prompt], _ = read("p.jsonl", json.dumps({"prompt": "Hi", "id": 0, "stop": "12", **fields}))
    assert prompt.id == 0
    assert prompt.params == SamplingParams(max_tokens=max_tokens, temperature=0.5, stop="12")


def test_a_data_sets_own_fields_get_one_warning(read, caplog):
    prompts, problems = read("p.jsonl", *['{"prompt": "Hi", "topic": "x", "answer": 4}'] * 3)
    assert (len(prompts), problems) == (3, [])
    assert caplog.messages == ["ignoring the input's fields ['answer', 'topic']"]


@pytest.mark.parametrize(
    "line, message",
    [
        ("{'prompt': 'Hi'}", "not valid JSON"),
        ('{"text": "Hi"}', "exactly one of prompt, prompt_token_ids, messages, but has ['text']"),
        ('{"prompt": "Hi", "prompt_token_ids": [1]}', "exactly one of"),
        ('{"prompt": ""}', "prompt must be a non-empty string"),
        ('{"prompt": ["a", "b"]}', "prompt must be a non-empty string"),
        ('{"messages": "Hi"}', "messages must be a non-empty list"),
        ('{"prompt": "Hi", "temperature": NaN}', "temperature must be a number"),
        ('{"prompt": "Hi", "max_new_tokens": 5}', "did you mean 'max_tokens'"),
    ],
)
def test_a_bad_line_is_named_and_the_others_keep_their_index(read, line, message):
    prompts, problems = read("p.jsonl", line, GOOD, "", line, GOOD)
    assert [prompt.index for prompt in prompts] == [1, 3]
    assert len(problems) == 2
    assert "p.jsonl, line 4: " in problems[1]
    assert message in problems[1]


@pytest.mark.parametrize(
    "name, lines, message",
    [
        ("p.txt", ["", " "], "holds no prompts"),
        ("p.CSV", ["id,prompt", "1,Hi"], "looks like a table"),
        ("p.txt", ["[", GOOD + ",", GOOD, "]"], "line 1: found a JSON array"),
        ("p.jsonl", ['{"text": "a"}', '{"text": "b"}'], "line 1: needs exactly one of"),
    ],
)
def test_a_file_of_another_form_is_refused_whole(read, name, lines, message):
    with pytest.raises(FileError, match=message):
        read(name, *lines)
