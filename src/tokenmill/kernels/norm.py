"""Residual add, RMS norm and quantization in one pass."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.fp8 import (
    Activation,
    Fp8Input,
    empty_activation,
    load_scale,
    quantize_reference,
    split_for,
    store_row,
    store_scaled,
)
from tokenmill.kernels.launch import (
    Pointer,
    await_inputs,
    kernel,
    launch,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.rows import row_place


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last axis, in float32."""
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).mul_(weight)


def add_rms_norm_reference(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, wanted: Fp8Input | None = None
) -> tuple[Activation, Tensor]:
    stream = x if residual is None else x + residual
    return quantize_reference(rms_norm_reference(stream, weight, eps), wanted, x.dtype), stream


@kernel()
def _add_rms_norm_kernel(
    x_ptr: Pointer,
    residual_ptr: Pointer,
    weight_ptr: Pointer,
    stream_ptr: Pointer,
    out_ptr: Pointer,
    scale_ptr: Pointer,
    eps: float,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token, cols = row_place(WIDTH, BLOCK)
    inside = cols < WIDTH
    offsets = token * WIDTH + cols
    weight = tl.load(weight_ptr + cols, mask=inside, other=0.0).to(tl.float32)
    scale = load_scale(None if SPAN else scale_ptr)
    release_next(CHAINED)
    await_inputs(CHAINED)
    x = tl.load(x_ptr + token * X_STRIDE + cols, mask=inside, other=0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        stream = x.to(stream_ptr.dtype.element_ty)
        tl.store(stream_ptr + offsets, stream, mask=inside)
        x = stream.to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if SPAN:
        store_row(out_ptr, scale_ptr, normed, WIDTH, SPAN)
    else:
        store_scaled(out_ptr + offsets, normed, inside, scale)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, wanted: Fp8Input | None = None
) -> tuple[Activation, Tensor]:
    """[tokens, width] twice -> the norm of their sum, and the sum."""
    if not uses_triton(x):
        return add_rms_norm_reference(x, residual, weight, eps, wanted)
    assert x.stride(1) == 1 and (residual is None or residual.is_contiguous())
    tokens, width = x.shape
    stream = x if residual is None else torch.empty_like(residual)
    result, out, scale = empty_activation(tokens, width, wanted, x.dtype, x.device)
    split = split_for(width, wanted, whole=True)
    launch(
        _add_rms_norm_kernel,
        split.grid(tokens),
        x,
        residual,
        weight,
        stream,
        out,
        scale,
        eps,
        X_STRIDE=x.stride(0),
        **split.arguments,
    )
    return result, stream
