"""Prompts for code models that can write the text between a prefix and a suffix."""

from tokenmill.errors import RequestError
from tokenmill.text.tokenizer import Tokenizer

# What goes before the prefix, before the suffix, and after it.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    tuple(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")),  # DeepSeek
)


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str) -> str:
    added = tokenizer.hf.get_added_vocab()
    for first, second, last in _MARKERS:
        if added.keys() >= {first, second, last}:
            return first + prefix + second + suffix + last
    raise RequestError("suffix needs a model with fill-in-the-middle tokens, and this has none")
