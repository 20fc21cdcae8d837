"""Block scales for many tokens in FP8: cuBLASLt where it has them, else a tiled kernel."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.fp8 import Fp8Tensor, needs_widening
from tokenmill.kernels.fp8_matmul.scales import WeightScales, group_arguments, load_scales
from tokenmill.kernels.launch import (
    Hardware,
    Pointer,
    await_inputs,
    cdiv,
    hardware,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
)

MAX_TOKENS_BEFORE_LIBRARY = 64
_CUDA_VERSION = tuple(int(part) for part in (torch.version.cuda or "0").split("."))


def library_has_blocks(
    weight: Tensor, scales: WeightScales, group: int | None, dtype: torch.dtype
) -> bool:
    outputs, inputs = weight.shape
    return (
        weight.is_cuda
        and hardware(weight.device).capability == 90
        and _CUDA_VERSION >= (12, 9)
        and (*scales.block, group, dtype) == (128, 128, 128, torch.bfloat16)
        and outputs % 128 == 0
        # It takes each row of scales to be padded to four, and silently misreads any other.
        and inputs % (4 * 128) == 0
    )


def library_matmul(
    x: Fp8Tensor, weight: Tensor, scales: WeightScales, bias: Tensor | None = None
) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs], if `library_has_blocks`."""
    values, x_scales, tokens = x.values, x.scale.T, len(x.values)
    if padding := -tokens % 4:  # each group's scales must start at a multiple of 16 bytes
        values = F.pad(values.view(torch.uint8), (0, 0, 0, padding)).view(values.dtype)
        x_scales = F.pad(x_scales, (0, padding))
    out = torch._scaled_mm(
        values, weight.T, x_scales.contiguous().T, scales.grid.T, out_dtype=x.dtype
    )[:tokens]
    return out if bias is None else out.add_(bias)


@dataclass(frozen=True)
class Tiles:
    tokens: int
    outputs: int
    stages: int
    warps: int


def choose_tiles(tokens: int, outputs: int, card: Hardware) -> Tiles:
    """Small enough that programs share a processor: one scales its sums while another adds."""
    bands = cdiv(next_power_of_2(tokens), 64)
    if bands * cdiv(outputs, 32) <= card.processors:
        return Tiles(64, 32, stages=8, warps=4)
    if bands == 1 or bands * cdiv(outputs, 128) < card.processors:
        return Tiles(64, 64, stages=5, warps=4)
    return Tiles(64, 128, stages=3, warps=4)


@kernel("tokens")
def _tiled_blocks_kernel(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    x_scale_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
    tokens: int,
    scales_ptr: Pointer,
    group_scales_ptr: Pointer,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    WIDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Programs that run together share a band of tokens, so that both operands stay in L2.
    BAND: tl.constexpr = 1024 // BLOCK_M
    band_programs: tl.constexpr = BAND * ((OUTPUTS + BLOCK_N - 1) // BLOCK_N)
    band, place = tl.program_id(0) // band_programs, tl.program_id(0) % band_programs
    height = tl.minimum(tl.cdiv(tokens, BLOCK_M) - band * BAND, BAND)
    out_token = (band * BAND + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_row = place // height * BLOCK_N
    out_row = first_row + tl.arange(0, BLOCK_N)
    # Tokens and rows past the end repeat the last one, which spares the loads a mask.
    token, row = tl.minimum(out_token, tokens - 1), tl.minimum(out_row, OUTPUTS - 1)
    depth = tl.arange(0, RUN)
    x_ptrs = x_ptr + token.to(tl.int64)[:, None] * INPUTS + depth[None, :]
    weight_ptrs = weight_ptr + row.to(tl.int64)[None, :] * INPUTS + depth[:, None]

    await_inputs(CHAINED)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in tl.range(0, INPUTS, RUN, num_stages=STAGES):
        if INPUTS % RUN == 0:
            x, weight = tl.load(x_ptrs + start), tl.load(weight_ptrs + start)
        else:
            inside = depth < INPUTS - start
            x = tl.load(x_ptrs + start, mask=inside[None, :], other=0.0)
            weight = tl.load(weight_ptrs + start, mask=inside[:, None], other=0.0)
        if ROWS % BLOCK_N == 0:  # one scale for the tile, so one operation for each sum
            scales = load_scales(scales_ptr, first_row, start, INPUTS, ROWS, COLUMNS)
        else:
            scales = load_scales(scales_ptr, row, start, INPUTS, ROWS, COLUMNS)[None, :]
        if GROUP:
            scales *= tl.load(group_scales_ptr + start // GROUP * tokens + token)[:, None]
        if WIDEN:
            x, weight = x.to(tl.float16), weight.to(tl.float16)
        total += tl.dot(x, weight) * scales
    release_next(CHAINED)

    if PER_TOKEN:
        total *= tl.load(x_scale_ptr + token)[:, None]
    elif x_scale_ptr is not None:
        total *= tl.load(x_scale_ptr)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + row).to(tl.float32)[None, :]
    out_ptrs = out_ptr + out_token.to(tl.int64)[:, None] * OUTPUTS + out_row[None, :]
    tl.store(out_ptrs, total, mask=(out_token < tokens)[:, None] & (out_row < OUTPUTS)[None, :])


def tiled_matmul(
    x: Fp8Tensor, weight: Tensor, scales: WeightScales, bias: Tensor | None = None
) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs], where either's scale changes along a row."""
    run = scales.run_length(x.group)
    assert x.values.is_contiguous() and weight.is_contiguous() and run
    tokens, (outputs, inputs) = len(x.values), weight.shape
    out = torch.empty(tokens, outputs, dtype=x.dtype, device=weight.device)
    tiles = choose_tiles(tokens, outputs, hardware(weight.device))
    launch(
        _tiled_blocks_kernel,
        (cdiv(tokens, tiles.tokens) * cdiv(outputs, tiles.outputs),),
        x.values,
        weight,
        None if x.group else x.scale,
        bias,
        out,
        tokens,
        OUTPUTS=outputs,
        INPUTS=inputs,
        PER_TOKEN=x.per_token and not x.group,
        WIDEN=needs_widening(x),
        BLOCK_M=tiles.tokens,
        BLOCK_N=tiles.outputs,
        RUN=run,
        STAGES=tiles.stages,
        num_warps=tiles.warps,
        **scales.arguments,
        **group_arguments(x),
    )
    return out
