import json

import pytest
from pydantic import BaseModel

from tests.support.tiny_tokenizers import EOS, write_byte_level
from tokenmill import RequestError, SamplingParams, StructuredOutputsParams
from tokenmill.text.grammar import Grammars, compose, to_grammar
from tokenmill.text.tokenizer import Tokenizer


class Pet(BaseModel):
    age: int


TAGS = {
    "triggers": ["[f"],
    "structures": [{"begin": "[f=g]", "schema": Pet.model_json_schema(), "end": "[/f]"}],
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_byte_level(tmp_path_factory.mktemp("bytes")), trust_remote_code=False)


@pytest.fixture(scope="module")
def accepts(tokenizer):
    grammars = Grammars(tokenizer, frozenset([EOS]), tokenizer.size)

    def accepts(params, text):
        matcher = grammars.matcher(to_grammar(params))
        ids = tokenizer.encode(text, add_special_tokens=False)
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    return accepts


@pytest.mark.parametrize(
    "fields, good, bad",
    [
        ({"json": Pet}, '{"age": 3}', '{"age": "3"}'),
        ({"json": json.dumps(Pet.model_json_schema())}, '{\n  "age": 3\n}', "{}"),
        ({"json": {}}, "[1]", "[1"),
        ({"json_object": True}, '{"a": [null]}', "[1]"),
        ({"regex": r"^\d+/[a-c]$"}, "12/b", "١٢/b"),
        ({"regex": "a\nb"}, "a\nb", "ab"),
        ({"choice": ["yes", 'y"\\/', "🙂"]}, 'y"\\/', "y"),
        ({"choice": ["yes", "yes sir", "🙂"]}, "🙂", "yes🙂"),
        ({"grammar": 'start: "a" start "b" | "c"'}, "aacbb", "aacb"),
        ({"grammar": 'root ::= "x" [0-9]+'}, "x12", "x"),
        ({"grammar": '?start: "a"+'}, "aa", "b"),
        ({"structural_tag": TAGS}, 'hi [f=g]{"age":1}[/f] bye', "hi [f=g]{}[/f]"),
    ],
)
def test_each_kind_accepts_its_own_language(accepts, fields, good, bad):
    params = StructuredOutputsParams(**fields)
    assert accepts(params, good) and not accepts(params, bad)
    quoted = compose('start: "<" @inner', inner=params)
    assert accepts(quoted, "<" + good) and not accepts(quoted, "<" + bad)


@pytest.mark.parametrize("gap", ["  ", "\n\n", "\n" + " " * 17, "\t"])
def test_whitespace_is_capped_whatever_the_schema_asks(accepts, gap):
    """A9"""
    schema = {"type": "array", "x-guidance": {"whitespace_pattern": r"\s+"}}
    params = StructuredOutputsParams(json=schema)
    assert accepts(params, "[1, 2]") and not accepts(params, f"[1,{gap}2]")


def chained_schema(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    "fields, reason",
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json": {"enum": []}}, "Unsatisfiable"),
        ({"regex": "(a"}, "invalid regex"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "(a{1000}){1000}"}, "too many expressions"),
        ({"grammar": "start: nothing"}, "nothing"),
        ({"grammar": '{"grammars": 3}'}, "llguidance's"),
        ({"structural_tag": {"structures": [{"begin": "a"}]}}, "triggers"),
        # These two overflow llguidance's stack.
        ({"json": chained_schema(10_000)}, "nested too deeply"),
        (
            {"grammar": "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(40_000))},
            "nested too deeply",
        ),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_the_reason(accepts, fields, reason):
    with pytest.raises(RequestError, match=reason):
        accepts(StructuredOutputsParams(**fields), "")


def test_a_large_schema_that_is_shallow_compiles(accepts):
    schema = {"properties": {f"key{i}": {"type": "integer"} for i in range(300)}}
    assert accepts(StructuredOutputsParams(json=schema), '{"key7": 1}')


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


@pytest.mark.parametrize(
    "fields, message",
    [
        ({}, "got none"),
        ({"regex": "a", "json_object": True}, "got json_object and regex"),
        ({"regexp": "a"}, "did you mean 'regex'"),
        ({"json": "{not json"}, "JSON object"),
        ({"json": nested(65)}, "64 deep"),
        ({"json": {"const": float("nan")}}, "JSON object"),
        ({"regex": "a\ud800"}, "string"),
    ],
)
def test_malformed_parameters_are_refused_at_once(fields, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(structured_outputs=fields)


def test_the_deepest_schema_allowed_compiles(accepts):
    assert accepts(StructuredOutputsParams(json=nested(64)), "[[1]]")
