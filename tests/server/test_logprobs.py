import math

import pytest

from tests.support.tiny_tokenizers import write_byte_level, write_sentencepiece
from tokenmill import Logprob
from tokenmill.server.logprobs import LogprobWriter, for_prompt
from tokenmill.text.decoding import TokenBytes
from tokenmill.text.tokenizer import Tokenizer


@pytest.mark.parametrize("write", [write_byte_level, write_sentencepiece])
def test_the_bytes_of_tokens_join_up_to_the_text(tmp_path, write):
    """A10"""
    tokenizer = Tokenizer(write(tmp_path), trust_remote_code=False)
    text = " the cat\u00ad\ufffd\x7f é猫🙂\n"
    token_bytes = TokenBytes(tokenizer)
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(token_bytes[token] for token in ids) == text.encode()
    assert token_bytes[tokenizer.size + 5] == b""


@pytest.mark.parametrize("value", [-math.inf, math.nan, -1e30])
def test_what_json_cannot_hold_is_floored(value):
    """A10"""
    entry = {7: Logprob(value, 2, "a"), 8: Logprob(0.0, 1, "b")}
    writer = LogprobWriter(None, 2, as_ids=True)
    (chat,) = writer.for_chat([7], [entry])["content"]
    assert chat["logprob"] == -9999
    assert [each["logprob"] for each in chat["top_logprobs"]] == [0, -9999]
    completion = writer.for_completion([7], [entry], [0])
    assert completion["token_logprobs"] == [-9999]
    assert completion["top_logprobs"] == [{"token_id:8": 0, "token_id:7": -9999}]
    assert for_prompt([None, entry], 2)[1][7]["logprob"] == -9999
