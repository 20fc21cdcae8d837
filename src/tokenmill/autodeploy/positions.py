"""How long a context a model takes, and RoPE that does not change with the length."""

import logging
from typing import Any

from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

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


def pin_frequencies(model: nn.Module, context: int) -> None:
    """Otherwise the longest sequence of a step would choose them for all, and outdate the cache.

    Dynamic RoPE is plain up to `max_position_embeddings`, which is the most that is served.
    """
    modules: list[Any] = [each for each in model.modules() if hasattr(each, "rope_type")]
    for module in modules:
        if isinstance(module.rope_type, dict):
            module.rope_type = {
                layers: _pin(module, kind, context, layers)
                for layers, kind in module.rope_type.items()
            }
        else:
            module.rope_type = _pin(module, module.rope_type, context, None)


def _pin(module: Any, kind: str, context: int, layers: str | None) -> str:
    if kind == "longrope" and context > (short := _short_context(module.config) or context):
        own = {"layer_type": layers} if layers else {}
        frequencies, _ = ROPE_INIT_FUNCTIONS[kind](module.config, seq_len=context, **own)
        setattr(module, f"{layers}_inv_freq" if layers else "inv_freq", frequencies)
        logger.warning(
            "max_model_len is above %d, so LongRoPE's long factors apply to every sequence; "
            "transformers uses the short ones up to that length",
            short,
        )
    return "default" if kind == "longrope" or "dynamic" in kind else kind


def _short_context(config: PreTrainedConfig) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return None
