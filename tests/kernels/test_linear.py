import pytest
import torch

from tests.support.numerics import (
    OUTPUT_FORMATS,
    ROUNDING,
    assert_same_activation,
    relative_error,
    wanted_input,
)
from tokenmill.kernels.fp8 import dynamic_scale, quantize_reference, to_fp8
from tokenmill.kernels.fp8_matmul.scales import WeightScales
from tokenmill.kernels.linear import linear, linear_reference, linear_swiglu
from tokenmill.kernels.norm import add_rms_norm
from tokenmill.kernels.swiglu import swiglu_reference

# FP8 weights have a scale per row, but for the last; the inputs are as each name says.
FORMATS = ["plain", "fp8 weights", "fixed scale", "scale per token", "two scales"]


def operands(number_format, tokens, outputs, inputs, dtype, device):
    x = torch.randn(tokens, inputs, device=device).to(dtype)
    weight = torch.randn(outputs, inputs, device=device) * inputs**-0.5
    weight *= 0.5 + torch.rand(outputs, 1, device=device)
    bias = torch.randn(outputs, device=device).to(dtype)
    if number_format == "plain":
        return x, weight.to(dtype), None, bias
    if number_format != "fp8 weights":
        input_format = "fixed scale" if number_format == "two scales" else number_format
        x = quantize_reference(x, wanted_input(input_format, device), dtype)
    scales = dynamic_scale(weight.view(1, -1) if number_format == "two scales" else weight)
    return x, to_fp8(weight, scales), WeightScales(scales, (outputs // len(scales), inputs)), bias


def exact(x, weight, scales, bias):
    decoded = weight.double() if scales is None else weight.double() * scales.grid
    return x.float().double() @ decoded.T + bias


@pytest.mark.parametrize("number_format", FORMATS)
def test_reference_matches_float64(number_format):
    arguments = operands(number_format, 5, 48, 80, torch.float32, "cpu")
    assert relative_error(linear_reference(*arguments), exact(*arguments)) < 1e-6


@pytest.mark.parametrize("number_format", FORMATS)
@pytest.mark.parametrize("tokens, outputs, inputs", [(1, 128, 512), (17, 83, 336), (32, 64, 16)])
def test_few_tokens(tokens, outputs, inputs, number_format, kernel_device, kernel_dtype):
    arguments = operands(number_format, tokens, outputs, inputs, kernel_dtype, kernel_device)
    assert relative_error(linear(*arguments), exact(*arguments)) < ROUNDING[kernel_dtype]


@pytest.mark.parametrize("number_format, output", [*zip(FORMATS[1:], OUTPUT_FORMATS, strict=True)])
def test_swiglu_epilogue(number_format, output, kernel_device, kernel_dtype):
    arguments = operands(number_format, 15, 2 * 400, 272, kernel_dtype, kernel_device)
    wanted = wanted_input(output, kernel_device)
    want = quantize_reference(swiglu_reference(exact(*arguments)), wanted, kernel_dtype)
    assert_same_activation(linear_swiglu(*arguments, wanted), want)


@pytest.mark.gpu
@pytest.mark.parametrize("number_format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 32, 33, 128, 129, 1000])
@pytest.mark.parametrize("outputs, inputs", [(6144, 4096), (4096, 14336)])
def test_real_shapes_on_both_sides_of_the_handover(outputs, inputs, tokens, number_format):
    arguments = operands(number_format, tokens, outputs, inputs, torch.bfloat16, "cuda")
    assert relative_error(linear(*arguments), exact(*arguments)) < ROUNDING[torch.bfloat16]


# Hopper's kernels: every fold and size of tile, each with a ragged end on all three axes.
RAGGED = [
    (1, 2 * 403, 4160),
    (7, 2 * 83, 336),
    (30, 2 * 403, 1056),
    (50, 2 * 83, 2080),
    (100, 2 * 83, 336),
    (129, 2 * 80, 336),
    (1000, 2 * 1008, 1040),
    (4500, 2 * 2000, 1168),
]


@pytest.mark.gpu
@pytest.mark.parametrize("number_format", ["plain", *FORMATS[2:]])
@pytest.mark.parametrize("tokens, outputs, inputs", RAGGED)
def test_ragged_shapes_repeatably(tokens, outputs, inputs, number_format):
    arguments = operands(number_format, tokens, outputs, inputs, torch.bfloat16, "cuda")
    first = linear(*arguments)
    assert relative_error(first, exact(*arguments)) < ROUNDING[torch.bfloat16]
    assert all(torch.equal(linear(*arguments), first) for _ in range(50))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "number_format, output",
    [("plain", "plain"), ("fixed scale", "fixed scale"), ("scale per token", "scale per token")],
)
@pytest.mark.parametrize("tokens, outputs, inputs", RAGGED)
def test_swiglu_of_ragged_shapes(tokens, outputs, inputs, number_format, output):
    """The fixed scale is so small that some results saturate."""
    arguments = operands(number_format, tokens, outputs, inputs, torch.bfloat16, "cuda")
    wanted = wanted_input(output, "cuda", scale=0.005)
    want = quantize_reference(swiglu_reference(exact(*arguments)), wanted, torch.bfloat16)
    assert_same_activation(linear_swiglu(*arguments, wanted), want)


@pytest.mark.gpu
def test_a_chain_of_layers_waits_for_each_input():
    """In a graph, several kernels start before the first has ended."""
    x, weight, scales, _ = operands("fp8 weights", 2, 4096, 4096, torch.bfloat16, "cuda")
    wanted, gains = wanted_input("fixed scale", "cuda"), torch.ones_like(x[0])

    def chain(between):
        out, stream = x, x
        for _ in range(20):
            normed, stream = add_rms_norm(out, stream, gains, 1e-5, wanted)
            between()
            out = linear(normed, weight, scales)
            between()
        return out

    chain(lambda: None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(got, chain(torch.cuda.synchronize))


@pytest.mark.gpu
def test_weight_past_2_to_the_31_elements():
    """K6"""
    weight = torch.empty(2**31 // 8192 + 64, 8192, dtype=torch.bfloat16, device="cuda").normal_()
    x = weight[:2].clone()
    want = x.double() @ weight[-64:].double().T
    assert relative_error(linear(x, weight)[:, -64:], want) < ROUNDING[torch.bfloat16]
