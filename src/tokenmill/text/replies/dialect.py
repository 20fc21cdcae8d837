"""How one model, with one chat template, talks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenmill.text.chat import Message, render_chat
from tokenmill.text.replies.parser import ReplyParser
from tokenmill.text.replies.tools import ToolUse
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.config.structured import StructuredOutputsParams


@dataclass(frozen=True)
class ReplyPlan:
    structured_outputs: "StructuredOutputsParams | None"
    shown_tokens: frozenset[int]
    new_parser: Callable[[], ReplyParser | None]


class Dialect:
    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        chat_template: str | None = None,
        tool_format: str | None = None,
        reasoning: str | None = None,
    ) -> None:
        self._tokenizer, self._chat_template = tokenizer, chat_template

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        return render_chat(
            self._tokenizer.hf,
            messages,
            chat_template=self._chat_template,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )

    def plan(
        self, prompt: str, *, tool_use: ToolUse | None, answer: "StructuredOutputsParams | None"
    ) -> ReplyPlan:
        return ReplyPlan(answer, frozenset(), lambda: None)
