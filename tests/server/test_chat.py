import json

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.support.marks import slow
from tests.support.servers import CHAT, HELLO, error_of

ARGUMENTS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": ARGUMENTS}}
    for name in ("weather", "time")
]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
ANSWER = {"type": "json_schema", "json_schema": {"name": "place", "schema": ARGUMENTS}}
THINK, END_THINK = "<think>", "</think>"


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return AutoTokenizer.from_pretrained(model_folder)


@pytest.fixture
def prompt_of(server, tokenizer):
    def prompt_of(messages=HELLO, **fields):
        reply = server.chat(messages, max_tokens=1, return_token_ids=True, **fields)
        return tokenizer.decode(reply["prompt_token_ids"])

    return prompt_of


@pytest.fixture
def choice_of(server):
    """The reply's choice, once the official client has put the same together from a stream."""

    def choice_of(**fields):
        fields = {"seed": 0, "max_tokens": 300} | fields
        (whole,) = server.chat(**fields)["choices"]
        stream = server.client.chat.completions.stream(
            model=server.name, messages=HELLO, extra_body=fields
        )
        with stream as events:
            for _ in events:
                pass
            (streamed,) = events.current_completion_snapshot.choices
        message, joined = whole["message"], streamed.message
        assert streamed.finish_reason == whole["finish_reason"]
        assert (joined.content or "") == (message["content"] or "")
        assert getattr(joined, "reasoning_content", None) == message.get("reasoning_content")
        calls = [(each.function.name, each.function.arguments) for each in joined.tool_calls or ()]
        assert calls == calls_of(whole)
        return whole

    return choice_of


def calls_of(choice):
    return [tuple(call["function"].values()) for call in choice["message"].get("tool_calls", ())]


def test_the_prompt_is_the_templates_with_one_bos(prompt_of, tokenizer):
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    assert prompt_of() == expected == "<s>user: hello</s>assistant:"
    begun = [*HELLO, {"role": "assistant", "content": "the"}]
    assert prompt_of(begun, continue_final_message=True).endswith("assistant: the")
    assert prompt_of(chat_template_kwargs={"opening": "!"}) == expected + "!"


def test_the_cap_is_obeyed_and_empty_or_unknown_fields_change_nothing(server):
    """A4"""
    history = [*HELLO, {"role": "assistant", "content": "hi"}, *HELLO]
    body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    plain = server.chat(history, max_completion_tokens=5, max_tokens=9, **body)
    assert plain["usage"]["completion_tokens"] == 5
    history[1] |= {"tool_calls": [], "refusal": None, "annotations": []}
    extras = {"tools": [], "novelty": {"a": 1}, "stop": None, "store": False, "user": "u"}
    padded = server.chat(history, max_tokens=5, **body, **extras)
    assert padded["choices"] == plain["choices"]
    assert padded["prompt_token_ids"] == plain["prompt_token_ids"]


@pytest.mark.parametrize(
    "fields, named",
    [
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"audio": {"voice": "a"}}, "audio"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"top_logprobs": 2}, "logprobs: true"),
        ({"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0"),
        ({"tool_choice": "required"}, "at least one tool"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "news"}}}, "'news'"),
        ({"tools": TOOLS * 2}, "two tools"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema"),
        ({"response_format": ANSWER, "guided_regex": "a"}, "exactly one"),
        ({"response_format": ANSWER, "guided_json": {}}, "twice"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": []}, "messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, named):
    """A4"""
    assert named in error_of(server.post(CHAT, **{"messages": HELLO, "max_tokens": 1} | fields))


def test_a_developer_message_is_a_system_message(prompt_of):
    """A5"""
    system, developer = ([{"role": r, "content": "Be."}, *HELLO] for r in ("system", "developer"))
    assert prompt_of(developer) == prompt_of(system)


def test_parts_and_calls_in_the_history_reach_the_template_in_its_shape(prompt_of):
    """A6"""
    assert prompt_of([{"role": "user", "content": [{"type": "text", "text": "hello"}]}]) == (
        prompt_of()
    )
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    call = {"id": "1", "type": "function", "function": function}
    history = [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    assert f"assistant: {CALL}</s>tool: rain</s>" in prompt_of(history, tools=TOOLS)


def test_calls_of_the_models_own_choosing(choice_of):
    """A7"""
    bare = '<tool_call>{"name": "time"}</tool_call>'
    choice = choice_of(tools=TOOLS, cache_salt=f"say:Let me see.\n{CALL}\n{bare}")
    assert calls_of(choice) == [("weather", '{"city": "Oslo"}'), ("time", "{}")]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Let me see.", "tool_calls")
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2


def test_a_call_cut_by_the_cap_ends_with_length(choice_of):
    """A7"""
    choice = choice_of(tools=TOOLS, cache_salt=f"say:{CALL}", max_tokens=42)
    assert choice["finish_reason"] == "length" and choice["message"]["content"] is None
    ((name, arguments),) = calls_of(choice)
    assert name == "weather" and '{"city": "Oslo"}'.startswith(arguments)


@pytest.fixture
def bias(tokenizer):
    return lambda **by_text: {tokenizer.convert_tokens_to_ids(t): b for t, b in by_text.items()}


@pytest.mark.parametrize("seed", [0, *(slow(n) for n in (1, 2))])
def test_tool_choice_is_enforced_on_a_model_that_writes_noise(choice_of, bias, seed):
    """A8"""

    def calls(**fields):
        tastes = bias(**{THINK: -100}) | fields.pop("logit_bias", {})
        choice = choice_of(tools=TOOLS, seed=seed, logit_bias=tastes, **fields)
        if choice["finish_reason"] != "length":
            assert choice["finish_reason"] == ("tool_calls" if calls_of(choice) else "stop")
            for _, arguments in calls_of(choice):
                jsonschema.validate(json.loads(arguments), ARGUMENTS)
        return [name for name, _ in calls_of(choice)]

    eager = {"logit_bias": bias(**{"<tool_call>": 100})}
    only_time = {"mode": "required", "tools": [{"type": "function", "function": {"name": "time"}}]}
    assert calls(tool_choice="required")
    assert calls(tool_choice={"type": "function", "function": {"name": "time"}}, **eager) == [
        "time"
    ]
    assert set(calls(tool_choice={"type": "allowed_tools", "allowed_tools": only_time})) == {"time"}
    at_will = {"type": "allowed_tools", "allowed_tools": only_time | {"mode": "auto"}}
    assert set(calls(tool_choice=at_will, **eager)) == {"time"}
    assert len(calls(tool_choice="required", **eager)) > 1
    assert len(calls(tool_choice="required", parallel_tool_calls=False, **eager)) == 1
    assert len(calls(parallel_tool_calls=False, **eager)) == 1
    assert not calls(tool_choice="none", max_tokens=30, **eager)


def test_the_older_functions_get_a_function_call(server, bias, prompt_of):
    functions = [tool["function"] for tool in TOOLS]
    (choice,) = server.chat(
        functions=functions, function_call={"name": "time"}, logit_bias=bias(**{THINK: -100})
    )["choices"]
    call = choice["message"]["function_call"]
    assert (call["name"], choice["finish_reason"]) == ("time", "function_call")
    history = [*HELLO, choice["message"], {"role": "function", "name": "time", "content": "noon"}]
    prompt = prompt_of(history, functions=functions)
    assert json.loads(call["arguments"])["city"] + '"}}</tool_call></s>tool: noon' in prompt


def test_a_model_that_favours_whitespace_still_finishes_its_json(choice_of, bias):
    """A9"""
    choice = choice_of(
        response_format=ANSWER, logit_bias=bias(**{"Ġ": 100, "Ċ": 100, "ĉ": 100, THINK: -100})
    )
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["message"]["content"]), ARGUMENTS)


def test_a_bad_schema_affects_nobody_else(server):
    """A9"""
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 30, "ignore_eos": True}
    with server.control("slow"), server.streaming(CHAT, **body) as chunks:
        next(chunks)
        bad = server.post(CHAT, messages=HELLO, stream=True, guided_json={"type": "whale"})
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert "whale" in error_of(bad)
    assert text == server.chat(**body)["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "ab{2}"},
        {"guided_choice": ["abb"]},
        {"guided_grammar": 'root ::= "a" "bb"'},
        {"structured_outputs": {"regex": "abb", "json": None}},
        {"response_format": {"type": "regex", "regex": "abb"}, "ignore_eos": True},
        {"response_format": {"type": "ebnf", "ebnf": 'start: "abb"'}, "min_tokens": 10},
    ],
)
def test_every_spelling_of_structure(choice_of, bias, fields):
    choice = choice_of(**fields, logit_bias=bias(**{THINK: -100}))
    assert (choice["message"]["content"], choice["finish_reason"]) == ("abb", "stop")


@pytest.mark.parametrize(
    "opening, written, reasoning",
    [
        ("", "<think>\nhmm\n</think>\n\nthe cat", "hmm"),
        ("", "the cat", None),
        ("<think>\n", "hmm\n</think>\n\nthe cat", "hmm"),
    ],
)
def test_the_answer_lands_in_content(choice_of, opening, written, reasoning):
    """A11"""
    fields = {"chat_template_kwargs": {"opening": opening}, "cache_salt": f"say:{written}"}
    message = choice_of(**fields)["message"]
    assert (message["content"], message.get("reasoning_content")) == ("the cat", reasoning)
    assert "reasoning_content" not in choice_of(**fields, include_reasoning=False)["message"]


def test_reasoning_that_is_never_closed_is_the_answer_unless_it_was_cut_short(server):
    """A11"""
    fields = {"chat_template_kwargs": {"opening": THINK}, "cache_salt": "say:the cat sat"}
    message = server.chat(**fields)["choices"][0]["message"]
    assert message["content"] == "the cat sat" and "reasoning_content" not in message
    message = server.chat(**fields, stop=" sat")["choices"][0]["message"]
    assert (message["content"], message["reasoning_content"]) == ("", "the cat")


def test_a_schema_binds_the_answer_and_not_the_reasoning(choice_of, bias):
    """A11"""
    choice = choice_of(
        response_format=ANSWER,
        chat_template_kwargs={"opening": THINK},
        logit_bias=bias(**{END_THINK: 2}),
    )
    assert choice["finish_reason"] == "stop" and choice["message"]["reasoning_content"]
    jsonschema.validate(json.loads(choice["message"]["content"]), ARGUMENTS)


def test_echo_repeats_the_message_that_is_continued(server):
    begun = [*HELLO, {"role": "assistant", "content": "the"}]
    reply = server.chat(begun, continue_final_message=True, echo=True, cache_salt="say: cat")
    assert reply["choices"][0]["message"]["content"] == "the cat"
