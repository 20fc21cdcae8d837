import random

import pytest

from tests.support.tiny_tokenizers import BOS, EOS
from tokenmill.text.decoding import IncrementalDecoder, TokenTexts


def decoder_after(tokenizer, prompt):
    return IncrementalDecoder(tokenizer, prompt, skip_special_tokens=True)


def pieces(tokenizer, prompt, tokens):
    decoder = decoder_after(tokenizer, prompt)
    return [*map(decoder.push, tokens), decoder.flush()]


def in_runs(tokenizer, prompt, *runs):
    decoder = decoder_after(tokenizer, prompt)
    return "".join(map(decoder.extend, runs)) + decoder.flush()


@pytest.mark.parametrize("prompt", ["hello", "hello 世界", "hello\n"])
@pytest.mark.parametrize("answer", [" the cat  sat", " 🐈🐈 猫が座った on the mat", "é\n\n hello"])
def test_the_text_continues_the_prompt_in_whole_characters(tokenizer, prompt, answer):
    """T2"""
    prompt_ids = tokenizer.encode(prompt)
    tokens = tokenizer.encode(prompt + answer)[len(prompt_ids) :]
    assert "".join(pieces(tokenizer, prompt_ids, tokens)) == answer
    assert in_runs(tokenizer, prompt_ids, tokens) == answer


def test_a_character_comes_out_with_its_last_byte(tokenizer):
    prompt = tokenizer.encode("the")
    tokens = tokenizer.encode("the🐈 cat")[len(prompt) :]
    assert pieces(tokenizer, prompt, tokens) == ["", "", "", "🐈", " cat", ""]


def test_hidden_tokens_do_not_swallow_the_next_space(tokenizer):
    cat = tokenizer.encode("the cat")[-1]
    prompt = [*tokenizer.encode("the"), *[EOS] * 20]
    tokens = [cat, BOS, cat, tokenizer.size + 3, cat]
    assert "".join(pieces(tokenizer, prompt, tokens)) == " cat cat cat"
    assert in_runs(tokenizer, prompt, tokens) == " cat cat cat"


def test_a_cut_character_does_not_spoil_the_one_before(tokenizer):
    prompt = tokenizer.encode("the")
    tokens = tokenizer.encode("the🐈🐈")[len(prompt) : -3]
    assert in_runs(tokenizer, prompt, tokens) == "🐈\ufffd"


def test_endless_stray_bytes_are_not_held_for_ever(tokenizer):
    stray = tokenizer.encode("🐈")[-1]
    *sent, held = pieces(tokenizer, [BOS], [stray] * 100)
    assert "".join(sent) + held == "\ufffd" * 100 and len(held) < 50


def test_streamed_and_one_shot_text_agree_on_any_tokens(tokenizer):
    rng = random.Random(0)
    likely = [*tokenizer.encode("the 🐈 é猫 cat"), EOS, tokenizer.size]
    for _ in range(3000):
        ids = [
            rng.choice([rng.randrange(tokenizer.size), *rng.sample(likely, 3)]) for _ in range(12)
        ]
        prompt, tokens = ids[:3], ids[3 : rng.randint(3, 12)]
        streamed = "".join(pieces(tokenizer, prompt, tokens))
        assert in_runs(tokenizer, prompt, tokens) == streamed, ids
        first, second = sorted(rng.choices(range(10), k=2))
        runs = tokens[:first], tokens[first:second], tokens[second:]
        assert in_runs(tokenizer, prompt, *runs) == streamed, ids


def test_a_tokens_own_text_keeps_its_space(tokenizer):
    texts = TokenTexts(tokenizer)
    cat = tokenizer.encode("the cat")[-1]
    assert (texts[cat], texts[EOS], texts[tokenizer.size]) == (" cat", "</s>", "")
