"""Schemas, patterns and grammars, in the one form that llguidance compiles."""

import functools
import json
import threading
from collections.abc import Mapping
from typing import Any

from llguidance import (
    LLMatcher,
    LLParserLimits,
    LLTokenizer,
    StructTag,
    grammar_from,
    regex_to_lark,
)

from tokenmill.config.structured import StructuredOutputsParams
from tokenmill.errors import RequestError
from tokenmill.text.grammar_trial import check_survivable
from tokenmill.text.tokenizer import Tokenizer

# Between two JSON tokens. Given more freedom, some models write whitespace until their cap.
JSON_WHITESPACE = r" |\n[ \t]{0,16}"
_CACHED_GRAMMARS = 64
_LONGEST_REASON = 500
_TRIAL_TOKENS = 4

Part = dict[str, Any]  # one of llguidance's "grammars"


def to_grammar(params: StructuredOutputsParams) -> str:
    """llguidance's JSON, in which the first of "grammars" is the root."""
    return json.dumps({"grammars": _parts(params)})


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a Lark rule that matches `schema`."""
    return "%json " + json.dumps(_with_whitespace_cap(schema))


def compose(lark: str, **named: StructuredOutputsParams) -> StructuredOutputsParams:
    """A Lark grammar that refers to others as `@name`."""
    parts: list[Part] = [{"lark_grammar": lark}]
    for name, params in named.items():
        root, *others = _parts(params)
        parts += [{**root, "name": name}, *others]
    return StructuredOutputsParams(grammar=json.dumps({"grammars": parts}))


class Grammars:
    """Compiles grammars for one vocabulary, of `vocab_size` ids. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: frozenset[int], vocab_size: int) -> None:
        self.eos_ids = eos_ids
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._vocabulary: LLTokenizer | None = None
        self._loading = threading.Lock()
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def matcher(self, grammar: str) -> LLMatcher:
        """A matcher at the grammar's start. A new grammar can take a second to compile."""
        return self._compiled(grammar).deep_copy()

    def load_vocabulary(self) -> LLTokenizer:
        """The first call holds the interpreter for up to a second, so a server makes it early."""
        with self._loading:
            if self._vocabulary is None:
                self._vocabulary = self._read_vocabulary()
            return self._vocabulary

    def _compile(self, grammar: str) -> LLMatcher:
        check_survivable(grammar)
        if self._spells_added_token(grammar):
            grammar = _without_forcing(grammar)
        limits = LLParserLimits(verbose_errors=False)  # they would quote the answer so far
        matcher = LLMatcher(self.load_vocabulary(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if (trial := _walk_a_little(matcher.deep_copy(), self.eos_ids)).is_error():
            raise RequestError(f"the structured output cannot be compiled: {error_of(trial)}")
        return matcher

    def _spells_added_token(self, grammar: str) -> bool:
        unescaped = grammar.replace("\\", "")
        added = self._tokenizer.hf.get_added_vocab()
        texts = (json.dumps(text)[1:-1].replace("\\", "") for text in added if text.strip())
        return any(text in unescaped for text in texts)

    def _read_vocabulary(self) -> LLTokenizer:
        backend = getattr(self._tokenizer.hf, "backend_tokenizer", None)
        if backend is None or not self.eos_ids:
            raise RequestError(
                "structured output needs a tokenizer.json and an end-of-sequence token"
            )
        described = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        added = described["added_tokens"]  # the model may have no logits for the last of them
        described["added_tokens"] = [token for token in added if token["id"] < self._vocab_size]
        try:
            return LLTokenizer(json.dumps(described), self._vocab_size, sorted(self.eos_ids))
        except ValueError as error:
            raise RequestError(f"structured output cannot use this tokenizer: {error}") from None


def error_of(matcher: LLMatcher) -> str:
    """Without the lines that quote the grammar."""
    first, *others = matcher.get_error().split("\n")
    causes = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    return "".join([first[:_LONGEST_REASON], *causes[:1]])


def _walk_a_little(matcher: LLMatcher, eos_ids: frozenset[int]) -> LLMatcher:
    """A grammar that is too costly fails here, and not in a step that others are waiting for."""
    for _ in range(_TRIAL_TOKENS):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        token = allowed.bit_length() - 1
        if matcher.is_stopped() or token in eos_ids:
            break
        matcher.consume_token(token)
    return matcher


def _without_forcing(grammar: str) -> str:
    """llguidance tokenizes text that must follow, and then refuses an added token among that."""
    root, *others = json.loads(grammar)["grammars"]
    name = root.get("name") or "unforced"
    outer = {"lark_grammar": f'%llguidance {{"no_forcing": true}}\nstart: @{name}'}
    return json.dumps({"grammars": [outer, {**root, "name": name}, *others]})


def _parts(params: StructuredOutputsParams) -> list[Part]:
    if params.json or params.json_object:
        schema = json.loads(params.json) if params.json else {"type": "object"}
        return [{"json_schema": _with_whitespace_cap(schema)}]
    if params.regex:
        return [{"lark_grammar": f"start: /{regex_to_lark(params.regex, use_ascii='d')}/"}]
    if params.choice:
        options = (json.dumps(text, ensure_ascii=False) for text in params.choice)
        return [{"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(options)}"}]
    if params.grammar:
        return _read_grammar(params.grammar)
    return _read_grammar(_structural_grammar(json.loads(params.structural_tag)))


def _with_whitespace_cap(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {**schema, "x-guidance": {"whitespace_pattern": JSON_WHITESPACE}}


def _read_grammar(text: str) -> list[Part]:
    if not text.lstrip().startswith("{"):
        try:
            return [{"lark_grammar": grammar_from("gbnf", text) if "::=" in text else text}]
        except ValueError as error:
            raise RequestError(f"the grammar is neither Lark nor GBNF: {error}") from None
    try:
        parts = [dict(part) for part in json.loads(text)["grammars"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        parts = []
    if not parts:
        raise RequestError('a grammar in JSON must be llguidance\'s: {"grammars": [{...}]}')
    return parts


def _structural_grammar(spec: dict[str, Any]) -> str:
    try:
        tags = [
            StructTag(
                trigger=next(each for each in spec["triggers"] if tag["begin"].startswith(each)),
                begin=tag["begin"],
                grammar=_with_whitespace_cap(tag.get("schema") or {}),
                end=tag["end"],
            )
            for tag in spec["structures"]
        ]
        return StructTag.to_grammar(tags)
    except (LookupError, TypeError, AttributeError, StopIteration, AssertionError):
        raise RequestError(
            "a structural tag needs 'triggers', and 'structures' that each have a 'schema', "
            "an 'end', and a 'begin' that starts with a trigger"
        ) from None
