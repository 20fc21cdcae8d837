"""The many ways to write a conversation, reduced to one."""

import hashlib
import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.text.tool_formats import SHORT_ID_LENGTH, to_json

Message = Mapping[str, Any]
Conversation = list[dict[str, Any]]


def plain_conversation(messages: Sequence[Message], *, short_ids: bool) -> Conversation:
    """A copy in which content is a string, arguments are decoded, and each call has an id."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("a conversation must be a list of at least one message")
    conversation = [_plain_message(message, index) for index, message in enumerate(messages)]
    unanswered: deque[str] = deque()
    for index, message in enumerate(conversation):
        if "tool_calls" in message:
            for position, call in enumerate(message["tool_calls"]):
                call["id"] = _fit_id(call["id"] or f"call_{index}_{position}", short_ids)
            unanswered = deque(call["id"] for call in message["tool_calls"])
        elif message["role"] == "tool":
            in_turn = unanswered.popleft() if unanswered else f"call_{index}"
            message["tool_call_id"] = _fit_id(message.get("tool_call_id") or in_turn, short_ids)
    return conversation


def _plain_message(given: object, index: int) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise RequestError(f"message {index} must be a mapping with a 'role' and a 'content'")
    # Templates test whether a key is there, so one that says nothing must not be.
    message = {key: value for key, value in given.items() if value is not None}
    calls = message.pop("tool_calls", None)
    if legacy_call := message.pop("function_call", None):
        calls = calls or [legacy_call]
    if calls:
        if not isinstance(calls, list | tuple):
            raise RequestError(f"the 'tool_calls' of message {index} must be a list")
        message["tool_calls"] = [_plain_call(call, index) for call in calls]
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if calls or message["role"] in ("assistant", "function"):
        message.setdefault("content", message.get("refusal", ""))
    if message["role"] == "function":
        message["role"] = "tool"
    message["content"] = _plain_content(message.get("content"), index)
    return message


def _plain_content(content: object, index: int) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(
            f"the 'content' of message {index} must be a string or a list of text parts"
        )
    return "\n".join(_text_of(part, index) for part in content)


def _text_of(part: object, index: int) -> str:
    fields = part if isinstance(part, Mapping) else {}
    kind = fields.get("type", "text")
    if kind not in ("text", "refusal"):
        raise RequestError(
            f"message {index} has a part of type {kind!r:.40}, but this model takes only text parts"
        )
    text = fields.get(kind)
    if not isinstance(text, str):
        raise RequestError(f"the text parts of message {index} must each have a {kind!r} string")
    return text


def _plain_call(call: Any, index: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"each tool call of message {index} must have a function with a 'name'")
    arguments = _decoded(function.get("arguments") or {})
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _decoded(arguments: Any) -> Any:
    """A model can write broken JSON, and the conversation must go on. That stays a string."""
    if not isinstance(arguments, str):
        return arguments
    try:
        decoded = json.loads(arguments)
        to_json(decoded).encode()  # JSON can spell half a character, which no prompt can hold
    except (ValueError, RecursionError):
        return arguments
    return {} if decoded is None else decoded


def _fit_id(given: object, short: bool) -> str:
    text = str(given)
    if not short or (len(text) == SHORT_ID_LENGTH and text.isascii() and text.isalnum()):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:SHORT_ID_LENGTH]
