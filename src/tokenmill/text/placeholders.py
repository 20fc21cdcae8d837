"""Telling the placeholders that a chat template wrote from those that were only said in the chat.

The template's own are marked. A search of the conversation would miss one that is spelt in pieces.
"""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

_MARK = f"[{secrets.token_hex(12)}]"


def mark(template: str, placeholders: Iterable[str]) -> str:
    for placeholder in placeholders:
        template = template.replace(placeholder, _MARK + placeholder)
    return template


def marked_variables(hf_tokenizer: Any, placeholders: Iterable[str]) -> dict[str, str]:
    """A template may also write a placeholder by its name in the tokenizer, as `image_token`."""
    wanted = list(placeholders)
    named = hf_tokenizer.special_tokens_map.items() if wanted else ()
    return {name: _MARK + token for name, token in named if token in wanted}


def unmark(text: str, placeholders: Mapping[str, str]) -> tuple[str, dict[str, list[bool]]]:
    """The plain text and, by modality, whether each placeholder in it was marked."""
    written = {
        modality: [before.endswith(_MARK) for before in text.split(placeholder)[:-1]]
        for modality, placeholder in placeholders.items()
    }
    return without_marks(text) if placeholders else text, written


def without_marks(text: str) -> str:
    return text.replace(_MARK, "")
