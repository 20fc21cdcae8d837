"""The scales of an FP8 weight, and decoding the whole weight with them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.kernels.e4m3 import kernel_view, widen
from tokenmill.kernels.fp8 import Activation, Fp8Tensor, spread
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    next_power_of_2,
    tl,
)

LONGEST_RUN = 128  # products that FP8 tensor cores may sum before float32 takes over
SHORTEST_RUN = 32  # the depth of one of their instructions


@dataclass(frozen=True)
class WeightScales:
    grid: Tensor  # float32 [row blocks, column blocks]; the last of each may be partial
    block: tuple[int, int]  # the rows and columns that share a scale

    def by_row(self, outputs: int) -> Tensor:
        """[outputs, column blocks], or [1, column blocks] if all rows are alike."""
        if len(self.grid) in (1, outputs):
            return self.grid
        return self.grid.repeat_interleave(self.block[0], dim=0)[:outputs]

    def run_length(self, input_group: int | None) -> int | None:
        """A power of two of columns within which no scale changes; None if none ever does."""
        columns = self.block[1] if self.grid.shape[-1] > 1 else None
        if columns or input_group:
            return math.gcd(LONGEST_RUN, columns or 0, input_group or 0)
        return None

    @property
    def arguments(self) -> dict[str, object]:
        assert self.grid.is_contiguous()
        return {"scales_ptr": self.grid, "ROWS": self.block[0], "COLUMNS": self.block[1]}


def input_group(x: Activation) -> int | None:
    return x.group if isinstance(x, Fp8Tensor) else None


def group_arguments(x: Activation) -> dict[str, object]:
    """An input's scales as [groups, tokens], if it has several to a token."""
    if isinstance(x, Fp8Tensor) and x.group:
        return {"group_scales_ptr": x.scale.T.contiguous(), "GROUP": x.group}
    return {"group_scales_ptr": None, "GROUP": 0}


@kernel()
def load_scales(
    scales_ptr: Pointer,
    row: Block,
    column: Block,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Block:
    """The scale of each weight (row, column), none of which may lie outside the weight."""
    blocks: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    return tl.load(scales_ptr + row // ROWS * blocks + column // COLUMNS)


def decode_weight_reference(weight: Tensor, scales: WeightScales) -> Tensor:
    """Float32 [outputs, inputs]."""
    outputs, inputs = weight.shape
    return weight.float().mul_(spread(scales.by_row(outputs), scales.block[1], inputs))


@kernel()
def _decode_fp8_kernel(
    weight_ptr: Pointer,
    out_ptr: Pointer,
    scales_ptr: Pointer,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    first = tl.program_id(1) * BLOCK_K
    column = first + tl.arange(0, BLOCK_K)[None, :]
    inside = (row < OUTPUTS) & (column < INPUTS)
    offsets = row.to(tl.int64) * INPUTS + column
    scale = load_scales(scales_ptr, tl.minimum(row, OUTPUTS - 1), first, INPUTS, ROWS, COLUMNS)
    weight = widen(tl.load(weight_ptr + offsets, mask=inside), tl.float32)
    await_inputs(CHAINED)  # the kernel before may still be using the memory that `out` has taken
    tl.store(out_ptr + offsets, weight * scale, mask=inside)


def decode_weight(weight: Tensor, scales: WeightScales, dtype: torch.dtype) -> Tensor:
    """In one pass, scaled in float32 and rounded once."""
    assert weight.is_contiguous()
    outputs, inputs = weight.shape
    out = torch.empty_like(weight, dtype=dtype)
    columns = scales.run_length(None) or min(next_power_of_2(inputs), 512)
    rows = 4096 // columns
    launch(
        _decode_fp8_kernel,
        (cdiv(outputs, rows), cdiv(inputs, columns)),
        kernel_view(weight),
        out,
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_N=rows,
        BLOCK_K=columns,
        **scales.arguments,
    )
    return out
