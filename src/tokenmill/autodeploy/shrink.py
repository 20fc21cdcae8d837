"""A config for a copy of a model that is small, but takes every path that the model takes.

All layers stay, as does the size of a head. Windows and limits shrink, so that a short input with
small weights crosses them.
"""

import re
from typing import Any

from transformers import PreTrainedConfig

from tokenmill.quant.readers import EMBEDDED_KEYS

VOCABULARY = 256
_THRESHOLD, _INNER, _LIMIT = 8, 64, 2.0
_HIDDEN = ("hidden_size", "n_embd", "d_model")
_HEADS = (
    *("num_attention_heads", "n_head", "n_heads", "num_heads"),
    *("attention_heads", "decoder_attention_heads"),
)
# The most that a whole number may be, by its key.
_CEILINGS = {
    r"vocab_size|vocab_size_per_layer_input|unpadded_vocab_size": VOCABULARY,
    r".*(intermediate|ffn).*(size|dim).*|n_inner|d_ff|dff|.*_lora_rank": _INNER,
    r"(.*_)?window(_size)?|attention_chunk_size|floor_scale|index_topk": _THRESHOLD,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|experts_per_token": 2,
    r".*_token_(id|index)": VOCABULARY - 1,
}
_EXPERTS = re.compile(r"num_(local_)?experts|n_routed_experts|moe_num_experts")
_LIMITS = re.compile(r".*softcapping|logits_soft_cap|swiglu_limit|clip_qkv")


def shrink(config: PreTrainedConfig) -> PreTrainedConfig:
    fields = _shrunk(config.to_dict())
    return type(config).from_dict(fields, name_or_path=config.name_or_path)


def _shrunk(fields: dict[str, Any]) -> dict[str, Any]:
    small = {
        key: _shrunk_value(key, value) for key, value in fields.items() if key not in EMBEDDED_KEYS
    }
    for key in filter(_EXPERTS.fullmatch, fields):
        if type(fields[key]) is int:
            small[key] = min(fields[key], max(8, 2 * (fields.get("n_group") or 1)))
    # LongRoPE's is the length that is served, and nothing happens below it.
    if fields.get("rope_type") not in (None, "longrope") and "llama_4_scaling_beta" in fields:
        small["original_max_position_embeddings"] = _THRESHOLD
    return small | _narrowed(fields)


def _shrunk_value(key: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return _shrunk({str(name): each for name, each in value.items()})
    if isinstance(value, list):
        return [_shrunk_value(key, each) for each in value]
    if type(value) in (int, float) and _LIMITS.fullmatch(key):
        return type(value)(min(value, _LIMIT))
    if type(value) is int:
        return min([value, *(most for keys, most in _CEILINGS.items() if re.fullmatch(keys, key))])
    return value


def _narrowed(fields: dict[str, Any]) -> dict[str, int]:
    """Fewer heads, grouped if they were, and a hidden size that relates to them as it did."""
    hidden, heads = (
        next((fields[k] for k in keys if k in fields), None) for keys in (_HIDDEN, _HEADS)
    )
    if type(hidden) is not int or type(heads) is not int or heads < 1:
        return {}
    kv = fields.get("num_key_value_heads")
    few_kv = min(kv, 2) if type(kv) is int and kv > 0 else min(heads, 2)
    few = few_kv * (2 if type(kv) is int and kv < heads else 1)
    is_implied = (fields.get("head_dim") or hidden // heads) * heads == hidden
    width = few * (hidden // heads) if is_implied or "head_dim" not in fields else min(hidden, 96)
    alike = ("word_embed_proj_dim", "embedding_size", *_HIDDEN)
    changes = {key: width for key in alike if fields.get(key) == hidden}
    changes |= {key: few for key in _HEADS if fields.get(key) == heads}
    return changes | ({"num_key_value_heads": few_kv} if type(kv) is int else {})
