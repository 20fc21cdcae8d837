import functools
import json
import random
import subprocess
import sys
from dataclasses import replace

import jsonschema
import pytest

from tests.support.tiny_tokenizers import EOS
from tests.text.replies.samples import AUTO, FAMILIES, NOW, OSLO, TIME, WEATHER, read_pieces
from tokenmill.config.structured import StructuredOutputsParams
from tokenmill.errors import RequestError
from tokenmill.text.grammar import Grammars, to_grammar
from tokenmill.text.replies import Dialect, Tool, ToolUse

REQUIRED = replace(AUTO, required=True)
NAMED = ToolUse([WEATHER], required=True, parallel=False)
AT_MOST_ONE = replace(AUTO, parallel=False)
STRICT = replace(AUTO, tools=[replace(WEATHER, strict=True), TIME])
NONE = replace(AUTO, forbidden=True)
PERSON = StructuredOutputsParams(
    json={"properties": {"name": {"type": "string"}}, "additionalProperties": False}
)
PROSE = ["", "Sunny <b>today</b>.\n", '{"name": "Ada"}', "[1] [weather]"]
HERMES = FAMILIES["hermes"]

SMALL = {"type": "integer", "minimum": 0, "maximum": 9}
AWKWARD = [
    Tool(
        "plot",
        {
            "$defs": {"point": {"type": "array", "items": SMALL, "maxItems": 2}},
            "properties": {
                "from": {"$ref": "#/$defs/point"},
                "label": {"type": "string", "maxLength": 4},
                "open": {"type": ["boolean", "null"]},
            },
            "required": ["label"],
        },
    ),
    Tool("plot-all", {"properties": {"n": SMALL, "next": {"$ref": "#"}}}),
    Tool("odd", {"properties": {"two words": SMALL}, "required": ["two words"]}),
    TIME,
]


@functools.cache
def grammars_of(tokenizer):
    return Grammars(tokenizer, frozenset([EOS]), tokenizer.size)


class Bound:
    """A request's plan, with its grammar compiled."""

    def __init__(self, tokenizer, template, tool_use=None, answer=None, prompt=""):
        dialect = Dialect(tokenizer, chat_template=template)
        self.tokenizer = tokenizer
        self.plan = dialect.plan(prompt, tool_use=tool_use, answer=answer)
        self.start = grammars_of(tokenizer).matcher(to_grammar(self.plan.structured_outputs))

    def allows(self, text, *, spelt=False):
        matcher = self.start.deep_copy()
        pieces = self.tokenizer.encode_batch(
            list(text) if spelt else [text], add_special_tokens=False
        )
        tokens = [token for piece in pieces for token in piece]
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*tokens, EOS]
        )

    def walk(self, rng):
        """A random reply, as the server would decode and read it."""
        matcher, tokens = self.start.deep_copy(), []
        while EOS not in tokens[-1:]:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            tokens.append(rng.choice(allowed))
            assert matcher.consume_token(tokens[-1])
        shown = self.tokenizer.shown(tokens, self.tokenizer.special_ids - self.plan.shown_tokens)
        return read_pieces(self.plan, self.tokenizer.decode(shown, skip_special_tokens=False))


@pytest.fixture(params=["special", "added", "text"])
def bind(request, tokenizer_with):
    return functools.partial(Bound, tokenizer_with(request.param))


def test_required_allows_calls_and_nothing_else(family, bind):
    """A8"""
    bound = bind(family.template, REQUIRED)
    assert bound.allows(family.one()) and bound.allows(family.two())
    assert not any(map(bound.allows, [*PROSE, family.one("7"), family.one() + "Done."]))


def test_a_named_function_is_called_once(family, bind):
    """A8"""
    bound = bind(family.template, NAMED)
    assert bound.allows(family.one())
    assert not bound.allows(family.two())
    assert not bound.allows(family.one().replace("weather", "time"))


def test_auto_leaves_prose_free_but_binds_calls(family, bind):
    bound = bind(family.template, STRICT)
    assert all(map(bound.allows, [*PROSE, family.two(), "\n" + family.one()]))
    assert not bound.allows(family.one("7"))
    assert not bound.allows(family.one("7"), spelt=True)


def test_granite_needs_no_opener_unless_the_answer_could_be_a_list_too(bind):
    granite = FAMILIES["granite"]
    good, bad = (granite.two(city).removeprefix("<|tool_call|>") for city in ('"Oslo"', "7"))
    strict = bind(granite.template, STRICT)
    assert strict.allows(good) and not strict.allows(bad)
    assert read_pieces(strict.plan, good).calls == [OSLO, NOW]
    listing = bind(granite.template, STRICT, StructuredOutputsParams(json={"type": "array"}))
    assert read_pieces(listing.plan, bad).content == bad


def test_a_call_may_follow_prose(bind):
    bound = bind(HERMES.template, STRICT)
    assert bound.allows("Let me see.\n" + HERMES.one())
    assert not bound.allows("Let me see.\n" + HERMES.one().replace("weather", "other"))


def test_without_parallel_calls_there_is_at_most_one(family, bind):
    """A8"""
    bound = bind(family.template, AT_MOST_ONE)
    assert bound.allows("No need.") and bound.allows(family.one())
    assert not bound.allows(family.two()) and not bound.allows(family.one() + family.one())


def test_under_none_no_call_can_start(family, bind):
    """A8"""
    bound = bind(family.template, NONE)
    assert all(map(bound.allows, PROSE))
    assert not bound.allows(family.one()) and not bound.allows(family.one(), spelt=True)
    assert bound.plan.new_parser() is None


def test_under_auto_a_withheld_tool_cannot_be_called(family, bind):
    """A8"""
    bound = bind(family.template, replace(AUTO, tools=[WEATHER], withheld=["time"]))
    assert all(map(bound.allows, [*PROSE, family.one()]))
    assert not bound.allows(family.two())
    assert not bound.allows(family.one().replace("weather", "time"))


@pytest.mark.parametrize("start", [r'"name": "w\u0065ather"', r'"n\u0061me": "weather"', ", NAME"])
def test_what_the_grammar_takes_for_prose_is_not_read_as_a_call(bind, start):
    bound = bind(FAMILIES["llama3"].template, STRICT)
    text = "{" + start.replace("NAME", '"name": "weather"') + ', "parameters": {"city": 7}}'
    assert bound.allows(text) and not read_pieces(bound.plan, text).calls


def test_tools_with_a_schema_allow_a_call_or_the_answer(family, bind):
    bound = bind(family.template, AUTO, PERSON)
    assert all(map(bound.allows, [family.two(), '{"name": "Ada"}', '{\n  "name": "weathe"\n}']))
    assert not any(map(bound.allows, ["Hello.", '{"name": 7}', family.one("7")]))


@pytest.mark.parametrize("start, end", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
@pytest.mark.parametrize(
    "tool_use, answer, good, bad",
    [
        (None, PERSON, '{"name": "Ada"}', "Ada"),
        (None, StructuredOutputsParams(choice=["yes", "no"]), "no", "maybe"),
        (NAMED, None, HERMES.one(), "Sunny."),
        (AT_MOST_ONE, None, HERMES.one(), HERMES.two()),
        (NONE, None, "Sunny.", HERMES.one()),
    ],
)
def test_the_answer_is_bound_and_not_the_thinking(bind, start, end, tool_use, answer, good, bad):
    """A11"""
    free, opened, closed = (
        bind(HERMES.template + start, tool_use, answer, prompt)
        for prompt in ("", f"{start}\n", f"{start}\n\n{end}\n\n")
    )
    thoughts = f"\nIs 1 < 2? {{Yes}}.\n{end}\n\n"
    for bound, before in [(free, ""), (free, start + thoughts), (opened, thoughts), (closed, "")]:
        assert bound.allows(before + good) and not bound.allows(before + bad)
    assert not opened.allows("Hm.")
    if answer or tool_use.required:
        assert not closed.allows(start + thoughts + good)


def test_whatever_the_masks_allow_is_read_as_valid_calls(family, bind):
    """A8"""
    bound, rng = bind(family.template, replace(REQUIRED, tools=AWKWARD)), random.Random(0)
    schemas = {tool.name: tool.parameters or {"maxProperties": 0} for tool in AWKWARD}
    called = set()
    for _ in range(25):
        reply = bound.walk(rng)
        assert reply.calls
        for name, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), {**schemas[name], "type": "object"})
            called.add(name)
    assert len(called) > 2


def test_plain_auto_needs_no_grammar(dialect_of):
    assert dialect_of(None).plan("", tool_use=AUTO, answer=None).structured_outputs is None
    assert dialect_of(None).plan("", tool_use=None, answer=PERSON).structured_outputs is PERSON


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"city": {"type": "array", "uniqueItems": True}}},
        {"properties": {"city": {"$ref": "#/$defs/missing"}}},
        {"properties": 7, "required": 7},
        {"type": "string"},
    ],
)
def test_a_schema_that_cannot_be_compiled_fails_only_where_it_was_insisted_on(bind, parameters):
    tool = Tool("weather", parameters)
    lenient = bind(HERMES.template, ToolUse([tool, TIME], required=False, parallel=False))
    assert lenient.allows(HERMES.one())
    assert not lenient.allows(HERMES.one().replace("weather", "time"))
    for tool_use in replace(NAMED, tools=[tool]), replace(AUTO, tools=[replace(tool, strict=True)]):
        with pytest.raises(RequestError, match="tool 'weather' cannot be enforced"):
            bind(HERMES.template, tool_use)


CHAIN_AFTER_A_FAULT = """
from concurrent.futures import ThreadPoolExecutor
from tokenmill.text.replies.arguments import Tool, ToolUse, enforced_schemas

links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}
chain = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": links | {"9000": {}}}
tools = [Tool("broken", {"$ref": "#/$defs/missing"}), Tool("chain", chain)]
outcome = ThreadPoolExecutor().submit(enforced_schemas, ToolUse(tools, False, False))
print(repr(outcome.exception()))
"""


def test_a_chain_of_references_cannot_hide_behind_a_broken_tool_and_overflow_the_stack():
    command = [sys.executable, "-c", CHAIN_AFTER_A_FAULT]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "RequestError" in printed and "too deeply" in printed


def test_definitions_are_not_copied_for_each_of_many_keywords(bind):
    definitions = {f"d{n}": {"type": "string", "title": "x" * 100} for n in range(100)}
    properties = {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in range(100)}
    tool = Tool("f", {"properties": properties, "$defs": definitions})
    bound = bind(FAMILIES["pythonic"].template, replace(NAMED, tools=[tool]))
    assert bound.allows('[f(**{"p7": "x"})]') and not bound.allows('[f(**{"p7": 7})]')


def test_a_call_that_cannot_be_made_is_refused(dialect_of):
    mistral = dialect_of(FAMILIES["mistral"].template)
    with pytest.raises(RequestError, match="no tool to call"):
        mistral.plan("", tool_use=replace(NAMED, tools=[]), answer=None)
    with pytest.raises(RequestError, match="cannot call a tool named 'a b'"):
        mistral.plan("", tool_use=replace(NAMED, tools=[Tool("a b", None)]), answer=None)
