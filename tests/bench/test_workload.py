import pytest

from tokenmill.bench.dataset import read_dataset
from tokenmill.bench.workload import random_requests
from tokenmill.errors import FileError

DATASET = (
    '{"task_id": 0, "input_ids": [5, 6, 7], "output_tokens": 4}\n'
    '{"task_id": 1, "prompt": "Grüße, 世界", "output_tokens": 2}\n'
    '{"task_id": 2, "logits": [9], "output_tokens": 1}\n'
    '{"task_id": 3, "prompt": "ids win", "input_ids": [1, 2], "output_tokens": 3.0}\n'
    '{"prompt": "no ids", "input_ids": null, "output_tokens": 8}\n'
)
EXPECTED = [([5, 6, 7], 4), ("Grüße, 世界", 2), ([9], 1), ([1, 2], 3), ("no ids", 8)]


def read(tmp_path, data, limit=None):
    path = tmp_path / "data.jsonl"
    path.write_bytes(data)
    return [(request.prompt, request.output_len) for request in read_dataset(path, limit)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\n \n\n"])
def test_a_dataset_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    assert read(tmp_path, DATASET.replace("\n", line_end).encode(encoding)) == EXPECTED


def test_a_limit_takes_the_first_requests_and_warns_if_there_are_too_few(tmp_path, caplog):
    assert read(tmp_path, DATASET.encode(), limit=2) == EXPECTED[:2]
    assert not caplog.text
    assert read(tmp_path, DATASET.encode(), limit=9) == EXPECTED
    assert "only 5 of the 9" in caplog.text


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"input_ids": [1], ', "not valid JSON"),
        ("[1, 2]", "must hold one"),
        ('{"input_ids": [1]}', "output_tokens.*missing"),
        ('{"input_ids": [1], "output_tokens": 0}', "output_tokens must be"),
        ('{"input_ids": [1], "output_tokens": 1.5}', "output_tokens must be"),
        ('{"input_ids": [1], "output_tokens": true}', "output_tokens must be"),
        ('{"input_ids": [], "output_tokens": 1}', "one or more token ids"),
        ('{"input_ids": "1 2", "output_tokens": 1}', "one or more token ids"),
        ('{"input_ids": [1, -2], "output_tokens": 1}', "each of input_ids.*-2"),
        ('{"input_ids": [[1]], "output_tokens": 1}', "each of input_ids"),
        ('{"prompt": "", "output_tokens": 1}', "not empty"),
        ('{"text": "hello", "output_tokens": 1}', "input_ids.*or.*prompt"),
        ('{"prompt": "a", "media_paths": ["a.png"], "output_tokens": 1}', "media_paths"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(FileError, match=f"data.jsonl, line 7: .*{cause}"):
        read(tmp_path, f"{DATASET}\n{line}\n".encode())


def test_an_empty_dataset_is_refused(tmp_path):
    with pytest.raises(FileError, match="holds no requests"):
        read(tmp_path, b"\n")


def test_random_prompts_repeat_with_the_seed_and_share_no_prefix():
    lengths = [(1 + index % 7, 3) for index in range(50)]
    requests = random_requests(lengths, vocab_size=50, seed=1)

    assert [(len(request.prompt), request.output_len) for request in requests] == lengths
    assert sorted(request.prompt[0] for request in requests) == list(range(50))
    assert all(0 <= token < 50 for request in requests for token in request.prompt)
    assert requests == random_requests(lengths, 50, seed=1) != random_requests(lengths, 50, seed=2)
