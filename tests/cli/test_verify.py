import re

import pytest

from tests.support.marks import slow
from tests.support.tiny_models import write_tiny_model
from tokenmill.layers import attention

SMALL = ("--device", "cpu", "--length", 12, "--kv-cache-memory-bytes", "4MiB")


def test_a_match_is_reported_on_the_users_text(tokenmill, tiny, tmp_path):
    (tmp_path / "own.txt").write_text("A short text, which is read more than once.")
    code, out, _ = tokenmill("verify", tiny, *SMALL, "--text", "own.txt")
    assert code == 0
    assert re.search(r"Text +own.txt", out)
    assert re.search(r"Cached decode +\d+( +\d\.\de-0[5-9]){3} +100.0% +ok", out)
    assert out.endswith("Match: the engine agrees with transformers.\n")


def test_a_mismatch_has_its_own_exit_code(tokenmill, monkeypatch, tmp_path):
    attend = attention.paged_attention
    monkeypatch.setattr(attention, "paged_attention", lambda q, *rest: attend(1.1 * q, *rest))
    folder = write_tiny_model(tmp_path / "windowed", "mistral", sliding_window=100)
    code, out, _ = tokenmill("verify", folder, *SMALL)
    assert code == 3
    assert re.search(r"Ragged prefill .* FAIL", out)
    assert "random token ids" in out and "sliding window of 100 tokens" in out
    assert "MISMATCH: first at position 1 " in out


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--load-format", "dummy"], "needs real weights"),
        (["--text", "absent.txt"], "absent.txt"),
        (["--text", "own.txt", "--skip-tokenizer-init"], "--text needs a tokenizer"),
        slow(["--max-model-len", 20], "context of 20 tokens is too short"),
    ],
)
def test_bad_input_names_its_cause(tokenmill, tiny, tmp_path, flags, cause):
    (tmp_path / "own.txt").write_text("Some text.")
    outcome = tokenmill("verify", tiny, *SMALL, *flags)
    assert outcome.code == 1
    assert cause in outcome.errors[0]
