"""How long a context a model takes, and positions that do not depend on the rest of a step."""

import logging
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from tokenmill.layers.rope import longest_context

logger = logging.getLogger(__name__)

_LENGTH_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 2048


def context_of(config: PreTrainedConfig, asked: int | None) -> int:
    """LongRoPE's long factors change every token, so they are used only if asked for."""
    if (short := _short_context(config)) and (asked or 0) <= short:
        return short
    if getattr(config, "rope_parameters", None) and hasattr(config, _LENGTH_KEYS[0]):
        return longest_context(config)
    stated = (getattr(config, key, None) for key in _LENGTH_KEYS)
    return next((length for length in stated if length and length > 0), _UNSTATED_CONTEXT)


def with_one_longrope(config: PreTrainedConfig, context: int) -> PreTrainedConfig:
    """For a long context, the long values stand in for the short ones, whichever a model picks."""
    if context <= (short := _short_context(config.get_text_config()) or context):
        return config
    logger.warning(
        "max_model_len is above %d, so LongRoPE's long factors apply to every sequence; "
        "transformers uses the short ones up to that length",
        short,
    )
    config = deepcopy(config)
    for rope in _longropes(config.get_text_config()):
        names = [key.removeprefix("long_") for key in rope if key.startswith("long_")]
        rope.update({f"short_{name}": rope[f"long_{name}"] for name in names})
    return config


def pin_frequencies(model: nn.Module) -> None:
    """Otherwise the longest sequence of a step would choose them for all, and outdate the cache.

    Dynamic RoPE is plain up to `max_position_embeddings`, which is the most that is served.
    """
    modules: list[Any] = [each for each in model.modules() if hasattr(each, "rope_type")]
    for module in modules:
        if isinstance(module.rope_type, dict):
            module.rope_type = {layers: _pinned(kind) for layers, kind in module.rope_type.items()}
        else:
            module.rope_type = _pinned(module.rope_type)


class CountingWatch(TorchFunctionMode):
    """Notices a model that numbers so many tokens itself, as if they were one whole sequence."""

    def __init__(self, tokens: int) -> None:
        self._tokens, self.has_counted = tokens, False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.has_counted |= func is torch.arange and len(result) == self._tokens
        return result


def _pinned(kind: str) -> str:
    return "default" if kind == "longrope" or "dynamic" in kind else kind


def _short_context(config: PreTrainedConfig) -> int | None:
    ropes = _longropes(config)
    return int(ropes[0]["original_max_position_embeddings"]) if ropes else None


def _longropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """The model's parameters, or those of each kind of layer."""
    whole = getattr(config, "rope_parameters", None) or {}
    ropes = (each for each in (whole, *whole.values()) if isinstance(each, dict))
    return [each for each in ropes if each.get("rope_type") == "longrope"]
