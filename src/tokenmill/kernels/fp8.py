"""FP8 activations: how they are held, and how a kernel writes its result as one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
    uses_triton,
)

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 1e-12  # keeps an all-zero row from dividing by zero


@dataclass(frozen=True)
class Fp8Input:
    """How a layer wants its input: under a fixed scale [1], or else scales that fit each token."""

    scale: Tensor | None = None
    group: int | None = None  # the channels that share a fitted scale; None for all


@dataclass(frozen=True)
class Fp8Tensor:
    """`values * scale`, standing in for a [tokens, width] tensor of `dtype`."""

    values: Tensor
    scale: Tensor  # float32: [1], [tokens, 1], or [tokens, groups] of which the last may be partial
    dtype: torch.dtype
    group: int | None = None  # the channels that share a scale; None for all

    @property
    def per_token(self) -> bool:
        return self.scale.dim() == 2

    def float(self) -> Tensor:
        return self.values.float() * spread(self.scale, self.group, self.values.shape[1])


Activation: TypeAlias = Tensor | Fp8Tensor


def dynamic_scale(x: Tensor) -> Tensor:
    """[..., width] -> the float32 scales [..., 1] under which each row just fits FP8."""
    return (x.abs().amax(dim=-1, keepdim=True).float() / FP8_MAX).clamp_min(SMALLEST_SCALE)


def group_scales(x: Tensor, group: int) -> Tensor:
    """[tokens, width] -> the float32 scales [tokens, groups] under which each group just fits."""
    return dynamic_scale(F.pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group)))[..., 0]


def spread(scales: Tensor, group: int | None, width: int) -> Tensor:
    """[rows, groups] -> scales that broadcast over [rows, width]."""
    if group is None or group >= width:
        return scales
    return scales.repeat_interleave(group, dim=1)[:, :width]


def to_fp8(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantize_reference(x: Tensor, wanted: Fp8Input | None, dtype: torch.dtype) -> Activation:
    if wanted is None:
        return x.to(dtype)
    if wanted.group is not None:
        scale = group_scales(x, wanted.group)
        return Fp8Tensor(
            to_fp8(x, spread(scale, wanted.group, x.shape[1])), scale, dtype, wanted.group
        )
    scale = dynamic_scale(x) if wanted.scale is None else wanted.scale
    return Fp8Tensor(to_fp8(x, scale), scale, dtype)


def empty_activation(
    tokens: int, width: int, wanted: Fp8Input | None, dtype: torch.dtype, device: torch.device
) -> tuple[Activation, Tensor, Tensor | None]:
    """A kernel's result, with the values and the scale to hand to the kernel."""
    values = torch.empty(tokens, width, dtype=dtype if wanted is None else FP8, device=device)
    if wanted is None:
        return values, values, None
    scale = wanted.scale
    if scale is None:
        scale = torch.empty(tokens, 1, dtype=torch.float32, device=device)
    return Fp8Tensor(values, scale, dtype), values, scale


def is_per_token(wanted: Fp8Input | None) -> bool:
    return wanted is not None and wanted.scale is None


@kernel()
def fitting_scale(largest: Block) -> Block:
    return tl.maximum(largest / 448.0, 1e-12)


@kernel()
def saturate_to_fp8(x: Block, scale: Block) -> Block:
    return tl.clamp(x * (1.0 / scale), -448.0, 448.0).to(tl.float8e4nv)


@kernel()
def store_scaled(out_ptrs: Block, x: Block, mask: Block, scale_ptr: Pointer) -> None:
    """Store float32 values, in FP8 under the fixed scale if there is one."""
    if scale_ptr is not None:
        x = saturate_to_fp8(x, tl.load(scale_ptr))
    tl.store(out_ptrs, x, mask=mask)


@kernel()
def store_row(
    out_ptrs: Block,
    x: Block,
    mask: Block,
    scale_ptr: Pointer,
    token: Block,
    PER_TOKEN: tl.constexpr,
) -> None:
    """As `store_scaled`, for a token's whole row (zero where masked), which may set its scale."""
    if PER_TOKEN:
        scale = fitting_scale(tl.max(tl.abs(x)))
        tl.store(scale_ptr + token, scale)
        tl.store(out_ptrs, saturate_to_fp8(x, scale), mask=mask)
    else:
        store_scaled(out_ptrs, x, mask, scale_ptr)


def warps_for_row(block: int) -> int:
    return min(max(block // 512, 1), 16)


@kernel()
def _quantize_kernel(
    x_ptr: Pointer,
    out_ptr: Pointer,
    scale_ptr: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    inside = cols < WIDTH
    await_inputs(CHAINED)
    release_next(CHAINED)
    x = tl.load(x_ptr + token * WIDTH + cols, mask=inside, other=0.0).to(tl.float32)
    store_row(out_ptr + token * WIDTH + cols, x, inside, scale_ptr, token, PER_TOKEN)


def quantize(x: Activation, wanted: Fp8Input | None) -> Activation:
    """[tokens, width] in the form that is wanted; free if its producer has already done that."""
    if wanted is None or isinstance(x, Fp8Tensor):
        return x
    if not uses_triton(x):
        return quantize_reference(x, wanted, x.dtype)
    tokens, width = x.shape
    result, out, scale = empty_activation(tokens, width, wanted, x.dtype, x.device)
    block = next_power_of_2(width)
    launch(
        _quantize_kernel,
        (tokens,),
        x.contiguous(),
        out,
        scale,
        WIDTH=width,
        BLOCK=block,
        PER_TOKEN=is_per_token(wanted),
        num_warps=warps_for_row(block),
    )
    return result
