from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from tests.support.numerics import ROUNDING, relative_error
from tests.support.paged import CACHE_FORMATS, plan_step, poisoned_cache
from tokenmill.kernels.attention import paged_attention
from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.fp8 import FP8
from tokenmill.kernels.launch import posing_as
from tokenmill.kernels.paged_kv import PagedKV
from tokenmill.kernels.rope_cache import (
    HeadNorms,
    Positioning,
    Sharpening,
    rope_and_cache,
    rope_and_cache_reference,
)


def make_step(cache, dtype, device, heads=(4, 2, 32)):
    query_heads, kv_heads, size = heads
    kv = poisoned_cache(cache, dtype, device, rows=2, pages_per_row=2, heads=kv_heads, size=size)
    places, _ = plan_step(kv, query_heads, dtype, [32], [(14, 19)], padding=2)
    qkv = torch.randn(8, (query_heads + 2 * kv_heads) * size, device=device).to(dtype)
    angles = 10 * torch.rand(8, size // 2, device=device)
    return qkv, torch.cat([angles.cos(), angles.sin()], dim=1), kv, places


def decoded(kv):
    key_scales = kv.key_scale if kv.key_token_scales is None else kv.key_token_scales[..., None]
    value_scales = (
        kv.value_scale if kv.key_token_scales is None else kv.value_token_scales[..., None]
    )
    return torch.stack([kv.keys.float() * key_scales, kv.values.float() * value_scales])


@pytest.mark.parametrize("cache", CACHE_FORMATS)
@pytest.mark.parametrize("heads, has_norms", [((4, 2, 32), False), ((9, 3, 80), True)])
def test_matches_reference(heads, has_norms, cache, kernel_device, kernel_dtype):
    qkv, rotation, kv, places = make_step(cache, kernel_dtype, kernel_device, heads)
    weights = [torch.randn(heads[2], device=kernel_device).to(kernel_dtype) for _ in range(2)]
    norms = HeadNorms(*weights, 0.1) if has_norms else None
    want_kv = deepcopy(kv)

    got = rope_and_cache(qkv, rotation, kv, places, norms)
    want = rope_and_cache_reference(qkv, rotation, want_kv, places, norms)

    assert relative_error(got, want) < ROUNDING[kernel_dtype]
    got, want = decoded(kv), decoded(want_kv)
    assert torch.equal(got.isnan(), want.isnan())
    assert (~got.isnan()).sum() == 2 * 6 * heads[1] * heads[2]  # K5: padding writes nothing
    tolerance = ROUNDING[kernel_dtype] if cache == "plain" else 5e-3  # a few codes round apart
    assert relative_error(got.nan_to_num(), want.nan_to_num()) < tolerance


@pytest.mark.parametrize(
    "positioning", [Positioning("neighbours"), Positioning(None, Sharpening(8, 0.3))]
)
def test_other_positionings_match_reference(positioning, kernel_device, kernel_dtype):
    qkv, rotation, kv, places = make_step("plain", kernel_dtype, kernel_device, (9, 3, 80))
    norms = positioning.pairs and HeadNorms(*torch.randn(2, 80, device=kernel_device), 0.1)
    want_kv = deepcopy(kv)

    got = rope_and_cache(qkv, rotation, kv, places, norms, positioning)
    want = rope_and_cache_reference(qkv, rotation, want_kv, places, norms, positioning)

    assert relative_error(got, want) < ROUNDING[kernel_dtype]
    got, want = (decoded(each).nan_to_num() for each in (kv, want_kv))
    assert relative_error(got, want) < ROUNDING[kernel_dtype]


@pytest.mark.parametrize("write", [rope_and_cache, rope_and_cache_reference])
def test_each_fixed_scale_sets_its_own_bytes(write, kernel_device):
    """Q1"""
    qkv, rotation, kv, places = make_step("fixed scales", torch.float32, kernel_device)
    qkv.fill_(6.0)
    rotation[:, :16], rotation[:, 16:] = 1.0, 0.0

    def stored(kv):
        write(qkv, rotation, kv, places)
        return [
            {*each.float().nan_to_num().unique().tolist()} - {0} for each in (kv.keys, kv.values)
        ]

    assert stored(kv) == [{120}, {2}]
    assert stored(replace(kv, key_scale=0.5)) == [{12}, {2}]
    assert stored(replace(kv, value_scale=1.5)) == [{120}, {4}]


@pytest.mark.parametrize("write", [rope_and_cache, rope_and_cache_reference])
def test_outlying_keys_keep_their_size_or_saturate(write, kernel_device):
    """Q2"""
    for cache, largest in [("token scales", 30_000), ("fixed scales", 448 * 0.05)]:
        qkv, rotation, kv, places = make_step(cache, torch.float32, kernel_device)
        rotation[:, :16], rotation[:, 16:] = 1.0, 0.0
        qkv[:, 4 * 32] = 30_000

        write(qkv, rotation, kv, places)

        keys = decoded(kv)[0]
        assert (~keys.isnan()).sum() == 6 * 2 * 32
        assert keys.nan_to_num().max().item() == pytest.approx(largest)


@pytest.mark.parametrize("cache", CACHE_FORMATS[1:])
def test_same_bytes_before_ada(cache, kernel_device, kernel_dtype):
    """Q4"""
    qkv, rotation, kv, places = make_step(cache, kernel_dtype, kernel_device, (9, 3, 80))
    qkv[:, -1], qkv[:, -2] = 30_000, -1e-3
    # Quarter turns are exact, so the keys do not depend on which products the compiler fuses.
    rotation[:, :40], rotation[:, 40:] = 0.0, 1.0
    want = deepcopy(kv)

    rope_and_cache(qkv, rotation, want, places)
    with posing_as(80):
        rope_and_cache(qkv, rotation, kv, places)

    assert torch.equal(kv.keys.view(torch.uint8), want.keys.view(torch.uint8))
    assert torch.equal(kv.values.view(torch.uint8), want.values.view(torch.uint8))


def test_last_page_of_a_pool_past_2_to_the_31(kernel_device):
    """K6. On a CPU, the pages that are never touched take no memory."""
    pages = 2**31 // (2 * 16 * 32) + 2
    keys, values = torch.empty(2, pages, 2, 16, 32, dtype=FP8, device=kernel_device)
    table = torch.tensor([[pages - 1], [pages - 2]], dtype=torch.int32, device=kernel_device)
    kv = PagedKV(keys, values, table)
    places, work = plan_step(kv, 2, torch.float16, [1], [(0, 1)])
    qkv = torch.randint(-8, 8, (2, 6 * 32), device=kernel_device).half()

    query = rope_and_cache(qkv, torch.ones(2, 32, device=kernel_device), kv, places)
    out = paged_attention(query, kv, places, work, Scoring(1.0))

    assert torch.equal(values[-1, :, 0].half().flatten(), qkv[0, -64:])
    assert torch.equal(out, qkv[:, -64:])  # a lone token attends to its own value
