"""The arguments that a tool takes, as rules in Lark."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

from tokenmill.config.structured import MAX_GRAMMAR_LENGTH
from tokenmill.errors import RequestError
from tokenmill.text.grammar import json_rule
from tokenmill.text.grammar_trial import check_survivable
from tokenmill.text.replies.pythonic import KEYWORD
from tokenmill.text.replies.tools import Tool, ToolUse
from tokenmill.text.tool_formats import to_json

Schema = Mapping[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_PLAIN_KEYS = {"type", "properties", "required", "title", "description", "$schema", *_DEFINITIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_MOST_COPIED = MAX_GRAMMAR_LENGTH // 8  # characters


def enforced_schemas(tool_use: ToolUse) -> list[Schema]:
    """One that cannot be compiled is an error if it was insisted on, and otherwise any object."""
    schemas = [_schema_of(tool) for tool in tool_use.tools]
    rules = tuple(map(json_rule, schemas))
    if (length := sum(map(len, rules))) > MAX_GRAMMAR_LENGTH:
        raise RequestError(
            f"the tools' parameters have {length} characters; "
            f"at most {MAX_GRAMMAR_LENGTH} can be enforced"
        )
    enforced: list[Schema] = []
    for tool, schema, fault in zip(tool_use.tools, schemas, _faults(rules), strict=True):
        if schema["type"] != "object":
            fault = "their type must be 'object'"
        if fault and (tool.strict or tool_use.required):
            raise RequestError(f"the parameters of tool {tool.name!r} cannot be enforced: {fault}")
        enforced.append({"type": "object"} if fault else schema)
    return enforced


def keyword_rules(rule: str, schema: Schema) -> dict[str, str]:
    """Rules for `a=1, b="x"`, with values in JSON. Other schemas are written `**{...}`."""
    if not _fits_keywords(schema):
        return {rule: f'"**" {json_rule(schema)}'}
    definitions = _definitions(schema)
    rules = {}
    some, may_be_none = "", True  # `some` is the rule for one or more of the arguments so far
    for index, (key, value) in enumerate(schema.get("properties", {}).items()):
        this, required = f"{rule}_{index}", key in schema.get("required", ())
        needed = definitions if "$ref" in json.dumps(value) else {}
        rules[this] = f"{to_json(key + '=')} {json_rule({**value, **needed})}"
        options = [f'{some} (", " {this}){"" if required else "?"}'] if some else []
        some = f"{rule}_to_{index}"
        rules[some] = " | ".join([*options, this] if may_be_none else options)
        may_be_none &= not required
    return {rule: some + "?" * may_be_none if some else '""', **rules}


def _schema_of(tool: Tool) -> dict[str, Any]:
    """A tool that lists its parameters gets no others, unless its schema asks for them."""
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    if "properties" in schema and _lists_its_keys(schema):
        schema["additionalProperties"] = False
    return schema


def _definitions(schema: Schema) -> Schema:
    return {key: schema[key] for key in _DEFINITIONS if key in schema}


def _lists_its_keys(schema: Schema) -> bool:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_KEYS
        and isinstance(properties, Mapping)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )


def _fits_keywords(schema: Schema) -> bool:
    rest = dict(schema)
    # Each property that has a reference gets its own copy of the definitions.
    copies = json.dumps(schema.get("properties")).count("$ref")
    return (
        rest.pop("additionalProperties", True) is False
        and _lists_its_keys(rest)
        and copies * len(json.dumps(_definitions(schema))) <= _MOST_COPIED
        and not _OTHER_REFERENCE.search(json.dumps(rest))
        and all(
            KEYWORD.fullmatch(key) and isinstance(value, Mapping)
            for key, value in rest.get("properties", {}).items()
        )
    )


@functools.lru_cache(64)
def _faults(rules: Sequence[str]) -> list[str]:
    """For each rule, why it cannot be compiled; empty if it can."""
    return [_fault(f"start: {rule}") for rule in rules]


def _fault(grammar: str) -> str:
    check_survivable(grammar)  # one by one, as a trial of several would stop at the first fault
    report = LLMatcher.validate_grammar(grammar)
    return re.sub(r"^at \S+ ", "", report.partition("\n")[0])[:500]
