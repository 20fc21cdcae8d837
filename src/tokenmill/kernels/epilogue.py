"""What the matmuls for few tokens share: a program's weight rows, and what follows its sums."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tokenmill.kernels.fp8 import (
    Activation,
    Fp8Input,
    Fp8Tensor,
    empty_activation,
    load_scale,
    store_scaled,
    values_of,
)
from tokenmill.kernels.launch import Block, Pointer, kernel, tl
from tokenmill.kernels.swiglu import gated


def prepare_epilogue(
    x: Activation, outputs: int, bias: Tensor | None, swiglu: bool, wanted: Fp8Input | None
) -> tuple[Activation, dict[str, Any]]:
    """The result, not yet written, and the arguments that a kernel hands to `finish_tile`."""
    assert wanted is None or wanted.scale is not None  # no program sees enough to fit a scale
    values = values_of(x)
    x_scale = x.scale if isinstance(x, Fp8Tensor) and not x.group else None
    width = outputs // 2 if swiglu else outputs
    result, out, out_scale = empty_activation(len(values), width, wanted, x.dtype, values.device)
    return result, {
        "x_scale_ptr": x_scale,
        "bias_ptr": bias,
        "out_ptr": out,
        "out_scale_ptr": out_scale,
        "tokens": len(values),
        "OUTPUTS": outputs,
        "PER_TOKEN": x_scale is not None and x_scale.dim() == 2,
        "SWIGLU": swiglu,
    }


@kernel()
def weight_rows(OUTPUTS: tl.constexpr, SWIGLU: tl.constexpr, BLOCK_N: tl.constexpr) -> Block:
    # Rows past the end repeat the last one, which spares the weight loads a mask.
    row = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), OUTPUTS - 1)
    if SWIGLU:  # gate and up rows alternate, so that one program holds both
        row = row // 2 + row % 2 * (OUTPUTS // 2)
    return row


@kernel()
def finish_tile(
    out: Block,
    x_scale_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    tokens: Block,
    OUTPUTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    SWIGLU: tl.constexpr,
) -> None:
    """Scale float32 [tokens, `weight_rows`] as the input asks, add the bias, gate, and store."""
    BLOCK_M: tl.constexpr = out.shape[0]
    BLOCK_N: tl.constexpr = out.shape[1]
    token = tl.arange(0, BLOCK_M)
    is_token = token < tokens
    if PER_TOKEN:
        out *= tl.load(x_scale_ptr + token, mask=is_token)[:, None]
    elif x_scale_ptr is not None:
        out *= tl.load(x_scale_ptr)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + weight_rows(OUTPUTS, SWIGLU, BLOCK_N)).to(tl.float32)[None, :]
    if SWIGLU:
        gate, up = tl.split(tl.reshape(out, (BLOCK_M, BLOCK_N // 2, 2)))
        out = gated(gate, up)
    width: tl.constexpr = OUTPUTS // 2 if SWIGLU else OUTPUTS
    cols = tl.program_id(0) * out.shape[1] + tl.arange(0, out.shape[1])
    inside = is_token[:, None] & (cols < width)[None, :]
    store_scaled(
        out_ptr + token[:, None] * width + cols[None, :], out, inside, load_scale(out_scale_ptr)
    )
