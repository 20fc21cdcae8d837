"""Blackwell's kernels. Elsewhere they run whole, but for the block-scaled product itself."""

import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from tests.support.numerics import ROUNDING
from tokenmill.kernels.fp4 import MAGNITUDES, global_scale, quantize_fp4_reference
from tokenmill.kernels.fp4_matmul import FEW_TOKENS, fp4_linear, fp4_linear_reference
from tokenmill.kernels.fp4_operands import TILE_ROWS, quantize_fp4, tile_weight
from tokenmill.kernels.fp8 import FP8

pytest.importorskip("triton")
from tests.support.fp4_dot import provide_block_scaled_dot


@pytest.fixture
def fp4_device(kernel_device, monkeypatch):
    provide_block_scaled_dot(monkeypatch, kernel_device)
    return kernel_device


def unswizzle(scales, rows):
    """By the formula of cuBLAS's manual for block scaling factors."""
    columns = len(scales) // rows
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    tile = row // 128 * (columns // 4) + column // 4
    return scales[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4]


def assert_quantized_as_by_the_reference(x, scale, tile_rows):
    codes, scales = (each.view(torch.uint8).cpu() for each in quantize_fp4(x, scale, tile_rows))
    rows = len(codes)
    scales = unswizzle(scales, rows) if tile_rows == TILE_ROWS else scales.view(rows, -1)
    padded = torch.zeros(rows, 2 * codes.shape[1])
    padded[: len(x), : x.shape[1]] = x.float().cpu()
    want_codes, want_scales = quantize_fp4_reference(padded, scale.cpu())
    assert torch.equal(scales, want_scales.view(torch.uint8))
    assert torch.equal(codes, want_codes)


@pytest.mark.parametrize("tokens, width, tile_rows", [(3, 528, FEW_TOKENS), (130, 272, TILE_ROWS)])
def test_activations_match_bit_for_bit(tokens, width, tile_rows, kernel_device, kernel_dtype):
    """Blocks range from below the smallest scale to beyond the largest."""
    sizes = torch.exp2(torch.randint(-18, 9, (tokens, width // 16, 1)))
    x = (torch.randn(tokens, width // 16, 16) * sizes).flatten(1)
    x[0, :16], x[1, 20], x[2, 40] = 0, torch.inf, -torch.inf
    scale = torch.tensor([0.0137], device=kernel_device)
    assert_quantized_as_by_the_reference(x.to(kernel_device, kernel_dtype), scale, tile_rows)


@pytest.mark.parametrize("scale", [1.0, 0.3, 7e-4])
def test_ties_and_their_neighbours_round_as_in_the_reference(scale, kernel_device):
    middles = [(low + high) / 2 for low, high in pairwise(MAGNITUDES)]
    block = torch.tensor([6.0, *middles, -0.0, *(-each for each in middles)])
    exact = torch.arange(1, 127, dtype=torch.uint8).view(FP8).float()
    block_scales = torch.cat([exact, (exact[1:] + exact[:-1]) / 2])
    x = (block * (block_scales[:, None] * scale)).flatten()
    x = torch.stack([x, x.nextafter(2 * x), x.nextafter(0 * x)]).to(kernel_device)
    assert_quantized_as_by_the_reference(x, torch.tensor([scale], device=kernel_device), FEW_TOKENS)


class Layer:
    """Three fused parts, whose global scales differ (Q7)."""

    def __init__(self, outputs, inputs, device):
        parts = [0.02 * 3**i * p for i, p in enumerate(torch.randn(outputs, inputs).chunk(3))]
        quantized = [quantize_fp4_reference(part, global_scale(part)) for part in parts]
        self.codes, self.scales = (
            torch.cat(each).to(device) for each in zip(*quantized, strict=True)
        )
        self.row_scales = torch.cat([global_scale(p).expand(len(p)) for p in parts]).to(device)
        self.input_scale = torch.tensor([1.7e-3], device=device)

    def run(self, x, bias=None):
        tiled = tile_weight(self.codes, self.scales)
        return fp4_linear(x, self.input_scale, *tiled, self.row_scales, bias)

    def check(self, x, bias=None):
        weight = (self.codes, self.scales, self.row_scales)
        got, want = self.run(x, bias), fp4_linear_reference(x, self.input_scale, *weight, bias)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        errors = (got.double() - want.double()).norm(dim=1) / want.double().norm(dim=1)
        assert errors.max() < ROUNDING[x.dtype]


@pytest.mark.parametrize(
    "tokens, outputs, inputs, has_bias",
    [(1, 128, 256, False), (32, 9, 16, True), (33, 300, 784, False), (130, 129, 272, True)],
)
def test_awkward_shapes(tokens, outputs, inputs, has_bias, fp4_device, kernel_dtype):
    x = torch.randn(tokens, inputs + 16, device=fp4_device).to(kernel_dtype)[:, :inputs]
    bias = torch.randn(outputs, device=fp4_device).to(kernel_dtype) if has_bias else None
    Layer(outputs, inputs, fp4_device).check(x, bias)


def test_every_code_under_every_finite_scale(fp4_device, kernel_dtype):
    """Q5. Before the global scales apply, these sums are far beyond float16."""
    layer = Layer(254, 16, fp4_device)
    bits = torch.tensor([each for each in range(256) if each & 0x7F != 0x7F], dtype=torch.uint8)
    layer.scales = bits[:, None].to(fp4_device).view(FP8)
    layer.codes[:] = torch.arange(0x10, 0x100, 0x22, dtype=torch.uint8)
    layer.row_scales.fill_(0.25)
    layer.input_scale.fill_(1 / 448)
    got = layer.run(6 * torch.eye(16, dtype=kernel_dtype, device=fp4_device))

    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    want = 6 * 0.25 * values[:, None] * bits.view(FP8).float()
    torch.testing.assert_close(got.float().cpu(), want, rtol=ROUNDING[kernel_dtype], atol=0)


@pytest.mark.parametrize("tokens", [6, 40])
def test_nan_stays_in_its_row(tokens, fp4_device):
    layer = Layer(48, 272, fp4_device)
    x = torch.randn(tokens, 272, device=fp4_device).half()
    clean = layer.run(x)
    x[-3:], x[0, 100] = torch.nan, torch.nan
    got = layer.run(x)
    assert torch.equal(got[1:-3], clean[1:-3])
    assert got[0].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 1000])
def test_llama_8b_layer_in_a_graph(tokens, monkeypatch):
    provide_block_scaled_dot(monkeypatch, "cuda")
    torch.manual_seed(0)
    layer = Layer(6144, 4096, "cuda")
    x = torch.randn(tokens, 4096, device="cuda", dtype=torch.bfloat16)
    layer.check(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer.run(x)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(out, layer.run(x))


each_blackwell = pytest.mark.parametrize(
    "capability, shared_memory, instructions",
    [
        (100, 232_448, ["tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale", "tcgen05.cp"]),
        pytest.param(
            120,
            101_376,
            ["kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["sm_100", "sm_120"],
)


def compile_fp4(*arguments):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_fp4", *map(str, arguments)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr[-4000:]
    return json.loads(finished.stdout)


@each_blackwell
@pytest.mark.slow
def test_compiles_to_block_scaled_fp4_instructions(capability, shared_memory, instructions):
    compiled = compile_fp4(capability, shared_memory)

    names = sorted(name for name, _, _ in compiled)  # one for each tile, whatever the shape
    assert names == 2 * ["_fp4_matmul_kernel"] + 2 * ["_fp4_quantize_kernel"]
    for name, shared, ptx in compiled:
        assert shared <= shared_memory
        expected = instructions if name == "_fp4_matmul_kernel" else ["div.rn.f32"]
        assert [each for each in expected if each not in ptx] == []


@pytest.mark.slow
@each_blackwell
def test_experts_compile_to_them_too(capability, shared_memory, instructions):
    compiled = compile_fp4(capability, shared_memory, "experts")

    assert max(shared for _, shared, _ in compiled) <= shared_memory
    matmuls = [ptx for name, _, ptx in compiled if name == "_fp4_grouped_kernel"]
    assert len(matmuls) == 3
    assert all(each in ptx for each in instructions for ptx in matmuls)
    # In any other layout than that of the linear layers, each step would cross between threads.
    few = [(shared, ptx) for name, shared, ptx in compiled if name == "_four_bit_few_pairs_kernel"]
    assert few and all(shared <= 4096 and ptx.count("shfl.") < 60 for shared, ptx in few)
