import json
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny_llm import (
    MAX_MODEL_LEN,
    answer,
    greedy,
    is_idle,
    open_llm,
    write_tiny_chat_model,
)
from tests.support.tiny_tokenizers import BOS, EOS
from tokenmill import SamplingParams

PROMPT = "the cat sat on"


def word_bias(llm):
    """Keeps a random model to whole words, so that its text can be searched."""
    return dict.fromkeys(llm.tokenizer.encode("the cat sat on mat hello world")[1:], 100)


def choices(llm, **params):
    result = llm.generate(PROMPT, SamplingParams(ignore_eos=True, **params))[0]
    assert [choice.index for choice in result.outputs] == list(range(params.get("n", 1)))
    return [tuple(choice.token_ids) for choice in result.outputs]


def test_every_form_of_prompt_gives_the_same_answer(llm):
    ids = llm.tokenizer.encode(PROMPT)
    forms = [PROMPT, ids, tuple(ids), {"prompt": PROMPT}, {"prompt_token_ids": ids}]
    forms += [np.array(ids), list(np.array(ids)), torch.tensor(ids)]
    together = llm.generate(iter(forms), greedy())
    alone = [result for form in forms for result in llm.generate(form, greedy())]
    assert [result.prompt for result in together[:5]] == [PROMPT, None, None, PROMPT, None]
    assert len({result.request_id for result in together + alone}) == 2 * len(forms)
    for result in together + alone:
        assert result.finished and result.prompt_token_ids == ids
        assert result.outputs == together[0].outputs
        times = result.metrics
        assert times.arrival_time <= times.first_token_time <= times.finished_time
    assert llm.generate([]) == []


def test_results_keep_the_order_of_their_prompts(llm):
    lengths = [9, 1, 5]
    results = llm.generate(["a", "b", "c"], [greedy(max_tokens=length) for length in lengths])
    assert [result.prompt for result in results] == ["a", "b", "c"]
    assert [len(result.outputs[0].token_ids) for result in results] == lengths


def test_threads_can_share_an_llm(llm):
    prompts = [f"hello {letter}" for letter in "abcdefgh"]
    expected = [result.outputs[0] for result in llm.generate(prompts, greedy())]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: answer(llm, prompt, greedy()), prompts)) == expected


def test_the_text_continues_the_prompt(llm):
    """T2"""
    output = answer(llm, PROMPT, greedy(logit_bias=word_bias(llm)))
    whole = llm.tokenizer.encode(PROMPT) + output.token_ids
    assert PROMPT + output.text == llm.tokenizer.decode(whole, skip_special_tokens=True)
    assert answer(llm, PROMPT, greedy(detokenize=False)).text == ""


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_an_answer_ends_with_the_context(llm, max_tokens):
    output = answer(llm, [5] * (MAX_MODEL_LEN - 3), greedy(max_tokens=max_tokens))
    assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_truncation_keeps_the_end_of_the_prompt(llm):
    ids = list(range(3, 300))
    assert llm.generate(ids, greedy(truncate_prompt_tokens=7))[0].prompt_token_ids == ids[-7:]


def test_chat_has_one_bos_and_takes_many_conversations(llm):
    """T3"""
    first, second = ([{"role": "user", "content": text}] for text in ("hello", "cat"))
    results = llm.chat([first, second], greedy())
    assert results[1].prompt == "<s>user: cat\nassistant:"
    assert results[1].prompt_token_ids.count(BOS) == 1
    assert llm.chat(second, greedy())[0].outputs == results[1].outputs


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_cuts_the_text_and_frees_the_sequence(llm, include):
    """T1"""
    params = {"logit_bias": word_bias(llm), "max_tokens": 40}
    text = answer(llm, PROMPT, greedy(**params)).text
    stop = text[14:25]
    output = answer(llm, PROMPT, greedy(stop=stop, include_stop_str_in_output=include, **params))
    assert output.text == text[: text.index(stop)] + stop * include
    assert (output.finish_reason, output.stop_reason) == ("stop", stop)
    assert len(output.token_ids) < 12 and is_idle(llm)

    near_miss = answer(llm, PROMPT, greedy(stop=text[-5:] + "!", **params))
    assert (near_miss.text, near_miss.finish_reason) == (text, "length")


def test_a_stop_string_waits_for_min_tokens(llm):
    cat = llm.tokenizer.encode("cat")[-1]
    output = answer(llm, PROMPT, greedy(logit_bias={cat: 100}, stop="at", min_tokens=3))
    assert output.text == " cat cat cat c"


def test_a_stop_string_in_the_last_token_wins_over_length(llm):
    cat = llm.tokenizer.encode("cat")[-1]
    output = answer(llm, PROMPT, greedy(logit_bias={cat: 100}, stop="at", max_tokens=1))
    assert (output.text, output.finish_reason) == (" c", "stop")


@pytest.mark.parametrize("include, text", [(False, ""), (True, " cat")])
def test_a_stop_token_is_shown_only_on_request(llm, include, text):
    cat = llm.tokenizer.encode("cat")[-1]
    params = greedy(logit_bias={cat: 100}, stop_token_ids=[cat], include_stop_str_in_output=include)
    output = answer(llm, PROMPT, params)
    assert (output.token_ids, output.text, output.stop_reason) == ([cat], text, cat)


def test_any_of_the_three_files_can_name_an_eos(tmp_path):
    """T4"""
    write_tiny_chat_model(tmp_path, eos_token_id=270)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [271, 272]}))
    with open_llm(tmp_path) as llm:
        for eos in (EOS, 270, 271, 272):
            params = {"logit_bias": {eos: 100}, "skip_special_tokens": False, "max_tokens": 3}
            output = answer(llm, PROMPT, greedy(ignore_eos=False, **params))
            assert (output.token_ids, output.text) == ([eos], "")
            assert (output.finish_reason, output.stop_reason) == ("stop", None)
            assert answer(llm, PROMPT, greedy(**params)).token_ids == [eos] * 3


def test_sampling_defaults_go_by_request_then_setting_then_checkpoint(tmp_path, caplog):
    """T5"""
    caplog.set_level(logging.INFO, "tokenmill")
    write_tiny_chat_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 1, "top_p": 7}))

    def samples(llm, **params):
        return len(set(choices(llm, n=3, seed=0, **params))) > 1

    with open_llm(tmp_path) as llm:
        assert not samples(llm) and samples(llm, top_k=0)
    assert "top_k=1" in caplog.text and "ignoring a value" in caplog.text
    with open_llm(tmp_path, override_generation_config={"top_k": 50}) as llm:
        assert samples(llm) and not samples(llm, top_k=1)
    with open_llm(tmp_path, generation_config="none") as llm:
        assert samples(llm)


def test_seeded_choices_differ_from_each_other_and_repeat(llm):
    """T6"""
    seven = choices(llm, n=4, seed=7)
    assert seven == choices(llm, n=4, seed=7)
    assert len({*seven, *choices(llm, n=4, seed=8)}) == 8

    params = [SamplingParams(), SamplingParams(seed=7, ignore_eos=True), SamplingParams()]
    assert tuple(llm.generate([PROMPT] * 3, params)[1].outputs[0].token_ids) == seven[0]


def test_the_seed_setting_repeats_unseeded_requests(folder):
    runs = []
    for seed in (1, 1, 2):
        with open_llm(folder, seed=seed) as llm:
            runs.append(choices(llm) + choices(llm))
    assert runs[0] == runs[1] and len({*runs[0], *runs[2]}) == 4


def test_ids_that_the_tokenizer_lacks_are_never_sampled(llm):
    """T8"""
    sampled = choices(llm, n=8, seed=0, temperature=100)
    assert max(map(max, sampled)) < len(llm.tokenizer)


def test_logprobs_match_transformers(folder):
    params = greedy(n=2, max_tokens=5, logprobs=2, prompt_logprobs=3)
    with open_llm(
        folder, skip_tokenizer_init=True, max_num_batched_tokens=7, max_num_seqs=4
    ) as llm:
        prompt = list(range(10, 30))
        result, other = llm.generate([prompt] * 2, [params, greedy(logprobs=0)])
    output = result.outputs[1]
    tokens = prompt + output.token_ids
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits
    expected = logits[0].log_softmax(-1)

    entries = result.prompt_logprobs + output.logprobs
    assert len(entries) == len(tokens) and entries[0] is None
    for position in range(1, len(tokens)):
        row, count = expected[position - 1], 3 if position < len(prompt) else 2
        assert set(entries[position]) == {tokens[position], *row.topk(count).indices.tolist()}
        for token, entry in entries[position].items():
            assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
            assert (entry.rank, entry.decoded_token) == ((row >= row[token]).sum(), None)
    total = sum(expected[i - 1, tokens[i]].item() for i in range(len(prompt), len(tokens)))
    assert output.cumulative_logprob == pytest.approx(total, abs=1e-3)
    assert other.prompt_logprobs is None
    assert [list(entry) for entry in other.outputs[0].logprobs] == [
        [token] for token in other.outputs[0].token_ids
    ]


def test_logprobs_carry_each_tokens_text(llm):
    output = answer(llm, PROMPT, greedy(logit_bias=word_bias(llm), logprobs=0))
    texts = [entry.decoded_token for position in output.logprobs for entry in position.values()]
    assert "".join(texts) == output.text


def test_cached_tokens_are_counted_until_a_reset(llm):
    prompt = list(range(100, 170))
    cached = [llm.generate(prompt, greedy())[0].num_cached_tokens for _ in range(2)]
    llm.reset_prefix_cache()
    assert [*cached, llm.generate(prompt, greedy())[0].num_cached_tokens] == [0, 64, 0]
