"""The calibrated scales of an FP8 KV cache."""

from tokenmill.checkpoint.reader import WeightReader
from tokenmill.quant.description import Quantization

# Of the keys and of the values, under an attention module.
_NAMES = (
    ("k_proj.k_scale", "v_proj.v_scale"),  # ModelOpt
    ("k_scale", "v_scale"),  # compressed-tensors
    ("k_proj.output_scale", "v_proj.output_scale"),  # older releases of both
    ("kv_scale", "kv_scale"),  # AutoFP8
)
# Queries and attention weights are not quantized.
_UNUSED = ("q_scale", "q_proj.q_scale", "prob_scale")


def read_kv_scales(
    reader: WeightReader, quantization: Quantization, attention: str, kv_heads: int
) -> tuple[float, float] | None:
    """Where each head has its own, the largest serves all: FP8 keeps its precision below it."""
    for role in _UNUSED:
        reader.pass_over(f"{attention}.{role}")
    for role in ("k_zero_point", "v_zero_point"):
        reader.pass_over_zeros(f"{attention}.{role}")
    for roles in _NAMES:
        key, value = (f"{attention}.{role}" for role in roles)
        if any(reader.has(name, expected=quantization.stored_kv_scales) for name in (key, value)):
            return reader.read_scale(key, count=kv_heads), reader.read_scale(value, count=kv_heads)
    return None
