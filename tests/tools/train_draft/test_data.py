"""From a file as people save it to the tokens that are learned."""

import json
from datetime import datetime

import pytest

from tests.support.tiny_tokenizers import BOS, EOS, write_sentencepiece
from tokenmill.errors import FileError, ModelError
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.tools.train_draft import examples as examples_module
from tokenmill.tools.train_draft.dataset import Dataset, encode_all
from tokenmill.tools.train_draft.examples import Encoder
from tokenmill.tools.train_draft.recipe import DataRecipe
from tokenmill.tools.train_draft.records import read_records

# It rewrites all messages but the last, as Qwen3's does to answers and Mistral's to questions.
FORGETFUL = (
    "{% for m in messages %}<s>{{ m.role }}:"
    "{{ m.content if loop.last else m.content.split('|')[-1] }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
TURNS = [("system", "Be kind"), ("user", "the cät"), ("assistant", "sat 🐈")]
TURNS += [("user", "on"), ("assistant", "the mat")]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}
CHAT = {"messages": [{"role": role, "content": text} for role, text in TURNS]}
SHARED = {"conversations": [{"from": SHAREGPT[role], "value": text} for role, text in TURNS]}


@pytest.fixture(scope="module")
def plain_tokenizer(tmp_path_factory):
    folder = write_sentencepiece(tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder, trust_remote_code=False)


@pytest.fixture
def encode(tmp_path, plain_tokenizer, monkeypatch):
    def encode(content, *, template=..., vocab_size=384, **recipe):
        if template is not ...:
            monkeypatch.setattr(plain_tokenizer.hf, "chat_template", template)
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content).encode()
        (path := tmp_path / "data").write_bytes(content)
        encoder = Encoder(plain_tokenizer, [EOS], DataRecipe(**recipe), datetime.now())
        return encode_all(read_records(path), encoder, vocab_size)

    return encode


@pytest.fixture
def spell(plain_tokenizer):
    """An example's prompt, and then its answers."""

    def spell(example):
        parts = [example.prompt, *(example.ids[each.start : each.stop] for each in example.answers)]
        return [plain_tokenizer.decode(part.tolist(), skip_special_tokens=False) for part in parts]

    return spell


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(CHAT | {"prompt": "unused", "text": None}, ensure_ascii=False),
        "\n" + json.dumps(SHARED) + '\n \n{"text": ""}\n',
        json.dumps([SHARED | {"id": 1}], indent=2),
        json.dumps({"system": "Be kind", "conversations": CHAT["messages"][1:]}),
    ],
    ids=["messages", "conversations", "array", "system-apart"],
)
def test_every_form_of_a_chat_marks_the_same_answers(encode, spell, text, encoding):
    (example,) = encode(text.replace("\n", "\r\n").encode(encoding))
    prompt = "<s>system: Be kind\nuser: the cät\nassistant: sat 🐈\nuser: on\nassistant:"
    assert spell(example) == [prompt, "sat 🐈\n", "the mat\n"]


def test_answers_are_found_though_the_template_rewrites_earlier_ones(encode, spell):
    messages = [each | {"content": f"hm|{each['content']}"} for each in CHAT["messages"]]
    (example,) = encode([{"messages": messages}], template=FORGETFUL)
    assert spell(example)[1:] == ["sat 🐈</s>", "hm|the mat</s>"]


def test_a_long_chat_is_cut_and_asks_its_last_question_that_leaves_room(encode, spell):
    (whole,) = encode([CHAT])
    (cut,) = encode([CHAT], max_length=whole.answers[1].start + 2)
    assert spell(cut) == ["<s>system: Be kind\nuser: the cät\nassistant:", "sat 🐈\n", "the mat"]


def test_tools_reach_the_prompt(encode, spell):
    tools = [{"type": "function", "function": {"name": "feed_the_cat"}}]
    examples = encode([CHAT | {"tools": tools}, CHAT | {"tools": json.dumps(tools)}])
    assert ["feed_the_cat" in spell(each)[0] for each in examples] == [True, True]


def test_a_prompt_is_a_users_message_if_the_model_can_chat(encode, spell):
    records = [{"prompt": "hello"}, {"prompt": "hello", "completion": " the cat"}]
    asked = "<s>user: hello\nassistant:"
    assert list(map(spell, encode(records))) == [[asked], [asked, " the cat\n"]]
    as_base_model = encode(records, template=None)
    assert list(map(spell, as_base_model)) == [["<s> hello"], ["<s> hello", "the cat"]]
    with pytest.raises(FileError, match="line 1: the model has no chat template"):
        encode([CHAT], template=None)


def test_a_long_text_is_learned_whole_in_sequences_that_begin_alike(
    encode, plain_tokenizer, monkeypatch
):
    monkeypatch.setattr(examples_module, "_PIECE_CHARACTERS", 50)
    lines = ["the cat sat on the mat hello world the cat\n", "on the mat sat the cat the mat"]
    examples = encode("".join(lines).encode(), max_length=9)
    learned = [token for each in examples for token in each.ids[each.answers[0].start :]]
    assert learned == [token for line in lines for token in plain_tokenizer.encode(line)[1:]]
    shapes = [(each.ids[0], len(each.prompt), len(each.ids)) for each in examples]
    assert shapes == [(BOS, 5, 9), (BOS, 2, 4), (BOS, 5, 9)]


def test_records_that_do_not_fit_are_counted(encode, caplog):
    records = [{"prompt": "a"}, {"prompt": "b" * 40}, {"text": "the"}]
    assert len(encode(records, max_length=40)) == 1
    assert "2 of 3 records" in caplog.text and "line 2" in caplog.text
    with pytest.raises(FileError, match="no prompt within the 30 tokens that --max-length leaves"):
        encode(records[1:], max_length=40)
    with pytest.raises(ModelError, match="the model has only 200 tokens"):
        encode(records, vocab_size=200)


@pytest.mark.parametrize(
    "content, message",
    [
        (b"\xef\xbb\xbf \r\n", "holds no text"),
        ([{"text": " "}, {"messages": []}], "holds no text"),
        (b"one\ncaf\xe9\n", "line 2: not valid UTF-8"),
        (b'{"text": "a"}\n{"text": "b\n', "line 2: not valid JSON"),
        (b'[{"text": "a"},\n{"text": "b"', "line 2: not valid JSON"),
        (b'[{"text": "a"}, 7]', "record 2: must be a JSON object"),
        ([CHAT, {"instruction": "a"}], "line 2: needs one of messages, conversations, text"),
        ([{"prompt": 7}], "line 1: prompt must be a string"),
        ([{"conversations": "hi"}], "line 1: conversations must be a list"),
        ([{"messages": ["hi"]}], "line 1: message 0 must have a role"),
        ([{"conversations": [{"from": "Bob", "value": "a"}]}], "message 0 is from 'Bob'"),
        ([{"conversations": [{"from": "human"}]}], "line 1: the 'content' of message 0"),
        ([SHARED | {"image": "cat.png"}], "line 1: has an image"),
        ([{"messages": [{"role": "user", "content": [{"type": "image"}]}]}], "has an image"),
        ([CHAT | {"tools": 7}], "line 1: tools must be a list"),
        (b'{"text": "\\ud83d"}\n', "line 1: .* lone surrogate"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(encode, content, message):
    with pytest.raises(FileError, match=message):
        encode(content)


def test_no_prompt_is_both_learned_and_held_out(encode):
    answered = [{"prompt": str(n), "completion": text} for n in range(20) for text in ("a", "b")]
    examples = encode([*answered, *({"prompt": str(n)} for n in range(40))])

    def prompts(arrays):
        return [tuple(each) for each in arrays]

    kept, anew = (Dataset.split(examples, "data", regenerate=each) for each in (False, True))
    given, held_out = prompts(each.prompt for each in kept.given), prompts(kept.held_out)
    everything = sorted({*prompts(each.prompt for each in examples)})
    assert len(held_out) == 4 and len(given) == 2 * len({*given}) >= 32
    assert sorted([*{*given}, *prompts(kept.unanswered), *held_out]) == everything
    assert not anew.given and sorted(prompts(anew.unanswered) + held_out) == everything
    with pytest.raises(FileError, match="too little: it takes two different prompts"):
        Dataset.split(examples[:2], "data", regenerate=False)


def test_texts_that_open_alike_are_different_prompts(encode):
    opening = "the cat sat on the mat " * 40
    examples = encode([{"text": f"{opening}{n} and so on"} for n in (*range(40), 0)])
    dataset = Dataset.split(examples, "data", regenerate=False)
    assert len({each.prompt.tobytes() for each in examples}) == 40
    assert len(dataset.held_out) == 4 and len(dataset.given) in (36, 37)
    for each in examples:
        assert each.ids[: len(each.prompt)].tolist() == each.prompt.tolist() != each.ids.tolist()


@pytest.mark.parametrize("order", [1, -1])
def test_a_prompt_that_most_examples_share_is_not_held_out(encode, order):
    records = [{"prompt": "a" if n < 95 else "b", "completion": f"{n} cats"} for n in range(100)]
    assert len(Dataset.split(encode(records[::order]), "data", regenerate=False).given) == 95
