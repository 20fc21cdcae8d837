"""The interface on a real model and a real tokenizer."""

import pytest

from tests.support.tiny_llm import answer, open_llm
from tests.support.tiny_models import SMOLLM
from tokenmill import SamplingParams


@pytest.fixture(scope="module")
def smollm():
    with open_llm(SMOLLM, dtype="float32", kv_cache_memory_bytes=2**25) as llm:
        yield llm


def test_a_chat_is_answered_and_ends_by_itself(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = smollm.chat(messages, SamplingParams(temperature=0, max_tokens=60))
    template = smollm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert result.prompt_token_ids == template["input_ids"]
    output = result.outputs[0]
    assert "Paris" in output.text and output.finish_reason == "stop"
    assert output.text + "<|im_end|>" == smollm.tokenizer.decode(output.token_ids)


def test_a_stop_string_across_tokens(smollm):
    output = answer(smollm, "1, 2, 3, 4,", SamplingParams(temperature=0, stop="6, 7"))
    assert (output.text, output.stop_reason) == (" 5, ", "6, 7")


def test_a_stream_never_shows_part_of_an_emoji(smollm):
    cat = smollm.tokenizer.encode("🐈")
    params = SamplingParams(temperature=0, max_tokens=2 * len(cat))
    updates = smollm.generate_async("🐈" * 8, params, streaming=True)
    assert len(cat) > 1 and "".join(update.outputs[0].text_diff for update in updates) == "🐈🐈"
