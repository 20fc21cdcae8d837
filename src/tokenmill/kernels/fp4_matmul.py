"""A linear layer on Blackwell's tensor cores, with weights and activations both in NVFP4.

cuBLASLt has this product too, but with one global scale for all rows. Fused parts have their own,
which must apply before the result narrows, so it would need a second pass.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.fp4 import BLOCK, decode_fp4, quantize_fp4_reference
from tokenmill.kernels.fp4_operands import TILE_DEPTH, TILE_ROWS, load_scales, quantize_fp4
from tokenmill.kernels.launch import (
    Block,
    Hardware,
    Pointer,
    await_inputs,
    hardware,
    kernel,
    launch,
    release_next,
    tl,
)

FEW_TOKENS = 32  # up to here a short tile serves, and beyond it one of `TILE_ROWS`


def choose_tile(tokens: int, card: Hardware) -> tuple[int, int]:
    """The tokens of a tile, and the stages of its loop."""
    # With few tokens the weights are the whole cost, so more of their tiles are kept in flight.
    tile_tokens, stages = (FEW_TOKENS, 5) if tokens <= FEW_TOKENS else (TILE_ROWS, 3)
    stage_bytes = (TILE_ROWS + tile_tokens) * (TILE_DEPTH // 2 + TILE_DEPTH // BLOCK)
    return tile_tokens, min(stages, card.shared_memory // stage_bytes)


def fp4_linear_reference(
    x: Tensor,
    input_scale: Tensor,
    codes: Tensor,
    block_scales: Tensor,
    row_scales: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs], for a weight in row-major order."""
    rounded = decode_fp4(*quantize_fp4_reference(x, input_scale), input_scale)
    weight = decode_fp4(codes, block_scales, row_scales[:, None])
    # Float64 is safe from a process that lets float32 products run as TF32.
    out = F.linear(rounded.double(), weight.double(), None if bias is None else bias.double())
    return out.to(x.dtype)


@kernel()
def _block_scaled_dot(a: Block, a_scales: Block, b: Block, b_scales: Block, total: Block) -> Block:
    """`total + a @ b.T`: the one step that needs Blackwell."""
    return tl.dot_scaled(a, a_scales, "e2m1", tl.trans(b), b_scales, "e2m1", total)


@kernel()
def sum_products(
    weight: Block,
    first_row: Block,
    inputs: Block,
    first_token: Block,
    depth_tiles: Block,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Block:
    """Float32 [rows, tokens], without global scales. Operands point to codes and block scales."""
    weight_ptr, weight_scales_ptr = weight
    x_ptr, x_scales_ptr = inputs
    token, row = first_token + tl.arange(0, BLOCK_M), first_row + tl.arange(0, BLOCK_N)
    row_bytes, row_blocks = depth_tiles * (BLOCK_K // 2), depth_tiles * (BLOCK_K // 16)
    pairs = tl.arange(0, BLOCK_K // 2)[None, :]
    x_ptrs = x_ptr + token[:, None] * row_bytes + pairs
    weight_ptrs = weight_ptr + row[:, None] * row_bytes + pairs
    x_scales_ptr += first_token * row_blocks
    weight_scales_ptr += first_row * row_blocks

    # The weights take the tensor cores' tall side, which must have 128 rows.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(depth_tiles):
        codes = tl.load(weight_ptrs + step * (BLOCK_K // 2))
        x = tl.load(x_ptrs + step * (BLOCK_K // 2))
        scales = load_scales(weight_scales_ptr, step, row_blocks, BLOCK_N, BLOCK_K // 16)
        x_scales = load_scales(x_scales_ptr, step, row_blocks, BLOCK_M, BLOCK_K // 16)
        total = _block_scaled_dot(codes, scales, x, x_scales, total)
    return total


@kernel("tokens", "depth_tiles")
def _fp4_matmul_kernel(
    x_ptr: Pointer,
    x_scales_ptr: Pointer,
    input_scale_ptr: Pointer,
    weight_ptr: Pointer,
    weight_scales_ptr: Pointer,
    row_scales_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
    tokens: int,
    outputs: int,
    depth_tiles: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    first_token = tl.program_id(0).to(tl.int64) * BLOCK_M
    first_row = tl.program_id(1).to(tl.int64) * BLOCK_N
    token, row = first_token + tl.arange(0, BLOCK_M), first_row + tl.arange(0, BLOCK_N)
    weight, x = (weight_ptr, weight_scales_ptr), (x_ptr, x_scales_ptr)
    await_inputs(CHAINED)
    total = sum_products(weight, first_row, x, first_token, depth_tiles, BLOCK_M, BLOCK_N, BLOCK_K)
    release_next(CHAINED)

    is_row = row < outputs
    scales = tl.load(row_scales_ptr + row, mask=is_row, other=0.0) * tl.load(input_scale_ptr)
    out = tl.trans(total) * scales[None, :]
    if bias_ptr is not None:
        out += tl.load(bias_ptr + row, mask=is_row, other=0.0).to(tl.float32)[None, :]
    inside = (token < tokens)[:, None] & is_row[None, :]
    tl.store(out_ptr + token[:, None] * outputs + row[None, :], out, mask=inside)


def fp4_linear(
    x: Tensor,
    input_scale: Tensor,
    codes: Tensor,
    block_scales: Tensor,
    row_scales: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """`fp4_linear_reference`, for codes and block scales from `tile_weight`."""
    tokens, outputs = len(x), len(row_scales)
    tile_tokens, stages = choose_tile(tokens, hardware(x.device))
    x_codes, x_scales = quantize_fp4(x, input_scale, tile_tokens)
    assert x_codes.shape[1] == codes.shape[1]
    out = x.new_empty(tokens, outputs)
    launch(
        _fp4_matmul_kernel,
        (len(x_codes) // tile_tokens, len(codes) // TILE_ROWS),
        x_codes,
        x_scales,
        input_scale,
        codes,
        block_scales,
        row_scales,
        bias,
        out,
        tokens,
        outputs,
        codes.shape[1] // (TILE_DEPTH // 2),
        BLOCK_M=tile_tokens,
        BLOCK_N=TILE_ROWS,
        BLOCK_K=TILE_DEPTH,
        num_stages=stages,
    )
    return out
