"""Cutting, joining and preparing an FP8 weight leave its values and its output as they were."""

import pytest
import torch

from tests.support.numerics import relative_error
from tokenmill.kernels.fp8 import Fp8Input
from tokenmill.kernels.launch import forcing_triton, posing_as
from tokenmill.quant.formats.fp8 import Fp8Weight

ALL = slice(None)


def random_weight(outputs, inputs, block, input_format=None, device="cpu"):
    generator = torch.Generator().manual_seed(outputs)
    plain = torch.randn(outputs, inputs, generator=generator) * outputs
    return Fp8Weight.quantize(plain.to(device), block, input_format)


def test_each_block_is_quantized_under_its_own_scale():
    plain = torch.ones(160, 300)
    plain[:128, 128:256], plain[128:, 256:] = 1e-4, -900.0
    weight = Fp8Weight.quantize(plain, (128, 128))
    torch.testing.assert_close(448 * weight.scales, torch.tensor([[1, 1e-4, 1], [1, 1, 900]]))
    torch.testing.assert_close(weight.decode(), plain, rtol=1e-6, atol=0)


@pytest.mark.parametrize("block", [(128, 128), (1, 128), (1, 768), (768, 768)])
@pytest.mark.parametrize("cut", [slice(0, 192), slice(192, 384), slice(576, 768), slice(136, 200)])
def test_shards_decode_to_their_slice(block, cut):
    """Q9"""
    weight = random_weight(768, 768, block)
    for rows, columns in [(cut, ALL), (ALL, cut), (cut, cut)]:
        shard = weight.shard(rows, columns)
        for each in (shard, shard.prepare(torch.float32, activations=True)):
            assert torch.equal(each.decode(), weight.decode()[rows, columns])


def test_four_column_shards_add_up_to_the_whole(kernel_device):
    """Q9"""
    weight = random_weight(144, 768, (128, 128), device=kernel_device)
    x = torch.randn(3, 768, device=kernel_device)
    cuts = [slice(start, start + 192) for start in range(0, 768, 192)]
    shards = [weight.shard(ALL, cut).prepare(x.dtype, activations=False) for cut in cuts]
    got = sum(w.multiply(x[:, cut].contiguous(), None) for w, cut in zip(shards, cuts, strict=True))
    assert relative_error(got, x.double() @ weight.decode().double().T) < 1e-5


@pytest.mark.parametrize(
    "sizes, block, prepared_block",
    [
        ([96, 32, 48], None, (1, 272)),
        ([96], None, (96, 272)),
        ([96, 32], (1, 272), (1, 272)),
        ([256, 160], (128, 128), (128, 128)),
        ([160, 64, 160], (128, 128), (32, 128)),
    ],
)
def test_fused_parts_keep_their_scales(sizes, block, prepared_block, kernel_device):
    """Q7. No block means a scale for each part."""
    parts = [random_weight(n, 272, block or (n, 272), device=kernel_device) for n in sizes]
    want = torch.cat([part.decode() for part in parts])
    x = torch.randn(2, 272, device=kernel_device)

    fused = Fp8Weight.fuse(parts)
    prepared = fused.prepare(x.dtype, activations=True)

    assert prepared.block == prepared_block
    assert torch.equal(fused.decode(), want) and torch.equal(prepared.decode(), want)
    assert relative_error(prepared.multiply(x, None), x.double() @ want.double().T) < 1e-5


def test_fused_parts_share_the_widest_input_scale():
    parts = [random_weight(16, 16, (16, 16), Fp8Input(torch.tensor([s]))) for s in (0.5, 2.0, 1.0)]
    assert Fp8Weight.fuse(parts).input_format.scale.tolist() == [2.0]
    assert not parts[0].fuses_with(random_weight(16, 16, (16, 16), Fp8Input()))


@pytest.mark.parametrize(
    "capability, outputs, group, activations, is_quantized",
    [
        (89, 32, 128, True, True),
        (89, 32, 128, False, False),
        (86, 32, 128, True, False),
        (90, 24, 128, True, False),
        (90, 32, 96, True, False),
    ],
)
def test_inputs_are_quantized_only_where_a_kernel_takes_them(
    capability, outputs, group, activations, is_quantized
):
    weight = random_weight(outputs, 384, (128, 128), Fp8Input(group=group))
    with posing_as(capability):
        prepared = weight.prepare(torch.bfloat16, activations=activations)
    assert (prepared.wanted_input is not None) == is_quantized


@pytest.mark.parametrize(
    "capability, text",
    [
        (
            80,
            "activations not quantized, decoded from bytes: Triton with block scales up to 128 "
            "tokens, then cuBLAS on a decoded copy",
        ),
        (
            89,
            "FP8 activations per group of 128, Triton on CUDA cores up to 8 tokens, then Triton "
            "with block scales up to 16 tokens, then tiled Triton with block scales",
        ),
    ],
)
def test_description_names_the_path(capability, text):
    """Q4"""
    weight = random_weight(256, 256, (128, 128), Fp8Input(group=128))
    with posing_as(capability), forcing_triton(True):
        described = weight.prepare(torch.bfloat16, activations=True).describe()
    assert described == f"FP8 in blocks of 128x128, {text}"
