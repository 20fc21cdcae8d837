import pytest
from transformers import AutoTokenizer

from tests.support.engines import load_reference, reference_logits
from tests.support.servers import COMPLETIONS, error_of


@pytest.fixture(scope="module")
def reference(model_folder):
    return load_reference(model_folder)


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return AutoTokenizer.from_pretrained(model_folder)


def ids_of(reply):
    return [choice["token_ids"] for choice in reply["choices"]]


def test_each_form_of_prompt_gives_transformers_greedy_tokens(server, reference, tokenizer):
    texts = ["the cat sat", "hello world"]
    prompts = tokenizer(texts)["input_ids"]
    body = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    answers = ids_of(server.complete(texts, **body))
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = reference_logits(reference, prompt + answer[:-1])[len(prompt) - 1 :]
        assert answer == logits[:, : len(tokenizer)].argmax(-1).tolist()
    assert ids_of(server.complete(prompts, **body)) == answers
    assert ids_of(server.complete(prompts[1], **body)) == answers[1:]
    assert ids_of(server.complete(texts, n=2, **body)) == [answers[0]] * 2 + [answers[1]] * 2


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt_as_transformers_does(server, reference, tokenizer, max_tokens):
    text = "the cat sat on the mat"
    reply = server.complete(
        text, echo=True, logprobs=1, max_tokens=max_tokens, ignore_eos=True, prompt_logprobs=2
    )
    (choice,), ids = reply["choices"], tokenizer.encode(text)
    expected = reference_logits(reference, ids).log_softmax(-1)[:-1]
    scores = choice["logprobs"]
    assert len(scores["tokens"]) == len(ids) + max_tokens == reply["usage"]["total_tokens"]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    actual = expected[range(len(ids) - 1), ids[1:]].tolist()
    assert scores["token_logprobs"][1 : len(ids)] == pytest.approx(actual, abs=1e-4)
    best = [max(top.values()) for top in scores["top_logprobs"][1 : len(ids)]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)
    assert all(len(top) <= 2 for top in scores["top_logprobs"][1:])
    for token, offset in zip(
        scores["tokens"][1 : len(ids)], scores["text_offset"][1:], strict=False
    ):
        assert text.startswith(token, offset)
    assert choice["text"].startswith(text) and (max_tokens or choice["text"] == text)
    listed = zip(choice["prompt_logprobs"][1:], ids[1:], strict=True)
    assert [entry[str(token)]["logprob"] for entry, token in listed] == pytest.approx(
        actual, abs=1e-4
    )


def test_best_of_returns_the_likeliest_per_token_and_counts_all(server):
    body = {"seed": 1, "max_tokens": 30, "stop": list("abcdefgh"), "return_token_ids": True}
    every = server.complete(n=6, logprobs=0, **body)
    scores = [choice["logprobs"]["token_logprobs"] for choice in every["choices"]]
    order = sorted(range(6), key=lambda index: -sum(scores[index]) / len(scores[index]))
    best = server.complete(n=2, best_of=6, **body)
    assert ids_of(best) == [ids_of(every)[index] for index in order[:2]]
    assert [(each["index"], each["logprobs"]) for each in best["choices"]] == [(0, None), (1, None)]
    assert best["usage"] == every["usage"]
    assert "streamed" in error_of(server.post(COMPLETIONS, prompt="a", best_of=2, stream=True))
    assert "at least n" in error_of(server.post(COMPLETIONS, prompt="a", best_of=2, n=3))


def test_a_suffix_goes_between_the_models_infill_tokens(server, tokenizer):
    (choice,) = server.complete("a", suffix="b", return_token_ids=True)["choices"]
    assert (
        tokenizer.decode(choice["prompt_token_ids"]) == "<s><fim_prefix>a<fim_suffix>b<fim_middle>"
    )


def test_truncation_keeps_the_end(server, tokenizer):
    body = {"return_token_ids": True, "max_tokens": 2, "echo": True, "allowed_token_ids": [40]}
    (choice,) = server.complete("abcdef", truncate_prompt_tokens=2, **body)["choices"]
    assert choice["text"] == "ef" + tokenizer.decode([40, 40])
    (choice,) = server.complete([5] * 9000, truncate_prompt_tokens=-1, **body)["choices"]
    assert len(choice["prompt_token_ids"]) == 8190


@pytest.mark.parametrize(
    "fields",
    [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 0, "stop": "", "seed": -(2**63)}],
)
def test_ways_of_asking_for_the_likeliest_token(server, fields):
    greedy = server.complete(temperature=0)["choices"]
    assert server.complete(**fields)["choices"] == greedy


def test_the_sampling_fields_reach_the_sampler(server, tokenizer):
    a, b, the = tokenizer.encode("ab the", add_special_tokens=False)

    def text(**fields):
        return server.complete(**{"temperature": 0, "max_tokens": 4} | fields)["choices"][0]["text"]

    bias = {"logit_bias": {a: 100, b: 60}}
    assert text(**bias) == "aaaa"
    assert text(**bias, bad_words=["aa"]) == "abab"
    assert text(**bias, repetition_penalty=5).startswith("ab")
    assert text(**bias, stop_token_ids=[a]) == ""
    assert text(**bias, stop_token_ids=[a], min_tokens=2, include_stop_str_in_output=True) == "bba"
    assert text(allowed_token_ids=[the]) == " the" * 4
    assert text(logit_bias={2: 100}) == ""
    assert text(logit_bias={2: 100}, ignore_eos=True, skip_special_tokens=False) == "</s>" * 4
    few = {"allowed_token_ids": [a, b], "max_tokens": 40}
    assert 17 <= text(**few, frequency_penalty=2).count("a") <= 23


@pytest.mark.parametrize(
    "fields, text",
    [
        ({"guided_choice": ["a</s>b"]}, "a</s>b"),
        ({"guided_regex": r"<think>a<\/think>"}, "<think>a</think>"),
        ({"guided_json": {"const": "<tool_call>"}}, '"<tool_call>"'),
    ],
)
def test_a_grammar_may_spell_what_is_also_an_added_token(server, fields, text):
    (choice,) = server.complete(max_tokens=40, **fields)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_a_seed_repeats_and_its_absence_does_not(server):
    seeded = [server.complete(seed=-7)["choices"] for _ in range(2)]
    assert seeded[0] == seeded[1] != server.complete(seed=8)["choices"]
    assert (
        server.complete(ignore_eos=True)["choices"] != server.complete(ignore_eos=True)["choices"]
    )


def test_only_equal_salts_share_cached_tokens(server):
    def cached(**salt):
        usage = server.complete(list(range(10, 110)), max_tokens=1, **salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}]
    assert [cached(**salt) for salt in salts] == [0, 0, 0]
    assert [cached(**salt) for salt in salts] == [96, 96, 96]


def test_tokenize_and_detokenize_agree_with_transformers(server, tokenizer):
    text = "the cat 🙂"
    reply = server.answer("/tokenize", prompt=text, return_token_strs=True)
    ids = tokenizer.encode(text)
    assert reply == {
        "count": len(ids),
        "max_model_len": 8192,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert server.answer("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == ids[1:]
    assert server.answer("/detokenize", tokens=ids) == {"prompt": "<s>" + text}
    assert "outside the vocabulary" in error_of(server.post("/detokenize", tokens=[10**6]))
    assert "either" in error_of(server.post("/tokenize"))


def test_the_model_is_listed_and_known_by_its_folders_name_too(server, model_folder):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == (str(model_folder), 8192)
    assert server.complete(model="tiny", request_id="7")["id"] == "cmpl-7"
    assert server.client.models.retrieve(model.id).id == model.id
    assert "gpt-4" in error_of(server.post(COMPLETIONS, prompt="a", model="gpt-4"), 404)
