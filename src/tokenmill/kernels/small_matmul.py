"""A linear layer for few tokens, where reading the weights is the whole cost."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.kernels.fp8 import (
    FP8,
    Activation,
    Fp8Input,
    Fp8Tensor,
    empty_activation,
    store_scaled,
)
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
from tokenmill.kernels.swiglu import gated


def max_tokens(weight: Tensor) -> int:
    """Beyond this, cuBLASLt is faster."""
    return 128 if weight.dtype == FP8 else 32


@dataclass(frozen=True)
class Tiles:
    tokens: int
    outputs: int
    inputs: int
    stages: int


def choose_tiles(tokens: int, weight: Tensor, input_bytes: int, card: Hardware) -> Tiles:
    block_tokens = max(16, next_power_of_2(tokens))
    if cdiv(len(weight), 64) <= card.processors:
        # A narrow layer leaves processors idle, so each busy one keeps many loads in flight.
        outputs, row_bytes, stages = (64, 512, 5) if block_tokens == 16 else (64, 256, 6)
    elif block_tokens <= 32:
        outputs, row_bytes, stages = 64, 256, 4
    else:
        outputs, row_bytes, stages = 128, 128, 4
    # Weights that must be widened first take room for one more tile.
    spare = weight.itemsize < input_bytes
    while (stages + spare) * row_bytes * (outputs + block_tokens) > card.shared_memory:
        if stages > 4:
            stages -= 1
        else:
            row_bytes //= 2
    return Tiles(block_tokens, outputs, row_bytes // input_bytes, stages)


@kernel("tokens")
def _small_matmul_kernel(
    x_ptr: Pointer,
    x_scale_ptr: Pointer,
    weight_ptr: Pointer,
    weight_scale_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    tokens: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PER_ROW: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    WIDEN: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.arange(0, BLOCK_M)
    is_token = token < tokens
    # Rows past the end repeat the last one, which spares the weight loads a mask.
    row = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), OUTPUTS - 1)
    if SWIGLU:  # gate and up rows alternate, so that one program holds both
        row = row // 2 + row % 2 * (OUTPUTS // 2)
    depth = tl.arange(0, BLOCK_K)
    weight_ptrs = weight_ptr + row.to(tl.int64)[:, None] * INPUTS + depth[None, :]
    x_ptrs = x_ptr + token[None, :] * INPUTS + depth[:, None]
    if weight_scale_ptr is not None:
        weight_scale = tl.load(weight_scale_ptr + row * PER_ROW)

    await_inputs(CHAINED)
    # The weights take the tensor cores' tall side, so tokens are padded to 16 rather than 64.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        if INPUTS % BLOCK_K == 0:
            weight = tl.load(weight_ptrs + start, eviction_policy="evict_first")
            x = tl.load(x_ptrs + start, mask=is_token[None, :], other=0.0)
        else:
            inside = depth < INPUTS - start
            weight = tl.load(weight_ptrs + start, mask=inside[None, :], other=0.0)
            x = tl.load(x_ptrs + start, mask=is_token[None, :] & inside[:, None], other=0.0)
        if WIDEN:
            x = x.to(tl.float16)
        total = tl.dot(weight.to(x.dtype), x, total, input_precision="ieee")
    release_next(CHAINED)  # any earlier, and waiting programs crowd out working ones

    out = tl.trans(total)
    if weight_scale_ptr is not None:
        out *= weight_scale[None, :]
    if PER_TOKEN:
        out *= tl.load(x_scale_ptr + token, mask=is_token)[:, None]
    elif x_scale_ptr is not None:
        out *= tl.load(x_scale_ptr)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + row).to(tl.float32)[None, :]
    if SWIGLU:
        gate, up = tl.split(tl.reshape(out, (BLOCK_M, BLOCK_N // 2, 2)))
        out = gated(gate, up)
    width: tl.constexpr = OUTPUTS // 2 if SWIGLU else OUTPUTS
    cols = tl.program_id(0) * out.shape[1] + tl.arange(0, out.shape[1])
    inside_out = is_token[:, None] & (cols < width)[None, :]
    store_scaled(out_ptr + token[:, None] * width + cols[None, :], out, inside_out, out_scale_ptr)


def small_matmul(
    x: Activation,
    weight: Tensor,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    swiglu: bool = False,
    wanted: Fp8Input | None = None,
) -> Activation:
    """`linear_reference` on up to `max_tokens`, then SwiGLU and a fixed scale if asked."""
    values, x_scale = (x.values, x.scale) if isinstance(x, Fp8Tensor) else (x, None)
    tokens, (outputs, inputs) = len(values), weight.shape
    assert values.is_contiguous() and weight.is_contiguous() and tokens <= max_tokens(weight)
    assert wanted is None or wanted.scale is not None
    width = outputs // 2 if swiglu else outputs
    result, out, out_scale = empty_activation(tokens, width, wanted, x.dtype, values.device)
    tiles = choose_tiles(tokens, weight, values.itemsize, hardware(values.device))
    launch(
        _small_matmul_kernel,
        (cdiv(outputs, tiles.outputs),),
        values,
        x_scale,
        weight,
        weight_scale,
        bias,
        out,
        out_scale,
        tokens,
        OUTPUTS=outputs,
        INPUTS=inputs,
        PER_ROW=int(weight_scale is not None and len(weight_scale) > 1),
        PER_TOKEN=isinstance(x, Fp8Tensor) and x.per_token,
        # FP8 tensor cores sum with fewer bits than a float32 model asks for.
        WIDEN=x_scale is not None and x.dtype == torch.float32,
        SWIGLU=swiglu,
        BLOCK_M=tiles.tokens,
        BLOCK_N=tiles.outputs,
        BLOCK_K=tiles.inputs,
        num_stages=tiles.stages,
    )
    return result
