"""E4M3 weights, with a scale for the tensor, for each row, or for each block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.fp8 import Activation, Fp8Input, dynamic_scale, quantize, to_fp8
from tokenmill.kernels.launch import cdiv
from tokenmill.kernels.linear import linear, linear_swiglu
from tokenmill.quant.formats.base import NumberFormat, stack_rows


@dataclass(frozen=True)
class Fp8Weight(NumberFormat):
    values: Tensor  # [outputs, inputs]
    scales: Tensor  # float32 [row blocks, column blocks]; the last of each may be partial
    block: tuple[int, int]  # the rows and columns that share a scale: (1, inputs) is per row
    input_format: Fp8Input | None = None  # None: inputs stay unquantized

    @classmethod
    def quantize(
        cls, plain: Tensor, block: tuple[int, int], input_format: Fp8Input | None = None
    ) -> Self:
        (outputs, inputs), (rows, columns) = plain.shape, block
        padded = F.pad(plain, (0, -inputs % columns, 0, -outputs % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scales = dynamic_scale(blocks).amax(dim=1, keepdim=True)
        values = to_fp8(blocks, scales).view(padded.shape)[:outputs, :inputs]
        return cls(values.contiguous(), scales[:, 0, :, 0], block, input_format)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def format(self) -> str:
        return "fp8"

    @property
    def wanted_input(self) -> Fp8Input | None:
        return self.input_format

    def describe(self) -> str:
        return "FP8"

    def decode(self) -> Tensor:
        scales = self._scales_by(1, self.block[1])
        if scales.shape[1] > 1:
            scales = scales.repeat_interleave(self.block[1], dim=1)[:, : self.shape[1]]
        return self.values.float().mul_(scales)

    def shard(self, rows: slice, columns: slice) -> Self:
        """A cut inside a block makes the blocks smaller, and repeats their scales."""
        block, kept = [], []
        for part, size, unit in zip((rows, columns), self.shape, self.block, strict=True):
            start, stop, _ = part.indices(size)
            is_inside_one = start // unit == (stop - 1) // unit
            block.append(stop - start if is_inside_one else math.gcd(unit, start))
            kept.append(torch.arange(start, stop, block[-1], device=self.scales.device) // unit)
        scales = self.scales[kept[0]][:, kept[1]]
        values = self.values[rows, columns]
        return replace(self, values=values, scales=scales, block=(block[0], block[1]))

    def fuses_with(self, other: NumberFormat) -> bool:
        return (
            isinstance(other, Fp8Weight)
            and self.block[1] == other.block[1]
            and _kind(self.input_format) == _kind(other.input_format)
        )

    @classmethod
    def fuse(cls, parts: Sequence[Self]) -> Self:
        rows = math.gcd(*(p.block[0] for p in parts), *(p.shape[0] for p in parts[:-1]))
        columns, input_format = parts[0].block[1], parts[0].input_format
        fixed = [p.input_format.scale for p in parts if p.input_format]
        if fixed and fixed[0] is not None:
            # The parts share their input, so these agree; if not, the widest clips least.
            input_format = Fp8Input(torch.stack([s for s in fixed if s is not None]).amax(dim=0))
        return cls(
            stack_rows([part.values for part in parts]),
            stack_rows([part._scales_by(rows, columns) for part in parts]),
            (rows, columns),
            input_format,
        )

    def prepare(self, dtype: torch.dtype, *, activations: bool) -> Self:
        fits_tensor_cores = all(size % 16 == 0 for size in self.shape)
        by_rows = self.scales.shape[1] == 1 and len(self.scales) > 1
        block = (1, self.block[1]) if by_rows else self.block
        return type(self)(
            self.values.contiguous(),
            self._scales_by(*block).contiguous(),
            block,
            self.input_format if activations and fits_tensor_cores else None,
        )

    def multiply(self, x: Activation, bias: Tensor | None) -> Tensor:
        x = quantize(x, self.input_format)
        if self.scales.shape[1] > 1:
            return super().multiply(x, bias)
        return linear(x, self.values, self.scales[:, 0], bias)

    def multiply_swiglu(
        self, x: Activation, bias: Tensor | None, wanted: Fp8Input | None
    ) -> Activation:
        if self.scales.shape[1] > 1:
            return super().multiply_swiglu(x, bias, wanted)
        x = quantize(x, self.input_format)
        return linear_swiglu(x, self.values, self.scales[:, 0], bias, wanted)

    def _scales_by(self, rows: int, columns: int) -> Tensor:
        """The scales of smaller blocks that divide the present ones."""
        scales = self.scales.repeat_interleave(self.block[0] // rows, dim=0)
        scales = scales.repeat_interleave(self.block[1] // columns, dim=1)
        return scales[: cdiv(self.shape[0], rows), : cdiv(self.shape[1], columns)]


def _kind(wanted: Fp8Input | None) -> tuple[bool, int | None] | None:
    return None if wanted is None else (wanted.scale is None, wanted.group)
