import pytest
import torch

from tests.support.latent import poisoned_latents
from tests.support.numerics import ROUNDING, relative_error
from tokenmill.kernels.fp8 import FP8, Fp8Input, to_fp8
from tokenmill.kernels.latent.cache import LatentNorm, cache_latents, cache_latents_reference
from tokenmill.kernels.latent.parts import read_cache
from tokenmill.kernels.latent.widths import Widths
from tokenmill.kernels.launch import hardware
from tokenmill.kernels.norm import rms_norm_reference
from tokenmill.kernels.paged_kv import TokenPlaces

WIDTHS = Widths(heads=35, rank=40, plain=8, rope=12, value=8)  # more heads than one program takes


def check_against_reference(dtype, cached, device, interleaved=True, rounding=None, widths=WIDTHS):
    """Positions 14 to 16 of one sequence, and a row of padding."""
    sizes = [widths.heads * (widths.plain + widths.rope), widths.rank + widths.rope]
    fused = torch.randn(4, sum(sizes), device=device).to(dtype)
    fused[3] = torch.nan
    query, compressed = fused.split(sizes, dim=1)
    rotation = torch.randn(4, widths.rope, device=device)
    norm = LatentNorm(torch.randn(widths.rank, device=device).to(dtype), 0.1, rounding)
    places = TokenPlaces(
        *(
            torch.tensor(n, dtype=torch.int32, device=device)
            for n in ([1, 1, 1, -1], [14, 15, 16, 0])
        )
    )
    results = []
    for function in (cache_latents, cache_latents_reference):
        kv = poisoned_latents(widths, cached, device, rows=2, length=32)
        by_head = query.unflatten(1, (widths.heads, -1))
        queries = function(by_head, compressed, rotation, kv, places, norm, interleaved)
        results.append([*(each[:3] for each in queries), *read_cache(kv, 1, 14, 17)])
        assert (~kv.values.float().isnan()).sum() == 3 * widths.rank
        assert (~kv.keys.float().isnan()).sum() == 3 * widths.rope
    for got, want in zip(*results, strict=True):
        assert relative_error(got, want) < ROUNDING[dtype]


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("is_fp8", [False, True])
def test_kernel_matches_reference(is_fp8, interleaved, kernel_dtype, kernel_device):
    check_against_reference(
        kernel_dtype, FP8 if is_fp8 else kernel_dtype, kernel_device, interleaved
    )


@pytest.mark.parametrize("scales", ["fixed", "per token", "per group"])
def test_latent_rounded_as_an_input(scales, kernel_device):
    if not hardware(torch.device(kernel_device)).has_fp8:
        pytest.skip("this card quantizes no inputs")
    fixed = torch.tensor([0.004], device=kernel_device) if scales == "fixed" else None
    rounding = Fp8Input(fixed, 16 if scales == "per group" else None)
    check_against_reference(torch.float32, torch.float32, kernel_device, rounding=rounding)


@pytest.mark.gpu
def test_real_widths():
    torch.manual_seed(0)
    widths = Widths(heads=128, rank=512, plain=128, rope=64, value=128)
    check_against_reference(torch.bfloat16, FP8, "cuda", widths=widths)


def test_the_largest_latent_just_fits_fp8():
    weight = torch.linspace(-7, 2, 512)
    latents = rms_norm_reference(1e4 * torch.eye(512), weight, 1e-6)
    scale = LatentNorm(weight, 1e-6).fp8_scale()
    assert (latents / scale).abs().max() == pytest.approx(448)
    assert relative_error(to_fp8(latents, scale).float() * scale, latents) < 2**-4
