"""How each family of models writes tool calls. Prompts, parser and grammars all read this table."""

import json
import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

Pieces = tuple[str, ...]  # markers and punctuation; a model may leave out those that are blank

NAME = re.compile(r"[\w.:/-]*")  # what a name outside quotes is made of
SHORT_ID_LENGTH = 9
_ID_ALPHABET = string.ascii_letters + string.digits


class Body(Enum):
    """The shape of one call."""

    OBJECT = auto()  # {"name": "f", "arguments": {"a": 1}}
    NAMED = auto()  # f, the infix, then {"a": 1}
    PYTHON = auto()  # f(a=1)


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls read: opener, head, call, call_end, (separator, call, call_end)*, tail, closer."""

    name: str
    signs: Pieces  # a chat template that holds all of these uses this format
    body: Body
    openers: Pieces  # any one of them
    head: Pieces = ()
    call_end: Pieces = ()
    separator: Pieces
    tail: Pieces = ()
    closers: Pieces = ()  # any one of them, or none
    bare: bool = False  # at the very start of an answer, calls need no opener
    written_bare: bool = False  # and in a conversation's history they have none
    arguments_key: str = "arguments"
    infix: Pieces = ()
    id_marker: str | None = None  # may follow the name, with an id of the model's own
    short_ids: bool = False

    @property
    def markers(self) -> Pieces:
        """The pieces that are never part of an answer. Each may or may not be one token."""
        pieces = (
            *self.openers,
            *self.head,
            *self.infix,
            *self.call_end,
            *self.separator,
            *self.tail,
            *self.closers,
            self.id_marker or "",
        )
        return tuple(dict.fromkeys(each for each in pieces if re.fullmatch(r"<.+>|\[.+]", each)))

    def new_id(self) -> str:
        if self.short_ids:
            return "".join(secrets.choice(_ID_ALPHABET) for _ in range(SHORT_ID_LENGTH))
        return f"call_{secrets.token_hex(12)}"

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Names and arguments, as the model would have written them."""
        written = (self._write_one(*call) + "".join(self.call_end) for call in calls)
        opener = "" if self.written_bare else self.openers[0]
        return "".join([opener, *self.head, "".join(self.separator).join(written), *self.tail])

    def _write_one(self, name: str, arguments: Any) -> str:
        if self.body is Body.OBJECT:
            return to_json({"name": name, self.arguments_key: arguments})
        if self.body is Body.NAMED:
            return "".join([name, *self.infix, to_json(arguments)])
        if not isinstance(arguments, dict):
            return f"{name}({arguments})"
        keywords = (f"{key}={to_json(value)}" for key, value in arguments.items())
        return f"{name}({', '.join(keywords)})"


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _deepseek(words: str) -> str:
    """Its markers are spelt with a full-width bar, and a low block for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


HERMES = ToolFormat(
    name="Hermes",
    signs=("<tool_call>", '"name'),
    body=Body.OBJECT,
    openers=("<tool_call>",),
    head=("\n",),
    call_end=("\n", "</tool_call>"),
    separator=("\n", "<tool_call>", "\n"),
)
GRANITE = ToolFormat(
    name="Granite",
    signs=("<|tool_call|>",),
    body=Body.OBJECT,
    openers=("<|tool_call|>", "<tool_call>"),  # it is asked for the first, and writes either
    head=("[",),
    separator=(",", " "),
    tail=("]",),
    closers=("</tool_call>",),
    bare=True,  # a system message of the user's replaces the one that asks for an opener
)
LLAMA3 = ToolFormat(
    name="Llama 3",
    signs=("<|start_header_id|>", "ipython"),
    body=Body.OBJECT,
    openers=("<|python_tag|>",),
    separator=(";", " "),
    bare=True,
    written_bare=True,
    arguments_key="parameters",
)
LLAMA4_JSON = replace(
    LLAMA3,
    name="Llama 4 JSON",
    signs=("<|header_start|>", '"parameters"'),
    openers=("<|python_start|>", "<|python_end|>"),  # its template puts calls after the second
    separator=("\n",),
    closers=("<|python_end|>",),
)
PYTHONIC = ToolFormat(
    name="pythonic",
    signs=("<|header_start|>",),
    body=Body.PYTHON,
    openers=("<|python_start|>", "<|python_tag|>"),
    head=("[",),
    separator=(",", " "),
    tail=("]",),
    closers=("<|python_end|>",),
    bare=True,
    written_bare=True,
)
MISTRAL_ARRAY = ToolFormat(
    name="Mistral array",
    signs=("[TOOL_CALLS]",),
    body=Body.OBJECT,
    openers=("[TOOL_CALLS]",),
    head=(" ", "["),
    separator=(",", " "),
    tail=("]",),
    short_ids=True,
)
MISTRAL = ToolFormat(
    name="Mistral",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    body=Body.NAMED,
    openers=("[TOOL_CALLS]",),
    id_marker="[CALL_ID]",
    infix=("[ARGS]",),
    separator=("[TOOL_CALLS]",),
    short_ids=True,
)
DEEPSEEK_V31 = ToolFormat(
    name="DeepSeek V3.1",
    signs=(_deepseek("tool calls begin"),),
    body=Body.NAMED,
    openers=(_deepseek("tool calls begin"),),
    head=(_deepseek("tool call begin"),),
    infix=(_deepseek("tool sep"),),
    call_end=(_deepseek("tool call end"),),
    separator=(_deepseek("tool call begin"),),
    tail=(_deepseek("tool calls end"),),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="DeepSeek V3",
    signs=(*DEEPSEEK_V31.signs, "```json"),
    head=(*DEEPSEEK_V31.head, "function", _deepseek("tool sep")),
    infix=("\n```", "json", "\n"),
    call_end=("\n", "```", *DEEPSEEK_V31.call_end),
    separator=("\n", *DEEPSEEK_V31.head, "function", _deepseek("tool sep")),
)

# A format comes before any other whose signs its templates hold too.
TOOL_FORMATS = (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    MISTRAL,
    MISTRAL_ARRAY,
    GRANITE,
    HERMES,
    LLAMA4_JSON,
    PYTHONIC,
    LLAMA3,
)

# The parser names of vLLM and TensorRT-LLM. Where there are two formats, the template decides.
TOOL_FORMAT_NAMES = {
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "granite": (GRANITE,),
    "granite4": (HERMES,),
    "hermes": (HERMES,),
    "llama3_json": (LLAMA3,),
    "llama4_json": (LLAMA4_JSON,),
    "llama4_pythonic": (PYTHONIC,),
    "mistral": (MISTRAL, MISTRAL_ARRAY),
    "pythonic": (PYTHONIC,),
    "qwen3": (HERMES,),
}


def find_tool_format(
    template: str, among: Sequence[ToolFormat] = TOOL_FORMATS
) -> ToolFormat | None:
    return next((each for each in among if all(sign in template for sign in each.signs)), None)
