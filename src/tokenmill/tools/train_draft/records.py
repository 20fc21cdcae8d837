"""The data file: plain text, or JSON records of texts, prompts and chats."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.config import files
from tokenmill.config.declare import brief
from tokenmill.errors import FileError
from tokenmill.tools.corpus import has_visuals

_FIELDS = ("messages", "conversations", "text", "prompt")  # the first that a record has is used
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "ipython"), "tool"),
    **{role: role for role in ("system", "developer", "function")},
    "function_call": "assistant",
}


@dataclass(frozen=True)
class Text:
    where: str  # for messages: "train.jsonl, line 40"
    text: str


@dataclass(frozen=True)
class Prompt:
    where: str
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


Record = Text | Prompt | Chat


def read_records(path: Path) -> list[Record]:
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise FileError(f"{path} looks like a table; convert it to JSONL")
    text = files.read_text(path)
    records: list[Record]
    if files.looks_like_json(path, text):
        found = (_read_record(fields, where) for where, fields in files.parse_records(text, path))
        records = list(filter(None, found))
    else:
        records = [Text(str(path), text.strip())] if text.strip() else []
    if not records:
        raise FileError(f"{path} holds no text")
    return records


def _read_record(fields: dict[str, Any], where: str) -> Record | None:
    if not fields.keys() & _FIELDS:
        raise FileError(
            f"{where}: needs one of {', '.join(_FIELDS)}, but has {brief(list(fields))}"
        )
    # Table exporters write these for an empty cell.
    fields = {key: value for key, value in fields.items() if value not in (None, "", [])}
    match next(filter(fields.__contains__, _FIELDS), None):
        case None:
            return None
        case "text":
            text = _string(fields, "text", where).strip()
            return Text(where, text) if text else None
        case "prompt":
            return Prompt(where, *(_string(fields, key, where) for key in ("prompt", "completion")))
        case key:
            return _read_chat(fields, key, where)


def _read_chat(fields: dict[str, Any], key: str, where: str) -> Chat:
    if not isinstance(fields[key], list):
        raise FileError(f"{where}: {key} must be a list, not {brief(fields[key])}")
    if fields.keys() & {"image", "images", "video", "videos"} or any(map(has_visuals, fields[key])):
        raise FileError(f"{where}: has an image or a video, but only text can be used here")
    messages = [
        _read_message(message, f"{where}: message {index}")
        for index, message in enumerate(fields[key])
    ]
    if (system := _string(fields, "system", where)) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if isinstance(tools := fields.get("tools"), str):
        tools = files.parse_json(tools, f"{where}: tools")
    if not isinstance(tools, list | None):
        raise FileError(f"{where}: tools must be a list, not {brief(tools)}")
    return Chat(where, messages, tools)


def _read_message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not message.keys() & {"role", "from"}:
        raise FileError(f"{where} must have a role and a content, or a from and a value")
    speaker = message.get("role") or message.get("from")
    # A template would print an unknown role, and its answers would go unlearned without a word.
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise FileError(
            f"{where} is from {brief(speaker)}; use system, user, assistant or tool instead"
        )
    if message.get("role"):
        return message | {"role": role}
    return {"role": role, "content": message.get("value")}


def _string(fields: dict[str, Any], key: str, where: str) -> str:
    if not isinstance(value := fields.get(key, ""), str):
        raise FileError(f"{where}: {key} must be a string, not {brief(value)}")
    return value
