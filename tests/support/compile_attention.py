"""Launches of paged attention with a soft cap, sinks and unusual head sizes, for the compiler."""

from itertools import product

import torch

from tests.support.paged import CACHE_FORMATS, plan_step, poisoned_cache
from tokenmill.kernels.attention import paged_attention
from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.rope_cache import Positioning, rope_and_cache


def launch_attention(heads, dtype, cache, decodes=1, chunks=((0, 2),)):
    query_heads, kv_heads, size = heads
    rows = decodes + len(chunks)
    kv = poisoned_cache(cache, dtype, "cpu", rows=rows, pages_per_row=1, heads=kv_heads, size=size)
    places, work = plan_step(kv, query_heads, dtype, [1] * decodes, chunks)
    qkv = torch.empty(len(places.rows), (query_heads + 2 * kv_heads) * size, dtype=dtype)
    query = rope_and_cache(qkv, None, kv, places, positioning=Positioning(None))
    paged_attention(query, kv, places, work, Scoring(1.0, 50.0, torch.empty(query_heads)))


def launch_scored_attention(variants):
    if not variants:
        launch_attention((4, 2, 16), torch.bfloat16, "plain")  # small heads compile quickest
        return
    launch_attention((4, 2, 256), torch.bfloat16, "plain")
    launch_attention((4, 2, 256), torch.float32, "plain")  # takes the most shared memory
    for heads, cache in product([(4, 2, 256), (16, 2, 64)], CACHE_FORMATS[1:]):
        launch_attention(heads, torch.bfloat16, cache)
    for cache in CACHE_FORMATS:
        launch_attention((10, 2, 128), torch.bfloat16, cache)
    launch_attention((2, 2, 80), torch.float16, "token scales", decodes=8)
    launch_attention((2, 2, 96), torch.bfloat16, "plain", decodes=300)
