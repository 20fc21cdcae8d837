import json
import re

import pytest

from tests.support.tiny_llm import answer, greedy, is_idle, open_llm
from tokenmill import RequestError, SamplingParams, StructuredOutputsParams


def test_constrained_and_free_prompts_share_a_batch(llm):
    free = answer(llm, "hello", greedy())
    schema = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
    structures = [
        StructuredOutputsParams(json=schema),
        {"regex": "[a-c]{3}é"},
        {"choice": [" the cat", " world"]},
    ]
    params = [SamplingParams(structured_outputs=s, n=4, seed=0, max_tokens=99) for s in structures]
    lists, words, choices, unconstrained = llm.generate(["hello"] * 4, [*params, greedy()])
    assert all(set(json.loads(each.text)) <= {True, False} for each in lists.outputs)
    assert all(re.fullmatch("[a-c]{3}é", each.text) for each in words.outputs)
    assert {each.text for each in choices.outputs} <= {" the cat", " world"}
    reasons = {each.finish_reason for result in (lists, words, choices) for each in result.outputs}
    assert reasons == {"stop"} and unconstrained.outputs[0] == free and is_idle(llm)


def test_a_bad_word_is_banned_with_and_without_its_space(llm):
    the, cat = llm.tokenizer.convert_tokens_to_ids(["▁the", "▁cat"])
    bias = {"logit_bias": {the: 100, cat: 50}, "max_tokens": 3}
    assert answer(llm, "hello", greedy(**bias)).text == " the the the"
    assert answer(llm, "hello", greedy(**bias, bad_words=["the"])).text == " cat cat cat"
    assert answer(llm, "hello", greedy(**bias, bad_words=["the the"])).text == " the cat the"


def test_a_constraint_that_cannot_work_stops_the_batch_before_it_runs(llm, folder):
    with pytest.raises(RequestError, match=r"index 1.*invalid regex"):
        llm.generate(["a", "b"], [greedy(), greedy(structured_outputs={"regex": "("})])
    with pytest.raises(RequestError, match="allowed_token_ids is outside"):
        llm.generate("a", greedy(allowed_token_ids=[383]))
    with (
        open_llm(folder, skip_tokenizer_init=True) as bare,
        pytest.raises(RequestError, match="needs a tokenizer"),
    ):
        bare.generate([5], greedy(structured_outputs={"regex": "a"}))
