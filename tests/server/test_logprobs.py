import json
import math

import msgspec
import numpy as np
import pytest

from tests.support.tiny_tokenizers import write_byte_level, write_sentencepiece
from tokenmill.engine.logprobs import Scores
from tokenmill.server.logprobs import LogprobWriter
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
    row = Scores(np.array([7, 8, 7]), np.array([value, 0, value]), rank=2)
    writer = LogprobWriter(None, 2, as_ids=True)
    written = (
        writer.for_chat([row]),
        writer.for_completion([7], [row], [0]),
        writer.for_prompt([row]),
    )
    chat, completion, prompt = json.loads(msgspec.json.encode(written))
    (entry,) = chat["content"]
    assert [each["logprob"] for each in [entry, *entry["top_logprobs"]]] == [-9999, 0, -9999]
    assert completion["token_logprobs"] == [-9999]
    assert completion["top_logprobs"] == [{"token_id:8": 0, "token_id:7": -9999}]
    assert prompt[0]["7"]["logprob"] == -9999
