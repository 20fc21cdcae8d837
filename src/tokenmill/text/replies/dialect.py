"""How one model, with one chat template, talks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tokenmill.config.structured import StructuredOutputsParams
from tokenmill.errors import RequestError, SettingsError
from tokenmill.text.chat import Message, choose_template, render_chat
from tokenmill.text.replies.parser import Expected, ReplyParser
from tokenmill.text.replies.reasoning import REASONING_NAMES, find_reasoning
from tokenmill.text.replies.rules import ReplyGrammar
from tokenmill.text.replies.tools import ToolUse
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tool_formats import HERMES, TOOL_FORMAT_NAMES, find_tool_format

T = TypeVar("T")


@dataclass(frozen=True)
class ReplyPlan:
    """How to sample one request's replies, and how to read them."""

    structured_outputs: StructuredOutputsParams | None
    shown_tokens: frozenset[int] = frozenset()  # special tokens that the parser must see
    expected: Expected | None = None

    def new_parser(self) -> ReplyParser | None:
        """One for each reply. None if the text is all content."""
        return ReplyParser(self.expected) if self.expected else None


class Dialect:
    """Safe to share between threads. `tool_format` and `reasoning` overrule the template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        chat_template: str | None = None,
        tool_format: str | None = None,
        reasoning: str | None = None,
    ) -> None:
        self._hf = tokenizer.hf
        self._chat_template = chat_template
        for_chat, for_tools = (
            choose_template(self._hf, chat_template, with_tools=with_tools) or ""
            for with_tools in (False, True)
        )
        found = find_tool_format(for_tools)
        if tool_format:
            named = _look_up("tool call parser", tool_format, TOOL_FORMAT_NAMES)
            found = find_tool_format(for_tools, named) or named[-1]
        self._format = found or HERMES
        self._is_fallback = found is None
        self._reasoning = find_reasoning(for_chat + for_tools)
        if reasoning:
            styles = _look_up("reasoning parser", reasoning, REASONING_NAMES)
            self._reasoning = find_reasoning(for_chat + for_tools, styles) or styles[-1]
        added = {token.content: id_ for id_, token in self._hf.added_tokens_decoder.items()}
        markers = Expected(reasoning=self._reasoning, tool_format=self._format).markers
        self._tokens = {marker: added[marker] for marker in markers if marker in added}
        self._turn_tokens = added.keys() - markers

    def __str__(self) -> str:
        note = " (the chat template has none that is known)" if self._is_fallback else ""
        tags = self._reasoning
        reasoning = f"reasoning in {tags.start}" if tags else "no reasoning"
        return f"tool calls in the {self._format.name} format{note}; {reasoning}"

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        placeholders: Mapping[str, str] | None = None,
    ) -> str:
        return render_chat(
            self._hf,
            messages,
            chat_template=self._chat_template,
            tools=tools,
            documents=documents,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            tool_format=self._format,
            placeholders=placeholders,
        )

    def plan(
        self, prompt: str, *, tool_use: ToolUse | None, answer: StructuredOutputsParams | None
    ) -> ReplyPlan:
        """Compiles the tools' schemas if a grammar needs them, which can take a while."""
        if tool_use and tool_use.required and (tool_use.forbidden or not tool_use.tools):
            raise RequestError("a tool call is required, but there is no tool to call")
        if tool_use and (not tool_use.tools or (tool_use.forbidden and answer)):
            tool_use = None
        reasoning = self._reasoning
        thoughts = reasoning.begun_in(prompt, self._turn_tokens) if reasoning else None
        opened = thoughts is not None
        may_reason = bool(reasoning and not prompt.rstrip().endswith(reasoning.end))

        layout = self._format
        if answer and not layout.written_bare:
            layout = replace(layout, bare=False)  # an answer could pass for a call with no opener

        structure = answer
        if (answer and (tool_use or may_reason)) or (tool_use and _needs_grammar(tool_use)):
            grammar = ReplyGrammar(
                self._tokens, layout, reasoning if may_reason else None, opened=opened
            )
            structure = grammar.build(tool_use, answer)
        if structure and not may_reason:
            reasoning = None  # the grammar has no block, so what looks like one is the answer
        elif answer and reasoning:
            reasoning = replace(reasoning, answer_tags=())  # nor has it these

        tools = tool_use.tools if tool_use and not tool_use.forbidden else ()
        if not tools and not reasoning:
            return ReplyPlan(structure)
        required = bool(tool_use and tool_use.required)
        expected = Expected(
            reasoning=reasoning,
            opened=opened,
            mid_thought=bool(thoughts),
            tool_format=layout if tools else None,
            names=frozenset(tool.name for tool in tools),
            only_calls=required,
            verbatim=bool(answer) and not required,
        )
        shown = frozenset(self._tokens[each] for each in expected.markers if each in self._tokens)
        return ReplyPlan(structure, shown, expected)


def _needs_grammar(tool_use: ToolUse) -> bool:
    return (
        tool_use.required
        or tool_use.forbidden
        or bool(tool_use.withheld)
        or not tool_use.parallel
        or any(tool.strict for tool in tool_use.tools)
    )


def _look_up(what: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise SettingsError(f"there is no {what} {name!r}; choose from {', '.join(known)}")
    return known[name]
