"""Q4: E4M3 by bit operations against torch's casts, and posing as the cards that need them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tokenmill.kernels.e4m3 import kernel_view
from tokenmill.kernels.fp8 import FP8
from tokenmill.kernels.fp8_matmul.scales import WeightScales, decode_weight
from tokenmill.kernels.launch import hardware, posing_as
from tokenmill.kernels.linear import linear
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces
from tokenmill.kernels.rope_cache import rope_and_cache


def finite_codes():
    """All 254 of them, and two more zeros."""
    codes = torch.arange(256, dtype=torch.uint8)
    return codes.masked_fill(codes & 0x7F == 0x7F, 0).view(FP8)


@pytest.mark.parametrize("block", [(64, 64), (64, 32)], ids=["one scale", "blocks"])
def test_matmul_decodes_every_finite_code_exactly(block, kernel_device, kernel_dtype):
    weight = finite_codes().repeat(16).view(64, 64).to(kernel_device)
    scales = WeightScales(torch.ones(1, 64 // block[1], device=kernel_device), block)
    picking = torch.eye(64, dtype=kernel_dtype, device=kernel_device)
    with posing_as(80):
        got = linear(picking, weight, scales)
    assert torch.equal(got.T.float(), weight.float())


@pytest.mark.parametrize("capability", [80, 90])
def test_scratch_copy_is_rounded_once(capability, kernel_device, kernel_dtype):
    weight = finite_codes().repeat(3, 1).to(kernel_device)
    grid = torch.tensor([[0.3, 1e-3], [1.7, 0.011]], device=kernel_device)
    with posing_as(capability):
        got = decode_weight(weight, WeightScales(grid, (2, 128)), kernel_dtype)
    want = weight.float() * grid[[0, 0, 1]].repeat_interleave(128, dim=1)
    assert torch.equal(got, want.to(kernel_dtype))


@pytest.mark.parametrize("capability", [80, 90])
def test_encoding_rounds_to_even_and_saturates(capability, kernel_device):
    """Each code, each tie between two, and the floats on either side of both."""
    sizes = finite_codes()[:127].float()
    beyond = torch.tensor([464.0, 480.0, 1e30, torch.inf, 1e-30])
    points = torch.cat([sizes, (sizes[1:] + sizes[:-1]) / 2, beyond])
    points = torch.cat([points, points.nextafter(points * 2), points.nextafter(points / 2)])
    x = torch.cat([points, -points, 10 * torch.randn(2048 - 2 * len(points))]).view(8, 256)

    cache = torch.empty(2, 1, 1, 8, 256, dtype=FP8, device=kernel_device)
    positions = torch.arange(8, dtype=torch.int32, device=kernel_device)
    kv = PagedKV(*cache, page_table=positions.new_zeros(1, 1))
    qkv = torch.cat([torch.zeros(8, 512), x], dim=1).to(kernel_device)
    with posing_as(capability):
        rope_and_cache(qkv, qkv.new_ones(8, 256), kv, TokenPlaces(0 * positions, positions))

    want = x.clamp(-448, 448).to(FP8)
    assert torch.equal(kv.values[0, 0].cpu().view(torch.uint8), want.view(torch.uint8))


def test_a_pose_holds_in_every_thread_and_then_ends(device):
    weight = torch.empty(1, dtype=FP8, device=device)
    real = hardware(weight.device)
    with posing_as(89), ThreadPoolExecutor(1) as pool:
        with posing_as(80):
            assert pool.submit(kernel_view, weight).result().dtype == torch.uint8
        card = pool.submit(hardware, weight.device).result()
        assert (card.capability, card.shared_memory) == (89, 99 * 1024)
        assert kernel_view(weight).dtype == FP8
    assert hardware(weight.device) == real
