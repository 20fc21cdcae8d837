import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.servers import CHAT, COMPLETIONS, HELLO, error_of
from tokenmill.config.serving import ServerSettings
from tokenmill.engine.prompts import Preparer
from tokenmill.server.completions import CompletionReply
from tokenmill.server.model import ModelText, ServedModel
from tokenmill.server.schemas.completions import CompletionRequest
from tokenmill.text.tokenizer import Tokenizer

BOTH = pytest.mark.parametrize(
    "path, prompt", [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "hello"})]
)


def text_of(choice):
    if "text" in choice:
        return choice["text"]
    return choice.get("delta", choice.get("message")).get("content") or ""


def choices_of(chunks, index):
    return [each for chunk in chunks for each in chunk["choices"] if each["index"] == index]


@BOTH
def test_usage_comes_last_and_only_if_asked_for(server, path, prompt):
    """A1"""
    body = prompt | {"max_tokens": 6, "ignore_eos": True}
    plain = server.stream(path, **body)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in plain)
    *chunks, last = server.stream(path, **body, stream_options={"include_usage": True})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert last["choices"] == [] and last["usage"] == server.answer(path, **body)["usage"]
    usage = last["usage"]
    assert usage["completion_tokens"] == 6 == usage["total_tokens"] - usage["prompt_tokens"]


def test_continuous_usage_counts_up(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    with server.control("slow"):
        chunks = server.stream(
            COMPLETIONS, prompt="a", max_tokens=8, ignore_eos=True, stream_options=options
        )
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] < counts[-1] == 8


@BOTH
def test_choices_that_end_at_different_steps_stream_as_they_read_whole(server, path, prompt):
    """A2"""
    body = prompt | {"n": 3, "seed": 3, "max_tokens": 60, "stop": list("abcdefghijkl")}
    whole = server.answer(path, **body, return_token_ids=True)
    assert len({len(choice["token_ids"]) for choice in whole["choices"]}) == 3
    with server.control("slow"):
        chunks = server.stream(path, **body)
    assert len({chunk["id"] for chunk in chunks}) == 1
    for expected in whole["choices"]:
        *earlier, last = pieces = choices_of(chunks, expected["index"])
        assert "".join(map(text_of, pieces)) == text_of(expected)
        assert all(each["finish_reason"] is None for each in earlier)
        assert last["finish_reason"] == expected["finish_reason"]
        assert last["stop_reason"] == expected["stop_reason"]


def test_replies_fit_the_official_clients_types(server):
    body = {"messages": HELLO, "max_tokens": 5, "logprobs": True, "top_logprobs": 2}
    ChatCompletion.model_validate(server.chat(**body), strict=True)
    chunks = server.stream(CHAT, **body, stream_options={"include_usage": True})
    first, *_ = (ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks)
    assert first.choices[0].delta.role == "assistant"


def test_a_long_prompt_is_refused_before_the_stream_starts(server):
    """A3"""
    message = error_of(server.post(COMPLETIONS, prompt=[5] * 9000, stream=True))
    assert "9000" in message and "8192" in message
    messages = [{"role": "user", "content": "x" * 9000}]
    count = server.answer("/tokenize", messages=messages)["count"]
    message = error_of(server.post(CHAT, messages=messages, stream=True))
    assert str(count) in message and "8192" in message


def test_the_end_of_the_context_ends_an_answer_with_length(server):
    """A3"""
    reply = server.complete([5] * 8189, max_tokens=100, ignore_eos=True)
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["total_tokens"] == 8192


def test_logprobs_hold_true_bytes_and_stream_unchanged(server):
    """A10"""
    text = "é the 🙂"
    body = {"messages": HELLO, "cache_salt": f"say:{text}", "logprobs": True, "top_logprobs": 3}
    entries = server.chat(**body)["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == f"{text}</s>".encode()
    assert [entry["token"] for entry in entries[:3]] == [r"bytes:\xc3", r"bytes:\xa9", " the"]
    for entry in entries:
        top = [each["logprob"] for each in entry["top_logprobs"]]
        assert len(top) == 3 and top == sorted(top, reverse=True) and entry["logprob"] <= top[0]
    with server.control("slow"):
        pieces = choices_of(server.stream(CHAT, **body), 0)
    assert [each for piece in pieces[1:] for each in piece["logprobs"]["content"]] == entries


def test_echoed_logprobs_stream_unchanged(server):
    """A10"""
    body = {"prompt": ["the cat é", "hello"], "n": 2, "seed": 0, "echo": True, "logprobs": 2}
    whole = server.answer(COMPLETIONS, **body)
    with server.control("slow"):
        chunks = server.stream(COMPLETIONS, **body)
    for expected in whole["choices"]:
        pieces = choices_of(chunks, expected["index"])
        assert "".join(map(text_of, pieces)) == expected["text"]
        for name, column in expected["logprobs"].items():
            assert [each for piece in pieces for each in piece["logprobs"][name]] == column


def test_a_choice_that_starts_early_waits_for_the_prompts_scores(model_folder):
    tokenizer = Tokenizer(model_folder, trust_remote_code=False)
    preparer = Preparer(tokenizer, None, vocab_size=320, max_model_len=64, sampling_defaults={})
    model = ServedModel("tiny", [], ModelText(tokenizer, ServerSettings()), preparer)
    body = CompletionRequest(prompt=[5, 6], n=2, prompt_logprobs=0, stream=True)
    reply = CompletionReply(model, body)
    first, second = reply.requests[0].choices
    second.add(7, None, None)
    assert reply.updates() == []
    first.add(7, None, None)
    assert [chunk["choices"][0]["index"] for chunk in reply.updates()] == [0, 1]
