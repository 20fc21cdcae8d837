import json
import random
import re
import tracemalloc

import pytest

from tests.text.replies.samples import (
    AUTO,
    CALL_BEGIN,
    CALL_END,
    CALLS_BEGIN,
    FAMILIES,
    MARKERS,
    NOW,
    OSLO,
    SEP,
    WEATHER,
    Reply,
    collect,
    read,
    read_pieces,
)
from tokenmill.config.structured import StructuredOutputsParams
from tokenmill.errors import SettingsError
from tokenmill.text.replies import ToolUse


@pytest.fixture
def plan_of(dialect_of):
    def make(family, tool_use=AUTO, answer=None):
        template = FAMILIES.get(family, family).template
        return dialect_of(template).plan("", tool_use=tool_use, answer=answer)

    return make


def test_each_format_is_picked_from_its_template_and_read(family, plan_of):
    """A7, A8"""
    assert read(plan_of(family), family.one()) == Reply(calls=[OSLO])
    assert read(plan_of(family), "\n" + family.two() + "\n") == Reply(calls=[OSLO, NOW])


def test_markers_and_brackets_in_strings_do_not_end_a_call(family, plan_of):
    city = "".join(MARKERS) + "\n```\n}])'\"\\ é"
    reply = read_pieces(plan_of(family), family.two(json.dumps(city, ensure_ascii=False)))
    assert [json.loads(arguments) for _, arguments in reply.calls] == [{"city": city}, {}]
    assert not reply.content


def test_a_call_cut_by_the_cap_leaks_nothing(family, plan_of):
    """A7"""
    plan, text = plan_of(family, ToolUse([WEATHER], required=True, parallel=False)), family.one()
    for cut in range(len(text)):
        reply = read_pieces(plan, text[:cut], complete=False)
        assert not reply.content
        assert all(name == "weather" and OSLO[1].startswith(part) for name, part in reply.calls)
    assert reply.calls


@pytest.mark.parametrize("name", [name for name in FAMILIES if "pythonic" not in name])
def test_json_arguments_come_as_they_are_written(name, plan_of):
    text = FAMILIES[name].one()
    events = plan_of(name).new_parser().push(text[: text.index("lo")])
    assert collect(events).calls == [("weather", '{"city": "Os')]


@pytest.mark.parametrize("name", [name for name in FAMILIES if "bare" not in name])
def test_prose_around_calls_is_content(name, plan_of):
    reply = read(plan_of(name), f"Let me see.\n\n{FAMILIES[name].one()} time will tell.")
    assert reply == Reply("Let me see. time will tell.", [OSLO])


@pytest.mark.parametrize(
    "text",
    [
        "  Plain text, <b>bold</b> and [1].\n",
        '{"name": "Ada", "parameters": {"age": 36}}',
        '{"name": "weather", "rainy": true}',
        '{"name": "time"}',
        '[{"name": "time"}]',
        '{"type": "cat"} or {braces',
        '{"name": "weather"',
        "[weather] is [print(1)]",
        "[print(1)]",
        "[weather(city=paris)] needs quotes",
        "[weather(city='Oslo'",
        "weather(city='Oslo')",
        "a <tool_ca",
        "[",
        "",
    ],
)
def test_text_that_only_looks_like_a_call_is_content(family, plan_of, text):
    assert read_pieces(plan_of(family), text) == Reply(text)
    assert read_pieces(plan_of(family), [text], complete=False) == Reply(text)


def test_json_that_is_no_call_is_not_held_back(plan_of):
    events = plan_of("llama3").new_parser().push('{"title": "Dune", "ye')
    assert collect(events).content == '{"title": "Dune", "ye'


@pytest.mark.parametrize(
    "name, text",
    [
        ("hermes", '<tool_call>{"name": "time"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "time", "arguments": null}'),
        ("hermes", '<tool_call>{"name": "time", "arguments": ""}'),
        ("hermes", '<tool_call>{"name": "time", "arguments": {\n }}'),
        ("llama3", '<|python_tag|>{"name": "time"}'),
        ("mistral", "[TOOL_CALLS]time[ARGS]"),
        ("deepseek v3", f"{CALLS_BEGIN}{CALL_BEGIN}function{SEP}time\n```json\n```{CALL_END}"),
        ("deepseek v3.1", f"{CALLS_BEGIN}{CALL_BEGIN}time{CALL_END}"),
    ],
)
def test_no_arguments_are_an_empty_object(plan_of, name, text):
    """A7"""
    assert read(plan_of(name), text) == Reply(calls=[NOW])


@pytest.mark.parametrize(
    "name, text",
    [
        ("hermes", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>'),
        ("hermes", r'<tool_call>{"name": "weather", "arguments": "{\"city\": \"Oslo\"}"}'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}}\n</tool_call>'),
        ("hermes", '<tool_call>{{"name": "weather", "arguments": {"city": "Oslo"}}}</tool_call>'),
        ("granite", '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}},\n]'),
        ("pythonic", '[weather(city="Oslo"),]'),
        ("llama3", '{"name": "weather", "parameters": {"city": "Oslo"}};\n'),
        ("granite", '<tool_call> {"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'),
        ("llama3", '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'),
        ("llama3", '{\n  "name": "weather",\n  "arguments": {"city": "Oslo"}\n}'),
        ("mistral", '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}'),
        (
            "mistral array",
            '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]',
        ),
    ],
)
def test_small_departures_from_a_format_are_understood(plan_of, name, text):
    assert read(plan_of(name), text) == Reply(calls=[OSLO])


def test_a_comma_may_stand_between_calls_or_begin_prose(plan_of):
    llama = FAMILIES["llama3 bare"]
    assert read(plan_of(llama), llama.two().replace(";", ",")) == Reply(calls=[OSLO, NOW])
    assert read(plan_of(llama), llama.one() + ", I hope.") == Reply(", I hope.", [OSLO])


def test_a_broken_call_keeps_its_text_but_not_its_markers(plan_of):
    assert read(plan_of("llama3"), "<|python_tag|>print(1)") == Reply("print(1)")
    text = '<tool_call>{"name": "weather", "arguments": {"city": 1</tool_call>'
    assert read(plan_of("hermes"), text) == Reply(calls=[("weather", '{"city": 1')])
    assert read(plan_of("hermes"), "<tool_call>{oops}</tool_call>") == Reply("{oops}")


@pytest.mark.parametrize(
    "source, value",
    [
        ("a=True, b=None, c=false,", {"a": True, "b": None, "c": False}),
        ("from=-1.5e3, to=(1, 2,), by={'k': [],}", {"from": -1500, "to": [1, 2], "by": {"k": []}}),
        (r"""a='it\'s "x"\n\x41\d\U0001F600'""", {"a": 'it\'s "x"\nA\\d😀'}),
        ('a="""two\nlines""", b=""', {"a": "two\nlines", "b": ""}),
        ('**{"odd key": "True"}', {"odd key": "True"}),
    ],
)
def test_python_literals_become_json(plan_of, source, value):
    [(_, arguments)] = read(plan_of("pythonic"), f"[weather({source})]").calls
    assert json.loads(arguments) == value


@pytest.mark.parametrize("source", ["a=len('x')", "1, 2", "a=NaN", "a=1 2", r"a='\UFFFFFFFF'"])
def test_python_that_is_more_than_literals_is_content(plan_of, source):
    text = f"[weather({source})]"
    assert read(plan_of("pythonic"), text) == Reply(text)


def test_deep_nesting_never_raises(family, plan_of):
    nested = "[" * 10_000 + "]" * 10_000
    reply = read_pieces(plan_of(family), [family.one(nested)])
    assert nested in (reply.calls[0][1] if reply.calls else reply.content)


def test_any_jumble_reads_the_same_wherever_it_is_cut(family, dialect_of):
    """A7"""
    rng = random.Random(0)
    plan = dialect_of(family.template + "<think>").plan("", tool_use=AUTO, answer=None)
    words = [*re.findall(r"<[^<>]+>|\[[A-Z_]+]|\w+|\W", family.two()), "<think>", "</think>", "\\"]
    for _ in range(150):
        text = "".join(rng.choice(words) if rng.random() < 0.1 else word for word in words[:-3])
        complete = rng.random() < 0.7
        whole = read_pieces(plan, [text], complete=complete)
        assert read_pieces(plan, text, complete=complete) == whole


def test_a_piece_does_not_copy_what_came_before_it(plan_of):
    parser = plan_of("hermes").new_parser()
    parser.push('<tool_call>{"name": "weather", "arguments": {"city": "' + "x" * 1_000_000)
    tracemalloc.start()
    parser.push("more")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000


def test_a_constrained_answer_is_not_searched_for_markers(family, plan_of):
    plan = plan_of(family, answer=StructuredOutputsParams(json_object=True))
    answer = json.dumps({"name": "".join(MARKERS)}, ensure_ascii=False)
    assert read_pieces(plan, answer) == Reply(answer)
    assert read_pieces(plan, family.two()) == Reply(calls=[OSLO, NOW])


def test_mistral_ids_are_nine_letters_or_digits(plan_of):
    start = plan_of("mistral").new_parser().push(FAMILIES["mistral"].one())[0]
    assert re.fullmatch("[a-zA-Z0-9]{9}", start.id)


def test_a_parser_name_overrules_the_template(dialect_of):
    for template, name in [("<|tool_call|>", "mistral array"), ("[TOOL_CALLS][ARGS]", "mistral")]:
        plan = dialect_of(template, tool_format="mistral").plan("", tool_use=AUTO, answer=None)
        assert read(plan, FAMILIES[name].one()) == Reply(calls=[OSLO])
    with pytest.raises(SettingsError, match=r"'herpes'.*hermes"):
        dialect_of(None, tool_format="herpes")
    with pytest.raises(SettingsError, match="deepseek_r1"):
        dialect_of(None, reasoning="deep")
