"""FP8 matmuls with any grid of scales, on each kind of card, against float64."""

import pytest
import torch

from tests.support.numerics import (
    OUTPUT_FORMATS,
    ROUNDING,
    assert_same_activation,
    relative_error,
    wanted_input,
)
from tokenmill.kernels.fp8 import FP8, Fp8Input, Fp8Tensor, quantize_reference
from tokenmill.kernels.fp8_matmul import many_tokens
from tokenmill.kernels.fp8_matmul.scales import WeightScales
from tokenmill.kernels.launch import cdiv, forcing_triton, posing_as
from tokenmill.kernels.linear import Route, choose_route, linear, linear_reference, linear_swiglu
from tokenmill.kernels.swiglu import swiglu_reference

PLAIN, FIXED, PER_TOKEN, PER_GROUP = OUTPUT_FORMATS
WHOLE = 1 << 20  # a block this long spans the weight
BLOCKS, ROWS, TENSOR = (128, 128), (1, WHOLE), (WHOLE, WHOLE)
MIXES = [
    *((BLOCKS, input_format) for input_format in OUTPUT_FORMATS),
    ((32, 128), PER_GROUP),
    ((1, 128), PER_TOKEN),
    ((64, 64), PER_GROUP),
    ((48, 96), FIXED),
    ((128, 256), PER_GROUP),
    ((8, 8), PER_GROUP),
    (ROWS, PER_GROUP),
    (TENSOR, PER_GROUP),
]


def operands(block, input_format, tokens, outputs, inputs, dtype, device):
    """Neighbouring blocks and groups differ in size, so that a misplaced scale shows."""
    x = torch.randn(tokens, inputs, device=device)
    x *= (0.2 + torch.rand_like(x))[:, torch.arange(inputs) // 128]
    x = quantize_reference(x, wanted_input(input_format, device), dtype)
    weight = (60 * torch.randn(outputs, inputs, device=device)).clamp(-448, 448).to(FP8)
    grid = 0.2 + torch.rand(cdiv(outputs, block[0]), cdiv(inputs, block[1]), device=device)
    scales = WeightScales(grid * inputs**-0.5 / 30, block)
    return x, weight, scales, (0.3 * torch.randn(outputs, device=device)).to(dtype)


def exact(x, weight, scales, bias):
    rows, columns = (torch.arange(size, device=weight.device) for size in weight.shape)
    grid = scales.grid.double()[rows // scales.block[0]][:, columns // scales.block[1]]
    if isinstance(x, Fp8Tensor):
        x_scale = x.scale[:, columns // x.group] if x.group else x.scale
        x = x.values.double() * x_scale
    return x.double() @ (weight.double() * grid).T + (0 if bias is None else bias)


def check(arguments):
    got = linear(*arguments)
    assert got.dtype == arguments[0].dtype
    assert relative_error(got, exact(*arguments)) < ROUNDING[got.dtype]


@pytest.mark.parametrize("block, input_format", MIXES)
def test_reference_matches_float64(block, input_format):
    torch.manual_seed(0)
    arguments = operands(block, input_format, 5, 160, 400, torch.float32, "cpu")
    assert relative_error(linear_reference(*arguments), exact(*arguments)) < 1e-6


@pytest.mark.parametrize("block, input_format", MIXES)
@pytest.mark.parametrize("tokens", [3, 130])
def test_any_mix_of_scales_with_partial_blocks(tokens, block, input_format, kernel_device):
    with posing_as(90):
        check(operands(block, input_format, tokens, 144, 592, torch.float16, kernel_device))


@pytest.mark.parametrize("input_format", [PLAIN, PER_GROUP])
@pytest.mark.parametrize("tokens", [1, 13, 70, 129])
def test_whole_blocks_in_each_dtype(tokens, input_format, kernel_device, kernel_dtype):
    check(operands(BLOCKS, input_format, tokens, 256, 512, kernel_dtype, kernel_device))


def test_tokens_in_several_bands_of_wide_tiles(kernel_device, monkeypatch):
    monkeypatch.setattr(many_tokens, "choose_tiles", lambda *_: many_tokens.Tiles(64, 128, 3, 4))
    x, weight, scales, _ = operands(BLOCKS, PER_GROUP, 1130, 144, 144, torch.float16, kernel_device)
    check((x, weight, scales, None))


@pytest.mark.parametrize("block", [TENSOR, ROWS, BLOCKS, (64, 64)])
@pytest.mark.parametrize("tokens", [1, 20, 129])
def test_before_ada(tokens, block, kernel_device, kernel_dtype):
    """Q4"""
    with posing_as(80):
        check(operands(block, PLAIN, tokens, 136, 272, kernel_dtype, kernel_device))


@pytest.mark.parametrize(
    "tokens, inputs, block, input_format",
    [
        (1, 4096, TENSOR, FIXED),
        (3, 16, ROWS, PER_TOKEN),
        (8, 2320, (16, 128), PER_GROUP),
        (2, 592, (1, 64), FIXED),
        (5, 592, ROWS, PER_GROUP),
    ],
)
def test_cuda_cores_on_ada(tokens, inputs, block, input_format, kernel_device, kernel_dtype):
    with posing_as(89):
        check(operands(block, input_format, tokens, 38, inputs, kernel_dtype, kernel_device))


@pytest.mark.parametrize("output", OUTPUT_FORMATS)
@pytest.mark.parametrize("capability, tokens", [(89, 2), (90, 7), (90, 129)])
@pytest.mark.slow
def test_swiglu_where_gate_and_up_share_a_block(capability, tokens, output, kernel_device):
    arguments = operands(BLOCKS, PER_GROUP, tokens, 2 * 144, 272, torch.float16, kernel_device)
    wanted = wanted_input(output, kernel_device)
    want = quantize_reference(swiglu_reference(exact(*arguments)), wanted, torch.float16)
    with posing_as(capability):
        assert_same_activation(linear_swiglu(*arguments, wanted), want)


@pytest.mark.parametrize("capability, tokens", [(89, 3), (90, 3), (90, 130)])
def test_a_padding_token_of_nan_spoils_no_other(capability, tokens, kernel_device):
    x, *rest = operands(BLOCKS, PER_GROUP, tokens, 144, 592, torch.float16, kernel_device)
    x.values.view(torch.uint8)[-1], x.scale[-1] = 0x7F, torch.nan
    with posing_as(capability):
        got = linear(x, *rest)
    assert relative_error(got[:-1], exact(x, *rest)[:-1]) < ROUNDING[torch.float16]


@pytest.mark.parametrize(
    "capability, block, input_format, routes",
    [
        (80, ROWS, None, [Route.SMALL, Route.SMALL, Route.SCRATCH]),
        (80, BLOCKS, None, [Route.SMALL_BLOCKS, Route.SMALL_BLOCKS, Route.SCRATCH]),
        (89, BLOCKS, Fp8Input(), [Route.CUDA_CORES, Route.SMALL_BLOCKS, Route.TILED_BLOCKS]),
        (
            120,
            ROWS,
            Fp8Input(group=128),
            [Route.CUDA_CORES, Route.SMALL_BLOCKS, Route.TILED_BLOCKS],
        ),
        (100, BLOCKS, Fp8Input(), [Route.SMALL_BLOCKS, Route.SMALL_BLOCKS, Route.TILED_BLOCKS]),
    ],
)
def test_routes_change_only_after_powers_of_two(capability, block, input_format, routes):
    _, weight, scales, _ = operands(block, PLAIN, 1, 256, 256, torch.float16, "cpu")
    with posing_as(capability), forcing_triton(True):
        got = [choose_route(n, weight, scales, input_format, torch.float16) for n in range(1, 257)]
    few = 16 if input_format else 128
    assert got == [routes[0]] * 8 + [routes[1]] * (few - 8) + [routes[2]] * (256 - few)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "block, input_format", [(BLOCKS, PER_GROUP), (BLOCKS, FIXED), ((1, 128), PER_TOKEN)]
)
@pytest.mark.parametrize("tokens, blocks", [(1, 12), (3, 7), (20, 6), (50, 42)])
def test_blocks_in_folded_rows(tokens, blocks, block, input_format):
    """Hopper's kernel folds a row into 4, 2 or 1, and takes two blocks at a time."""
    torch.manual_seed(0)
    x, *rest = operands(block, input_format, tokens, 2 * 200, 128 * blocks, torch.bfloat16, "cuda")
    check((x, *rest))
    want = swiglu_reference(exact(x, *rest)).bfloat16()
    assert_same_activation(linear_swiglu(x, *rest), want)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "capability, input_format", [(80, PLAIN), (89, PER_GROUP), (90, PER_GROUP)]
)
@pytest.mark.parametrize("outputs, inputs", [(28672, 4096), (4096, 14336)])
def test_real_shapes_on_both_sides_of_each_handover(outputs, inputs, capability, input_format):
    torch.manual_seed(0)
    for tokens in (1, 8, 9, 16, 17, 64, 65, 128, 129, 1000):
        arguments = operands(BLOCKS, input_format, tokens, outputs, inputs, torch.bfloat16, "cuda")
        with posing_as(capability):
            got = linear(*arguments)
        want = exact(*arguments)
        assert (got - want).norm() / want.norm() < ROUNDING[torch.bfloat16], tokens
