"""The grammar of a whole reply: free reasoning, then calls, prose or a constrained answer.

llguidance's lexer takes the longest lexeme and never goes back. So whatever interrupts prose must
be one lexeme that ends just where prose is no longer allowed; beside JSON, lexemes must be as
short as JSON's own.
"""

from collections.abc import Iterable, Mapping

from tokenmill.config.structured import StructuredOutputsParams
from tokenmill.errors import RequestError
from tokenmill.text.grammar import JSON_WHITESPACE, compose, json_rule
from tokenmill.text.replies.arguments import enforced_schemas, keyword_rules
from tokenmill.text.replies.calls import ARGUMENT_KEYS
from tokenmill.text.replies.cursor import BLANKS
from tokenmill.text.replies.reasoning import ReasoningFormat
from tokenmill.text.replies.tools import ToolUse
from tokenmill.text.tool_formats import NAME, Body, Pieces, ToolFormat, to_json

_TERMINALS = {
    "ANY": "/(?s:.*)/",
    "BLANKS": r"/[ \t\r\n]*/",
    "SPACE": f"/{JSON_WHITESPACE}/",
    "NEWLINES": r"/\n{1,2}/",
}
_TYPE_MEMBER = ('"type"', ":", '"function"')  # Llama may write this before the name


class ReplyGrammar:
    """`tokens` has the ids of the markers that are added tokens.

    llguidance never takes most such tokens for their text, so they are named by id.
    """

    def __init__(
        self,
        tokens: Mapping[str, int],
        tool_format: ToolFormat,
        reasoning: ReasoningFormat | None,
        *,
        opened: bool,
    ) -> None:
        self._tokens = tokens
        self._format = tool_format
        self._reasoning = reasoning
        self._opened = opened
        self._rules = dict(_TERMINALS)

    def build(
        self, tool_use: ToolUse | None, answer: StructuredOutputsParams | None
    ) -> StructuredOutputsParams:
        if tool_use and not tool_use.forbidden:
            self._add_calls(tool_use)
        if tool_use and tool_use.required:
            answer = None
        if tool_use and not tool_use.required and not answer:
            start = self._free_reply(tool_use)
        else:
            start = self._bound_reply(tool_use, answer)
        rules = {"start": start, **self._rules}
        lark = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
        return compose(lark, answer=answer) if answer else compose(lark)

    def _bound_reply(self, tool_use: ToolUse | None, answer: StructuredOutputsParams | None) -> str:
        options = ["@answer"] if answer else []
        if tool_use and not tool_use.forbidden:
            opener = _either(map(self._piece, self._format.openers))
            options.append(f"{opener}{'?' * self._format.bare} calls")
        if not self._reasoning:
            return _either(options)
        thinking = f"{self._thoughts(self._reasoning)} NEWLINES?"
        if not self._opened:
            thinking = f"({self._piece(self._reasoning.start)} {thinking})?"
        return f"{thinking} {_either(options)}"

    def _free_reply(self, tool_use: ToolUse) -> str:
        layout, tags = self._format, self._reasoning
        names = [self._name(tool.name) for tool in tool_use.tools]
        not_prose = [f"ANY {_either(map(to_json, layout.openers))}"]
        if layout.bare:
            shown = _either([*names, *map(self._name, tool_use.withheld)])
            not_prose.append(f"BLANKS {self._bare_beginning(shown)}")
        if tags:
            not_prose.append(f"BLANKS {_either(map(to_json, (tags.start, tags.end)))}")
        self._rules["PROSE"] = f"ANY & ~({_either(not_prose)} ANY)"

        options = ["PROSE"]
        if not tool_use.forbidden:
            options.append(f"{self._through('opening', 'PROSE', layout.openers)} calls")
        if not tool_use.forbidden and layout.bare:
            for index, name in enumerate(names):
                self._rules[f"BARE_{index}"] = (
                    f"BLANKS {self._pieces(layout.head)} {self._before_name()} {name}"
                )
                options.append(f"BARE_{index} after_name_{index} after_call")
        if not tags:
            return _either(options)
        thinking = self._thoughts(tags)
        if not self._opened:
            thinking = f"({self._through('thinking', 'BLANKS', (tags.start,))} {thinking})?"
        return f"{thinking} {_either(options)}"

    def _thoughts(self, tags: ReasoningFormat) -> str:
        return self._through("thoughts", "ANY", (tags.end,))

    def _through(self, rule: str, text: str, markers: Pieces) -> str:
        """`text`, then a marker. The parser sees only text, so a token may also be spelt out."""
        self._rules[f"{rule}[lazy]"] = f"{text} {_either(map(to_json, markers))}"
        tokens = [f"{text} {self._piece(each)}" for each in markers if each in self._tokens]
        return _either([rule, *tokens])

    def _add_calls(self, tool_use: ToolUse) -> None:
        layout, rules = self._format, self._rules
        named = []
        for index, schema in enumerate(enforced_schemas(tool_use)):
            arguments = f"arguments_{index}"
            if layout.body is Body.PYTHON:
                rules |= keyword_rules(arguments, schema)
            else:
                rules[arguments] = json_rule(schema)
            rules[f"after_name_{index}"] = self._after_name(arguments)
            named.append(f"{self._name(tool_use.tools[index].name)} after_name_{index}")
        rules["call"] = f"{self._before_name()} {_either(named)}"
        call_end = self._pieces(layout.call_end)
        more = f"({self._pieces(layout.separator)} call {call_end})*" if tool_use.parallel else ""
        closer = f"{_either(map(self._piece, layout.closers))}?" if layout.closers else '""'
        rules["after_call"] = f"{call_end} {more} {self._pieces(layout.tail)} {closer}"
        rules["calls"] = f"{self._pieces(layout.head)} call after_call"

    def _before_name(self) -> str:
        if self._format.body is not Body.OBJECT:
            return ""
        if not self._format.bare:
            return to_json('{"name": ')
        typed = _joined((*_TYPE_MEMBER, ","), "SPACE?")
        return f'"{{" SPACE? ({typed} SPACE?)? ' + _joined(('"name"', ":"), "") + " SPACE?"

    def _name(self, name: str) -> str:
        if self._format.body is Body.OBJECT:
            return to_json(to_json(name))
        if not name or not NAME.fullmatch(name):
            raise RequestError(
                f"this model cannot call a tool named {name!r}: use letters, digits, '_' and '-'"
            )
        return to_json(name + "(" if self._format.body is Body.PYTHON else name)

    def _after_name(self, arguments: str) -> str:
        layout = self._format
        if layout.body is Body.OBJECT:
            key = to_json(to_json(layout.arguments_key))
            return f'"," SPACE? {key} ":" SPACE? {arguments} SPACE? "}}"'
        if layout.body is Body.NAMED:
            return f"{self._pieces(layout.infix)} {arguments}"
        return f'{arguments} ")"'

    def _bare_beginning(self, names: str) -> str:
        """All that the parser could take for the start of a call with no opener."""
        head = "".join(f"{to_json(piece)} BLANKS " for piece in self._format.head)
        if self._format.body is Body.PYTHON:
            return head + names
        members = [
            _joined(('"name"', ":"), "BLANKS") + f" BLANKS {names}",
            _joined(_TYPE_MEMBER, "BLANKS"),
            *(to_json(to_json(key)) for key in ARGUMENT_KEYS),
        ]
        return f'{head}"{{" BLANKS {_either(members)}'

    def _pieces(self, pieces: Pieces) -> str:
        return " ".join(self._piece(each) + "?" * (not each.strip(BLANKS)) for each in pieces)

    def _piece(self, piece: str) -> str:
        return f"<[{self._tokens[piece]}]>" if piece in self._tokens else to_json(piece)


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _joined(texts: Pieces, gap: str) -> str:
    return f" {gap} ".join(map(to_json, texts))
