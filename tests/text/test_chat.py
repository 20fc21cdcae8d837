import copy
import json
import re

import pytest

from tests.support.tiny_tokenizers import write_byte_level
from tests.text.replies.samples import AUTO, FAMILIES, NOW, OSLO, Reply, read_pieces
from tokenmill.errors import RequestError
from tokenmill.text.chat import render_chat
from tokenmill.text.messages import plain_conversation
from tokenmill.text.replies import Dialect
from tokenmill.text.tokenizer import Tokenizer

PLAIN = "{% for m in messages %}({{ m.role }}) {{ m.content }}\n{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts."}}]
QUESTION = {"role": "user", "content": "Rain?"}


def with_tools(call, check=""):
    """A template that shows tools, results and calls, each call `c` in the given way."""
    return (
        "{% if tools is not none %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "({{ m.role }}{{ m.tool_call_id }}) {{ m.content }}{% if 'tool_calls' in m %} calls "
        + check
        + "{% for c in m.tool_calls %}{{ c.function.name }}"
        + call
        + "{% endfor %}{% endif %}\n\n{% endfor %}"
    )


WANTS_OBJECT = with_tools("{{ c.function.arguments | tojson }}")
WANTS_STRING = with_tools("{{ ' ' + c.function.arguments }}")


def history(*calls):
    made = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": given}}
        for name, given in calls
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Wet."} for call in made]
    return [QUESTION, {"role": "assistant", "content": None, "tool_calls": made}, *results]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_byte_level(tmp_path_factory.mktemp("chat")), trust_remote_code=False)


@pytest.fixture
def render(tokenizer):
    def both_ways(template, messages, **options):
        before = copy.deepcopy(messages)
        text = Dialect(tokenizer, chat_template=template).render(messages, **options)
        assert text == render_chat(tokenizer.hf, messages, chat_template=template, **options)
        assert messages == before
        return text

    return both_ways


def test_developer_becomes_system_unless_the_template_knows_it(render):
    """A5"""
    messages = [{"role": "developer", "content": "Be brief."}, QUESTION]
    assert render(PLAIN, messages) == "(system) Be brief.\n(user) Rain?\n"
    knows = "{% if messages[0].role == 'developer' %}!{% endif %}" + PLAIN
    assert render(knows, messages) == "!(developer) Be brief.\n(user) Rain?\n"


def test_parts_are_given_in_the_shape_that_the_template_reads(render):
    """A6"""
    parts = [{"type": "text", "text": "Rain?"}, {"type": "refusal", "refusal": "No."}]
    assert render(PLAIN, [{"role": "user", "content": parts[:1]}]) == render(PLAIN, [QUESTION])
    assert render(PLAIN, [{"role": "assistant", "content": parts}]) == "(assistant) Rain?\nNo.\n"
    only_parts = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    assert render(only_parts, [QUESTION]) == "Rain?"


@pytest.mark.parametrize(
    "template", [WANTS_OBJECT, WANTS_STRING, with_tools("{{ c.function.arguments }}")]
)
@pytest.mark.parametrize("arguments", ['{"city":"Tromsø"}', {"city": "Tromsø"}])
def test_arguments_are_encoded_once(render, template, arguments):
    """A6"""
    text = render(template, history(("weather", arguments)))
    assert re.search(r'\(assistant\)  calls weather ?{"city": "Tromsø"}\n', text)
    assert "(toolcall_weather) Wet." in text


def test_empty_or_broken_arguments_do_not_end_a_conversation(render):
    assert "time{}" in render(WANTS_OBJECT, history(("time", "")))
    assert 'weather {"ci\n' in render(WANTS_STRING, history(("weather", '{"ci')))


@pytest.mark.parametrize("arguments", ['{"ci', "[1]", "null", r'{"a": "\ud83d"}'])
def test_any_arguments_pass_a_template_that_takes_them_apart(render, arguments):
    by_key = with_tools("{% for k, v in c.function.arguments.items() %}{{ k + v }}{% endfor %}")
    assert re.search(
        b"weather.*Wet", render(by_key, history(("weather", arguments))).encode(), re.S
    )


def test_a_tool_needs_only_a_name_whatever_the_template_reads(render):
    reads_all = (
        "{% for t in tools %}{{ t.function.name + ':' + t.function.description }}"
        "{{ t.function.parameters.properties | tojson }} {% endfor %}"
    )
    tools = [*TOOLS, {"type": "function", "function": {"name": "time", "parameters": {}}}]
    assert render(reads_all, [QUESTION], tools=tools) == "weather:Forecasts.{} time:{} "
    assert json.dumps(tools) in render(WANTS_OBJECT, [QUESTION], tools=tools)


def test_empty_lists_change_nothing(render):
    said = {"role": "assistant", "content": "Yes."}
    padded = {**said, "tool_calls": [], "function_call": None}
    for template in (PLAIN, WANTS_OBJECT):
        assert render(template, [QUESTION, padded], tools=[]) == render(template, [QUESTION, said])


def test_earlier_reasoning_reaches_the_template(render):
    turn = [QUESTION, {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}]
    assert render("{{ messages[-1].reasoning_content }}", turn) == "Hm."
    in_parts = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}{% endfor %}"
    )
    assert render(in_parts, turn) == "Rain?[THINK]Hm.[/THINK]Yes."


def test_legacy_functions_are_tool_calls(render):
    messages = [
        QUESTION,
        {"role": "assistant", "function_call": {"name": "time", "arguments": "{}"}},
        {"role": "function", "name": "time", "content": "Noon."},
    ]
    text = render(with_tools(" {{ c.id }} {{ c.function.arguments | tojson }}"), messages)
    assert re.search(r"calls time (\w+) {}\s+\(tool\1\) Noon", text)


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up(render):
    template = "[TOOL_CALLS]" + with_tools("={{ c.id }} {{ c.function.arguments | tojson }}")
    text = render(template, history(OSLO, NOW))
    ids = re.findall(r"=([a-zA-Z0-9]{9}) ", text)
    assert len(set(ids)) == 2 and re.findall(r"\(tool(\w+)\)", text) == ids


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_what_a_template_drops_is_written_in_the_models_format(tokenizer, render, family):
    template = f"{{# {family.template} #}}{PLAIN}"
    text = render(template, [*history(OSLO, NOW), QUESTION], tools=TOOLS)
    system, _, calls, results = re.split(r"\((?:system|user|assistant)\) ", text)[1:]
    plan = Dialect(tokenizer, chat_template=template).plan("", tool_use=AUTO, answer=None)
    assert json.dumps(TOOLS[0]["function"]) in system
    assert read_pieces(plan, calls) == Reply(calls=[OSLO, NOW])
    assert results.count("Wet.") == 2 and results.endswith("Rain?\n")


def test_tools_are_described_where_the_template_allows(render):
    text = render(PLAIN, [{"role": "system", "content": "Be brief."}, QUESTION], tools=TOOLS)
    assert re.fullmatch(r"\(system\) Be brief\.[^(]*Forecasts[^(]*<tool_call>[^(]*\(user.*\n", text)
    no_system = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    text = render(no_system + PLAIN, [QUESTION], tools=TOOLS)
    assert re.fullmatch(r"\(user\)[^(]*Forecasts[^(]*Rain\?\n", text)
    assert render(WANTS_OBJECT, [QUESTION], tools=TOOLS).count("Forecasts") == 1


def test_parallel_calls_pass_a_template_that_takes_one(render):
    check = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}"
    text = render(with_tools("{{ c.function.arguments | tojson }}", check), history(OSLO, NOW))
    assert "Oslo" in text and '"time"' in text


def test_the_template_for_tools_is_used_with_tools(tmp_path):
    templates = [
        {"name": "default", "template": PLAIN},
        {"name": "tool_use", "template": "<|tool_call|>" + WANTS_OBJECT},
    ]
    folder = write_byte_level(tmp_path, chat_template=templates)
    dialect = Dialect(Tokenizer(folder, trust_remote_code=False))
    assert dialect.render([QUESTION]) == "(user) Rain?\n"
    assert dialect.render([QUESTION], tools=TOOLS).startswith("<|tool_call|>[")
    assert "Granite" in str(dialect)


def test_a_model_without_a_template_fails_only_when_asked_to_chat(tmp_path):
    folder = write_byte_level(tmp_path, chat_template=None)
    dialect = Dialect(Tokenizer(folder, trust_remote_code=False))
    with pytest.raises(RequestError, match="no chat template"):
        dialect.render([QUESTION])


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "tools", "messages", "max_length"])
def test_template_variables_cannot_stand_in_for_options(render, name):
    with pytest.raises(RequestError, match=f"cannot set '{name}'"):
        render(PLAIN, [QUESTION], chat_template_kwargs={name: "x"})


@pytest.mark.parametrize(
    "message, reason",
    [
        ({"role": "user", "content": [{"type": "image_url"}]}, "'image_url'.*only text"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "'input_audio'.*only text"),
        ({"role": "user", "content": [{"type": "text"}]}, "'text' string"),
        ({"role": "assistant", "tool_calls": 7}, "must be a list"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "'name'"),
    ],
)
def test_a_bad_message_says_why(render, message, reason):
    with pytest.raises(RequestError, match=reason):
        render(PLAIN, [message])


def test_texts_without_an_image_reach_a_vision_models_template_as_one():
    """Llama 4's reads only the first part of a system message, and prints a tool's list."""
    parts = [{"type": "text", "text": "one. "}, {"type": "text", "text": "two."}]
    messages = [{"role": "system", "content": parts}]
    [message] = plain_conversation(messages, short_ids=False, modalities=["image"])
    assert message["content"] == "one. two."
