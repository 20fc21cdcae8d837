"""FP8 times FP8 without tensor cores, for very few tokens on cards with slow memory.

A program takes a handful of rows, so that even a narrow layer keeps every processor reading. Each
thread loads 16 columns of all of them and of every token, and sums its products in float32.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.epilogue import finish_tile, prepare_epilogue, weight_rows
from tokenmill.kernels.fp8 import Activation, Fp8Input, Fp8Tensor
from tokenmill.kernels.fp8_matmul.scales import WeightScales, group_arguments, load_scales
from tokenmill.kernels.launch import (
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
)

CAPABILITIES = (89, 120)
MAX_TOKENS = 8


@dataclass(frozen=True)
class Tiles:
    outputs: int
    warps: int


def choose_tiles(tokens: int, inputs: int) -> Tiles:
    warps = min(next_power_of_2(cdiv(inputs, 32 * 16)), 4)
    return Tiles(outputs=8 if tokens <= 2 else 4, warps=warps)


@kernel("tokens")
def _cuda_core_matmul_kernel(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    scales_ptr: Pointer,
    group_scales_ptr: Pointer,
    x_scale_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    tokens: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    THREADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # The axes are tokens, rows and columns. With 16 columns each, the threads span the last alone.
    token = tl.minimum(tl.arange(0, BLOCK_M), tokens - 1)[:, None, None]
    rows = weight_rows(OUTPUTS, SWIGLU, BLOCK_N)
    row = rows[None, :, None]
    depth = tl.arange(0, THREADS * 16)[None, None, :]
    weight_ptrs = weight_ptr + row.to(tl.int64) * INPUTS + depth
    x_ptrs = x_ptr + token * INPUTS + depth

    await_inputs(CHAINED)
    total = tl.zeros((BLOCK_M, BLOCK_N, THREADS), tl.float32)
    for start in range(0, INPUTS, THREADS * 16):
        inside = depth < INPUTS - start
        weight = tl.load(weight_ptrs + start, mask=inside, other=0.0, eviction_policy="evict_first")
        x = tl.load(x_ptrs + start, mask=inside, other=0.0)
        products = x.to(tl.float32) * weight.to(tl.float32)
        sums = tl.sum(tl.reshape(products, (BLOCK_M, BLOCK_N, THREADS, 16)), axis=3)
        column = tl.minimum(start + 16 * tl.arange(0, THREADS), INPUTS - 1)[None, None, :]
        if COLUMNS < INPUTS:
            sums *= load_scales(scales_ptr, row, column, INPUTS, ROWS, COLUMNS)
        if GROUP:
            sums *= tl.load(group_scales_ptr + column // GROUP * tokens + token)
        total += sums
    release_next(CHAINED)

    out = tl.sum(total, axis=2)
    if COLUMNS >= INPUTS:
        out *= tl.load(scales_ptr + rows // ROWS)[None, :]
    finish_tile(
        out, x_scale_ptr, bias_ptr, out_ptr, out_scale_ptr, tokens, OUTPUTS, PER_TOKEN, SWIGLU
    )


def cuda_core_matmul(
    x: Activation,
    weight: Tensor,
    scales: WeightScales,
    bias: Tensor | None = None,
    *,
    swiglu: bool = False,
    wanted: Fp8Input | None = None,
) -> Activation:
    """As `small_matmul`, on up to `MAX_TOKENS` in FP8, and with any scales."""
    assert isinstance(x, Fp8Tensor) and x.values.is_contiguous() and weight.is_contiguous()
    tokens, (outputs, inputs) = len(x.values), weight.shape
    assert tokens <= MAX_TOKENS and inputs % 16 == 0
    result, epilogue = prepare_epilogue(x, outputs, bias, swiglu, wanted)
    tiles = choose_tiles(tokens, inputs)
    launch(
        _cuda_core_matmul_kernel,
        (cdiv(outputs, tiles.outputs),),
        x.values,
        weight,
        INPUTS=inputs,
        BLOCK_M=next_power_of_2(tokens),
        BLOCK_N=tiles.outputs,
        THREADS=32 * tiles.warps,
        num_warps=tiles.warps,
        **scales.arguments,
        **group_arguments(x),
        **epilogue,
    )
    return result
