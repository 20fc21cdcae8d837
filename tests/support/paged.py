"""Paged caches and steps for kernel tests, with NaN wherever nothing may be read."""

import numpy as np
import torch

from tokenmill.kernels.attention.work import AttentionPlanner
from tokenmill.kernels.fp8 import FP8, dynamic_scale, to_fp8
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces

CACHE_FORMATS = ["plain", "fixed scales", "token scales"]


def poisoned_cache(cache_format, dtype, device, *, rows, pages_per_row, heads, size, **options):
    page_size, window = options.get("page_size", 16), options.get("window")
    pages = rows * pages_per_row + 1
    table = torch.randperm(pages)[1:].view(rows, -1).to(device, torch.int32)

    def nans(*tail, dtype):
        return torch.full((pages, heads, page_size, *tail), torch.nan, device=device).to(dtype)

    stored = dtype if cache_format == "plain" else FP8
    fixed = (0.05, 3.0) if cache_format == "fixed scales" else (1.0, 1.0)
    per_token = cache_format == "token scales"
    token_scales = [nans(dtype=torch.float32) if per_token else None for _ in range(2)]
    keys, values = nans(size, dtype=stored), nans(size, dtype=stored)
    return PagedKV(keys, values, table, *fixed, *token_scales, window)


def fill(kv, row, start, stop):
    """Store random keys and values; return their true values, [2, kv heads, positions, size]."""
    device, truth = kv.keys.device, []
    positions = torch.arange(start, stop, device=device)
    pages, offsets = kv.page_table[row, positions // kv.page_size].long(), positions % kv.page_size
    for cache, scale, token_scales in (
        (kv.keys, kv.key_scale, kv.key_token_scales),
        (kv.values, kv.value_scale, kv.value_token_scales),
    ):
        x = torch.randn(stop - start, kv.kv_heads, kv.head_size, device=device)
        x *= 2 * torch.rand_like(x[..., :1])
        if token_scales is not None:
            scale = dynamic_scale(x)
            token_scales[pages, :, offsets] = scale[..., 0]
        stored = to_fp8(x, scale) if cache.dtype == FP8 else x.to(cache.dtype)
        cache.view(torch.uint8)[pages, :, offsets] = stored.view(torch.uint8)
        truth.append((stored.float() * scale).transpose(0, 1))
    return torch.stack(truth)


def plan_step(kv, heads, dtype, decode_lengths, chunks, padding=0):
    """Decodes take the first rows, and chunks (start, stop) the next."""
    device = kv.keys.device
    spans = [(length - 1, length) for length in decode_lengths] + list(chunks)
    rows = [row for row, span in enumerate(spans) for _ in range(*span)] + [-1] * padding
    positions = [position for span in spans for position in range(*span)] + [0] * padding
    planner = AttentionPlanner(heads, kv.kv_heads, kv.head_size, dtype, kv.keys.dtype, device)
    items = planner.decode_items(np.array(decode_lengths, dtype=np.int32))
    tiles = planner.prefill_tiles(len(decode_lengths), chunks)

    def tensor(values):
        return torch.tensor(np.ascontiguousarray(values), dtype=torch.int32, device=device)

    work = planner.work(tensor([len(items), len(tiles)]), tensor(items), tensor(tiles))
    return TokenPlaces(tensor(rows), tensor(positions)), work
