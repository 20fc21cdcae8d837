"""The many ways to write a conversation, reduced to one."""

import hashlib
import json
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.text.tool_formats import SHORT_ID_LENGTH, to_json

Message = Mapping[str, Any]
Conversation = list[dict[str, Any]]
Part = dict[str, str]
Content = str | list[Part]


def plain_conversation(
    messages: Sequence[Message], *, short_ids: bool, modalities: Collection[str] | None = None
) -> Conversation:
    """A copy in which content is a string, arguments are decoded, and each call has an id.

    With `modalities`, content may have such parts, and then stays a list.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("a conversation must be a list of at least one message")
    conversation = [_plain_message(each, index, modalities) for index, each in enumerate(messages)]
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


def as_parts(content: Content) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(*pieces: Content) -> Content:
    """One after the other. Texts that come to meet become one."""
    parts: list[Part] = []
    for first, *rest in (as_parts(piece) for piece in pieces if piece):
        if parts and parts[-1]["type"] == first["type"] == "text":
            first = {"type": "text", "text": parts.pop()["text"] + first["text"]}
        parts += [first, *rest]
    return _simplest(parts)


def _simplest(parts: list[Part]) -> Content:
    if len(parts) > 1 or any(part["type"] != "text" for part in parts):
        return parts
    return parts[0]["text"] if parts else ""


def _plain_message(given: object, index: int, modalities: Collection[str] | None) -> dict[str, Any]:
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
    message["content"] = _plain_content(message.get("content"), index, modalities)
    return message


def _plain_content(content: object, index: int, modalities: Collection[str] | None) -> Content:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(
            f"the 'content' of message {index} must be a string or a list of text parts"
        )
    parts = [_plain_part(part, index, modalities) for part in content]
    if any(part["type"] != "text" for part in parts):
        return parts
    # A vision model's template would join them as they are, where it reads a list at all.
    return ("\n" if modalities is None else "").join(part["text"] for part in parts)


def _plain_part(part: object, index: int, modalities: Collection[str] | None) -> Part:
    if not isinstance(part, Mapping):
        raise RequestError(f"each part of message {index} must be a mapping with a 'type'")
    kind = part.get("type", "text")
    if kind in list(modalities or ()):
        return {"type": kind}
    if kind not in ("text", "refusal"):
        taken = "text parts" if modalities is None else "text and visual parts"
        raise RequestError(
            f"message {index} has a part of type {kind!r:.40}, but this model takes only {taken}"
        )
    text = part.get(kind)
    if not isinstance(text, str):
        raise RequestError(f"the text parts of message {index} must each have a {kind!r} string")
    return {"type": "text", "text": text}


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
