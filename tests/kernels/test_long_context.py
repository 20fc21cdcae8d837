"""Q3: attention over an FP8 cache is as exact for a long context as for a short one.

Attention is nearly flat and the values have a mean, so the running sum keeps growing while each
term stays small: what an accumulator with too few bits gets wrong.
"""

from dataclasses import replace

import pytest
import torch

from tests.support.numerics import ROUNDING, relative_error
from tests.support.paged import plan_step, poisoned_cache
from tokenmill.kernels.attention import paged_attention
from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.fp8 import dynamic_scale, to_fp8

HEADS, KV_HEADS, SIZE, PAGE_SIZE = 8, 2, 128, 32
CHUNK = 8
KINDS = ["decode", "decode in one split", "prefill"]


def filled_cache(cache_format, length, device):
    """The cache, and the float64 keys and values that it holds: [positions, kv heads, size]."""
    shape = {"pages_per_row": length // PAGE_SIZE + 1, "heads": KV_HEADS, "size": SIZE}
    kv = poisoned_cache(cache_format, None, device, rows=1, page_size=PAGE_SIZE, **shape)
    positions = torch.arange(length, device=device)
    pages, offsets = kv.page_table[0, positions // PAGE_SIZE].long(), positions % PAGE_SIZE
    keys, values = torch.randn(2, length, KV_HEADS, SIZE, device=device)
    values = 0.25 * values + 1 + torch.rand(KV_HEADS, SIZE, device=device)
    truth = []
    for x, cache, scale, token_scales in (
        (keys, kv.keys, kv.key_scale, kv.key_token_scales),
        (values, kv.values, kv.value_scale, kv.value_token_scales),
    ):
        if token_scales is not None:
            scale = dynamic_scale(x)
            token_scales[pages, :, offsets] = scale[..., 0]
        stored = to_fp8(x, scale)
        cache.view(torch.uint8)[pages, :, offsets] = stored.view(torch.uint8)
        truth.append(stored.double() * scale)
    return kv, *truth


def attention_error(kind, length, dtype, kv, keys, values):
    decodes, chunks = ([], [(length - CHUNK, length)]) if kind == "prefill" else ([length], [])
    places, work = plan_step(kv, HEADS, dtype, decodes, chunks)
    if kind == "decode in one split":  # as in a batch that fills the chip by itself
        new = work.counts.new_tensor
        work = replace(work, counts=new([1, 0]), decode_items=new([[0, 0, 1]]))
    query = (0.2 * torch.randn(len(places.rows), HEADS, SIZE, device=keys.device)).to(dtype)
    got = paged_attention(query, kv, places, work, Scoring(SIZE**-0.5))

    grouped = query.double().unflatten(1, (KV_HEADS, -1))
    scores = torch.einsum("thgd,nhd->thgn", grouped, keys[:length]) * SIZE**-0.5
    is_later = torch.arange(length, device=keys.device) > places.positions.view(-1, 1, 1, 1)
    weights = scores.masked_fill(is_later, -torch.inf).softmax(dim=-1)
    return relative_error(got, torch.einsum("thgn,nhd->thgd", weights, values[:length]).flatten(1))


def assert_error_is_level(kind, cache_format, lengths, dtype, device):
    torch.manual_seed(0)
    cache = filled_cache(cache_format, max(lengths), device)
    errors = [attention_error(kind, length, dtype, *cache) for length in lengths]
    assert errors[0] < ROUNDING[dtype], errors
    assert all(each < 1.5 * errors[0] for each in errors), errors


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("cache_format", ["fixed scales", "token scales"])
@pytest.mark.parametrize("kind", KINDS)
def test_error_does_not_grow_up_to_131072_tokens(kind, cache_format, dtype):
    assert_error_is_level(kind, cache_format, [1000, 10_000, 131_072], dtype, "cuda")


@pytest.mark.parametrize("kind", KINDS[1:])
def test_running_sum_is_wider_than_the_model(kind, kernel_device):
    """Short enough for the interpreter, which shows the source's precision but not the chip's."""
    assert_error_is_level(kind, "fixed scales", [64, 1500], torch.float16, kernel_device)
