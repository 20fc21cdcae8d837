"""FP8 activations: how they are held, and how a kernel writes its result as one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.e4m3 import saturate_to_fp8
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.rows import RowSplit, row_place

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

    @property
    def format(self) -> Fp8Input:
        return Fp8Input(group=self.group) if self.per_token else Fp8Input(self.scale)

    def float(self) -> Tensor:
        return self.values.float() * spread(self.scale, self.group, self.values.shape[1])


Activation: TypeAlias = Tensor | Fp8Tensor


def values_of(x: Activation) -> Tensor:
    return x.values if isinstance(x, Fp8Tensor) else x


def needs_widening(x: Activation) -> bool:
    """FP8 tensor cores sum with fewer bits than a float32 model asks for."""
    return isinstance(x, Fp8Tensor) and x.dtype == torch.float32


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


def group_within(wanted: Fp8Input | None, width: int) -> int | None:
    """The channels that share a scale, if a token of this width has several."""
    return wanted.group if wanted and wanted.group and wanted.group < width else None


def to_fp8(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantize_reference(x: Tensor, wanted: Fp8Input | None, dtype: torch.dtype) -> Activation:
    if wanted is None:
        return x.to(dtype)
    if group := group_within(wanted, x.shape[1]):
        scale = group_scales(x, group)
        return Fp8Tensor(to_fp8(x, spread(scale, group, x.shape[1])), scale, dtype, group)
    scale = dynamic_scale(x) if wanted.scale is None else wanted.scale
    return Fp8Tensor(to_fp8(x, scale), scale, dtype)


def empty_activation(
    tokens: int, width: int, wanted: Fp8Input | None, dtype: torch.dtype, device: torch.device
) -> tuple[Activation, Tensor, Tensor | None]:
    """A kernel's result, with the values and the scale to hand to the kernel."""
    values = torch.empty(tokens, width, dtype=dtype if wanted is None else FP8, device=device)
    if wanted is None:
        return values, values, None
    scale, group = wanted.scale, group_within(wanted, width)
    if group:  # a group's scales lie together, as the matmuls read them
        scale = torch.empty(cdiv(width, group), tokens, dtype=torch.float32, device=device).T
    elif scale is None:
        scale = torch.empty(tokens, 1, dtype=torch.float32, device=device)
    return Fp8Tensor(values, scale, dtype, group), values, scale


def is_per_token(wanted: Fp8Input | None) -> bool:
    """Whether scales are fitted to each token, be it one or one for each group."""
    return wanted is not None and wanted.scale is None


def if_fixed(wanted: Fp8Input | None) -> Fp8Input | None:
    """What a kernel can write if none of its programs sees a whole token, to fit a scale to it."""
    return None if is_per_token(wanted) else wanted


@kernel()
def fitting_scale(largest: Block) -> Block:
    return tl.maximum(largest / 448.0, 1e-12)


@kernel()
def load_scale(scale_ptr: Pointer) -> Block:
    """A fixed one. It is seldom in any cache, so short kernels ask before they wait for inputs."""
    return 1.0 if scale_ptr is None else tl.load(scale_ptr)


@kernel()
def store_scaled(out_ptrs: Block, x: Block, mask: Block, scale: Block) -> None:
    """Store float32 values, under the scale if the destination is FP8."""
    if out_ptrs.dtype.element_ty.primitive_bitwidth == 8:
        x = saturate_to_fp8(x, scale, out_ptrs)
    tl.store(out_ptrs, x, mask=mask)


def split_for(width: int, wanted: Fp8Input | None, *, whole: bool = False) -> RowSplit:
    """For a kernel that ends in `store_row`.

    With `whole`, a program takes all of a token, as it must to fit one scale to it.
    """
    row, group = next_power_of_2(width), group_within(wanted, width)
    span = (group or row) if is_per_token(wanted) else 0
    return RowSplit(width, row if whole else max(span, min(row, 2048)), span)


@kernel()
def store_row(
    out_ptr: Pointer, scale_ptr: Pointer, x: Block, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """As `store_scaled`, for those at `row_place` (zero past the end), which may set scales."""
    BLOCK: tl.constexpr = x.shape[0]
    token, cols = row_place(WIDTH, BLOCK)
    out_ptrs = out_ptr + token * WIDTH + cols
    if SPAN == 0:
        store_scaled(out_ptrs, x, cols < WIDTH, load_scale(scale_ptr))
    elif SPAN >= WIDTH:
        scale = fitting_scale(tl.max(tl.abs(x)))
        tl.store(scale_ptr + token, scale)
        tl.store(out_ptrs, saturate_to_fp8(x, scale, out_ptr), mask=cols < WIDTH)
    else:
        blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
        groups = tl.program_id(0) % blocks * (BLOCK // SPAN) + tl.arange(0, BLOCK // SPAN)
        grouped = tl.reshape(x, (BLOCK // SPAN, SPAN))
        scales = fitting_scale(tl.max(tl.abs(grouped), axis=1))
        tokens = tl.num_programs(0) // blocks
        tl.store(scale_ptr + groups * tokens + token, scales, mask=groups * SPAN < WIDTH)
        codes = saturate_to_fp8(grouped, scales[:, None], out_ptr)
        tl.store(out_ptrs, tl.reshape(codes, (BLOCK,)), mask=cols < WIDTH)


@kernel()
def _quantize_kernel(
    x_ptr: Pointer,
    out_ptr: Pointer,
    scale_ptr: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token, cols = row_place(WIDTH, BLOCK)
    release_next(CHAINED)
    await_inputs(CHAINED)
    x = tl.load(x_ptr + token * WIDTH + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    store_row(out_ptr, scale_ptr, x, WIDTH, SPAN)


def quantize(x: Activation, wanted: Fp8Input | None) -> Activation:
    """[tokens, width] in the form that is wanted; free if its producer has already done that."""
    if wanted is None or isinstance(x, Fp8Tensor):
        return x
    if not uses_triton(x):
        return quantize_reference(x, wanted, x.dtype)
    tokens, width = x.shape
    result, out, scale = empty_activation(tokens, width, wanted, x.dtype, x.device)
    split = split_for(width, wanted)
    launch(_quantize_kernel, split.grid(tokens), x.contiguous(), out, scale, **split.arguments)
    return result
