import json
import shutil

import pytest

from tests.support.tiny_llm import MAX_MODEL_LEN, VOCAB_SIZE, answer, greedy, open_llm
from tokenmill import LLM, ModelError, RequestError, SamplingParams, SettingsError
from tokenmill.text.tokenizer import Tokenizer


@pytest.mark.parametrize(
    "prompt, params, message",
    [
        ("", None, "empty"),
        ({"prompt_token_ids": []}, None, "empty"),
        ([5] * MAX_MODEL_LEN, None, "has 128 tokens, .* fit in 128"),
        (" cat" * 200, None, "has 201 tokens, .* fit in 128"),
        ([5, VOCAB_SIZE], None, r"token id 384 in the prompt .* \(0 to 383\)"),
        ([5, -1], None, "token id -1"),
        ([5, 2**70], None, "outside the vocabulary"),
        ([5, 1.5], None, "integers, not float"),
        ([True], None, "integers, not bool"),
        (None, None, "got NoneType"),
        (b"cat", None, "got bytes"),
        ({"prompt": 5}, None, "must be a string"),
        ({"promt": "cat"}, None, "'promt'"),
        ({}, None, "needs 'prompt'"),
        ("cat \udc00", None, "lone surrogate"),
        ("cat", {"temperature": 0}, "expected SamplingParams, not dict"),
        ("cat", SamplingParams(logit_bias={VOCAB_SIZE: 1}), "384 in logit_bias"),
        ("cat", SamplingParams(stop_token_ids=[VOCAB_SIZE]), "384 in stop_token_ids"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_prompt_stops_its_whole_batch_and_nothing_else(llm, prompt, params, message):
    queried = llm._frontend.stats().prompt_tokens_queried
    with pytest.raises(RequestError, match=f"^prompt at index 1: .*{message}"):
        llm.generate(["hello", prompt], [greedy(), params])
    with pytest.raises(RequestError, match=message):
        llm.generate_async(prompt, params)
    assert llm._frontend.stats().prompt_tokens_queried == queried
    assert answer(llm, "hello", greedy(max_tokens=1)).finish_reason == "length"


def test_a_huge_prompt_is_refused_without_tokenizing_all_of_it(llm, monkeypatch):
    lengths, encode_batch = [], Tokenizer.encode_batch

    def measured(tokenizer, texts, **options):
        lengths.extend(map(len, texts))
        return encode_batch(tokenizer, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_batch", measured)
    with pytest.raises(RequestError, match=r"over \d+ tokens .* fit in 128"):
        llm.generate("the cat " * 5_000_000)
    assert sum(lengths) < 1_000_000


def test_mismatched_or_invalid_parameters_are_refused(llm):
    with pytest.raises(RequestError, match="2 sampling_params for 3 prompts"):
        llm.generate(["a", "b", "c"], [greedy(), greedy()])
    with pytest.raises(RequestError, match="temperature"):
        llm.generate("a", SamplingParams(temperature=-1))
    with pytest.raises(RequestError, match="conversation at index 1: message 0"):
        llm.chat([[{"role": "user", "content": "a"}], [{"content": "b"}]])


def test_a_config_alone_runs_token_ids_but_no_text(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    with open_llm(tmp_path, load_format="dummy", skip_tokenizer_init=True) as llm:
        for call in (
            lambda: llm.generate("hello"),
            lambda: llm.generate([5], greedy(stop="a")),
            lambda: llm.chat([{"role": "user", "content": "hello"}]),
        ):
            with pytest.raises(RequestError, match="skip_tokenizer_init"):
                call()
        output = answer(llm, [5, 6], greedy())
        assert (len(output.token_ids), output.text, llm.get_tokenizer()) == (16, "", None)
    with open_llm(tmp_path, load_format="dummy", tokenizer=str(folder)) as llm:
        assert len(answer(llm, "hello", greedy()).token_ids) == 16


def test_a_model_that_cannot_start_says_why(folder, tmp_path):
    with pytest.raises(ModelError, match="not a folder"):
        LLM(tmp_path / "absent")
    with pytest.raises(ModelError, match="a name or a path"):
        LLM(None)
    with pytest.raises(SettingsError, match="max_model_len"):
        LLM(folder, max_modle_len=10)

    broken = shutil.copytree(folder, tmp_path / "broken")
    weights = broken / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match="truncated"):
        open_llm(broken)
    (broken / "config.json").write_text(json.dumps({"model_type": "t5"}))
    with pytest.raises(ModelError, match="t5"):
        open_llm(broken)
