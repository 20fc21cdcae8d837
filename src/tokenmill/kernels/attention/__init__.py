"""Causal attention over the paged cache, for a step that mixes decodes and prefill chunks."""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.attention.decode import decode_attention
from tokenmill.kernels.attention.prefill import prefill_attention
from tokenmill.kernels.attention.reference import paged_attention_reference
from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.attention.work import AttentionWork
from tokenmill.kernels.fp8 import (
    Activation,
    Fp8Input,
    empty_activation,
    if_fixed,
    quantize,
    quantize_reference,
)
from tokenmill.kernels.launch import uses_triton
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces


def paged_attention(
    query: Tensor,
    kv: PagedKV,
    places: TokenPlaces,
    work: AttentionWork,
    scoring: Scoring,
    wanted: Fp8Input | None = None,
) -> Activation:
    """[tokens, heads, head size] -> [tokens, heads * head size]. Padding rows are left undefined.

    The tokens' own keys and values must already be in the cache.
    """
    if not uses_triton(query):
        out = paged_attention_reference(query, kv, places, scoring)
        return quantize_reference(out, wanted, query.dtype)
    assert query.is_contiguous()
    tokens, heads, head_size = query.shape
    fused = if_fixed(wanted)
    result, out, out_scale = empty_activation(
        tokens, heads * head_size, fused, query.dtype, query.device
    )
    if len(work.decode_items):
        decode_attention(query, kv, places, work, scoring, out, out_scale)
    if len(work.prefill_tiles):
        prefill_attention(query, kv, places, work, scoring, out, out_scale)
    return quantize(result, wanted)
