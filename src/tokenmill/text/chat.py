"""From a conversation to the text of a prompt."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.text.chat_template import Abilities, abilities_of
from tokenmill.text.messages import (
    Content,
    Conversation,
    Message,
    as_parts,
    joined,
    plain_conversation,
)
from tokenmill.text.placeholders import mark, marked_variables, without_marks
from tokenmill.text.tool_formats import HERMES, ToolFormat, find_tool_format, to_json

__all__ = ["Message", "choose_template", "render_chat"]

_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\n"
    "When one of them would help, reply in exactly this form, with its name and your own "
    "arguments:\n{example}"
)


def render_chat(
    hf_tokenizer: Any,
    messages: Sequence[Message],
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Sequence[Any] | None = None,
    documents: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tool_format: ToolFormat | None = None,
    placeholders: Mapping[str, str] | None = None,
) -> str:
    """Whatever the template would drop of tools, calls and results is written into messages.

    For a vision model, `placeholders` has the spelling of each modality among the messages' parts.
    Those that the template writes come out marked, for `placeholders.unmark`.
    """
    template = choose_template(hf_tokenizer, chat_template, with_tools=bool(tools))
    if template is None:
        raise RequestError(
            "this model has no chat template, so it is probably a base model: "
            "give it plain prompts, use its instruct version, or pass chat_template"
        )
    if continue_final_message and add_generation_prompt:
        raise RequestError("continue_final_message needs add_generation_prompt=False")
    if chat_template_kwargs:
        _check_variables(hf_tokenizer, chat_template_kwargs)
    tool_format = tool_format or find_tool_format(template) or HERMES
    abilities = abilities_of(template)
    modalities = placeholders if placeholders is not None and abilities.reads_parts else None
    if placeholders and not modalities:
        raise RequestError(
            f"the chat template reads only text, so it would drop the {min(placeholders)}s"
        )
    conversation = plain_conversation(
        messages, short_ids=tool_format.short_ids, modalities=modalities
    )
    spellings = list((placeholders or {}).values())
    try:
        if tools and abilities.shows_tools and abilities.needs_whole_tools:
            tools = [_made_whole(tool) for tool in tools]
        text: str = hf_tokenizer.apply_chat_template(
            _adapt(conversation, tools, abilities, tool_format),
            tools=tools or None,  # some templates announce even an empty list
            documents=documents or None,
            chat_template=mark(template, spellings),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tokenize=False,
            **{**marked_variables(hf_tokenizer, spellings), **(chat_template_kwargs or {})},
        )
    except Exception as error:  # a template is a program, and can raise anything
        reason = without_marks(str(error))
        raise RequestError(f"the chat template failed on this conversation: {reason}") from error
    return text


def choose_template(hf_tokenizer: Any, given: str | None, *, with_tools: bool) -> str | None:
    """A template's text. `given` is one, or the name of one of the tokenizer's."""
    own = hf_tokenizer.chat_template
    if not isinstance(own, dict):
        return given or own or None
    if given:
        return str(own.get(given, given))
    names = ("tool_use", "default") if with_tools else ("default",)
    return next((own[name] for name in names if name in own), None)


def _check_variables(hf_tokenizer: Any, variables: Mapping[str, Any]) -> None:
    """They are passed beside the renderer's own arguments, which they must not stand in for."""
    own = inspect.signature(hf_tokenizer.apply_chat_template).parameters
    for name in variables:
        if name in own or name in ("messages", "conversations"):
            raise RequestError(f"chat_template_kwargs cannot set {name!r}")


def _made_whole(tool: Any) -> Any:
    if not isinstance(tool, Mapping) or "function" not in tool:
        return tool
    function = dict(tool["function"])
    function.setdefault("description", "")
    function["parameters"] = dict(function.get("parameters") or {"type": "object"})
    function["parameters"].setdefault("properties", {})
    return {**tool, "function": function}


def _adapt(
    conversation: Conversation,
    tools: Sequence[Any] | None,
    template: Abilities,
    tool_format: ToolFormat,
) -> Conversation:
    for message in conversation:
        if message["role"] == "developer" and not template.knows_developer:
            message["role"] = "system"
        if "tool_calls" in message:
            _adapt_calls(message, template, tool_format)
    if any(message["role"] == "tool" for message in conversation) and not template.shows_results:
        conversation = _with_results_as_user(conversation)
    if tools and not template.shows_tools:
        _instruct(conversation, _describe(tools, tool_format), template)
    for message in conversation:
        parts = as_parts(message["content"])
        if message.get("reasoning_content") and template.needs_thinking_parts:
            thinking = {"type": "thinking", "thinking": message.pop("reasoning_content")}
            message["content"] = [thinking, *parts]
        elif template.needs_parts:
            message["content"] = parts
    return conversation


def _adapt_calls(message: dict[str, Any], template: Abilities, tool_format: ToolFormat) -> None:
    functions = [call["function"] for call in message["tool_calls"]]
    are_objects = all(isinstance(each["arguments"], Mapping) for each in functions)
    if (
        template.shape_arguments
        and (len(functions) == 1 or template.shows_parallel_calls)
        and (are_objects or template.shows_broken_arguments)
    ):
        for function in functions:
            function["arguments"] = template.shape_arguments(function["arguments"])
    else:
        del message["tool_calls"]
        written = tool_format.write([(each["name"], each["arguments"]) for each in functions])
        message["content"] = joined(message["content"], "\n" if message["content"] else "", written)


def _with_results_as_user(conversation: Conversation) -> Conversation:
    """Results join the user's next words in one message, as many templates insist on turns."""
    adapted: Conversation = []
    for _, group in itertools.groupby(conversation, lambda each: each["role"] in ("tool", "user")):
        messages = list(group)
        if any(message["role"] == "tool" for message in messages):
            lines = [piece for message in messages for piece in ("\n", _as_said(message))]
            messages = [{"role": "user", "content": joined(*lines[1:])}]
        adapted += messages
    return adapted


def _as_said(message: Message) -> Content:
    content: Content = message["content"]
    if message["role"] != "tool":
        return content
    return joined("<tool_response>\n", content, "\n</tool_response>")


def _describe(tools: Sequence[Any], tool_format: ToolFormat) -> str:
    from transformers.utils.chat_template_utils import get_json_schema  # slow to import

    schemas = (get_json_schema(tool) if callable(tool) else tool for tool in tools)
    return _TOOL_INSTRUCTIONS.format(
        tools="\n".join(to_json(schema.get("function", schema)) for schema in schemas),
        example=tool_format.write([("function_name", {"argument_name": "value"})]),
    )


def _instruct(conversation: Conversation, instructions: str, template: Abilities) -> None:
    first = conversation[0]
    if first["role"] in ("system", "developer"):
        first["content"] = joined(first["content"], "\n\n" + instructions)
    elif template.shows_system:
        conversation.insert(0, {"role": "system", "content": instructions})
    else:
        first["content"] = joined(instructions + "\n\n", first["content"])
