"""From a conversation to the text of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.errors import RequestError

Message = Mapping[str, Any]


def render_chat(
    hf_tokenizer: Any,
    messages: Sequence[Message],
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Sequence[Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> str:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("a conversation must be a list of at least one message")
    if chat_template is None and not hf_tokenizer.chat_template:
        raise RequestError(
            "this model has no chat template, so it is probably a base model: "
            "give it plain prompts, use its instruct version, or pass chat_template"
        )
    if continue_final_message and add_generation_prompt:
        raise RequestError("continue_final_message needs add_generation_prompt=False")
    conversation = [_plain_message(message, index) for index, message in enumerate(messages)]
    try:
        text: str = hf_tokenizer.apply_chat_template(
            conversation,
            tools=tools or None,  # some templates announce even an empty list
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tokenize=False,
            **(chat_template_kwargs or {}),
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise RequestError(f"the chat template failed on this conversation: {error}") from error
    return text


def _plain_message(message: object, index: int) -> dict[str, Any]:
    """The message with its content as one string; templates print other types as Python would."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"message {index} must be a mapping with a 'role' and a 'content'")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(
            f"the 'content' of message {index} must be a string or a list of text parts"
        )
    return {**message, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
