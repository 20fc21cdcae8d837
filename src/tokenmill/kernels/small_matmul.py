"""A linear layer for few tokens, where reading the weights is the whole cost."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.kernels.fp8 import Activation, Fp8Input, Fp8Tensor, empty_activation, store_scaled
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

MAX_TOKENS = 64


@dataclass(frozen=True)
class Tiles:
    tokens: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4
    prefetch: int = 0
    release: int = 0


def choose_tiles(tokens: int, weight: Tensor, input_bytes: int, card: Hardware) -> Tiles:
    """Tiles of 256 bytes of input per row, with as many in flight as shared memory allows."""
    outputs = weight.shape[0]
    block_tokens = max(16, next_power_of_2(tokens))
    block_inputs = 256 // input_bytes
    stage_bytes = block_inputs * (64 * weight.itemsize + block_tokens * input_bytes)
    # A narrow layer leaves processors idle, so each busy one must keep more loads in flight.
    stages = 6 if cdiv(outputs, 64) <= card.processors else 4
    return Tiles(block_tokens, 64, block_inputs, min(stages, card.shared_memory // stage_bytes - 1))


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
    PER_TOKEN: tl.constexpr,
    WIDEN: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    RELEASE: tl.constexpr,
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
        weight_scale = tl.load(weight_scale_ptr + row)
    if PREFETCH > 0:
        line: tl.constexpr = 1024 // weight_ptr.dtype.element_ty.primitive_bitwidth
        ahead = tl.minimum(tl.arange(0, PREFETCH) * line, INPUTS - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
            "=r,l",
            [weight_ptr + row.to(tl.int64)[:, None] * INPUTS + ahead[None, :]],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )

    await_inputs(CHAINED)
    if RELEASE == 1:
        release_next(CHAINED)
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
    if RELEASE == 0:
        release_next(CHAINED)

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
    """`linear_reference` on up to MAX_TOKENS tokens, then SwiGLU and a fixed scale if asked."""
    values, x_scale = (x.values, x.scale) if isinstance(x, Fp8Tensor) else (x, None)
    tokens, (outputs, inputs) = len(values), weight.shape
    assert values.is_contiguous() and weight.is_contiguous() and tokens <= MAX_TOKENS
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
        PER_TOKEN=isinstance(x, Fp8Tensor) and x.per_token,
        # FP8 tensor cores sum with fewer bits than a float32 model asks for.
        WIDEN=x_scale is not None and x.dtype == torch.float32,
        SWIGLU=swiglu,
        BLOCK_M=tiles.tokens,
        BLOCK_N=tiles.outputs,
        BLOCK_K=tiles.inputs,
        PREFETCH=tiles.prefetch,
        RELEASE=tiles.release,
        num_stages=tiles.stages,
        num_warps=tiles.warps,
    )
    return result
