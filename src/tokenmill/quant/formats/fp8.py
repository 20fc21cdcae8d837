"""E4M3 weights, with a scale for the tensor, for each row, or for each block."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.checkpoint.cut import Rows
from tokenmill.kernels.fp8 import (
    Activation,
    Fp8Input,
    dynamic_scale,
    group_within,
    quantize,
    to_fp8,
)
from tokenmill.kernels.fp8_matmul.scales import WeightScales, decode_weight_reference
from tokenmill.kernels.launch import cdiv, hardware
from tokenmill.kernels.linear import Route, choose_route, linear, linear_swiglu
from tokenmill.quant.formats.base import NumberFormat, bands, reblock, stack_rows

SIZE_UNIT = 16  # of the outputs and inputs that FP8 tensor cores multiply


@dataclass(frozen=True)
class Fp8Weight(NumberFormat):
    values: Tensor  # [outputs, inputs]
    scales: Tensor  # float32 [row blocks, column blocks]; the last of each may be partial
    block: tuple[int, int]  # the rows and columns that share a scale: (1, inputs) is per row
    input_format: Fp8Input | None = None  # None: inputs stay unquantized
    dtype: torch.dtype = torch.bfloat16  # the model's, once prepared
    scales_of_parts: str | None = None  # for the log, since fusing repeats them in smaller blocks

    @classmethod
    def quantize(
        cls, plain: Tensor, block: tuple[int, int], input_format: Fp8Input | None = None
    ) -> Self:
        values, scales = zip(*(_round(each, block) for each in bands(plain, block[0])), strict=True)
        return cls(stack_rows(values), stack_rows(scales), block, input_format)

    @classmethod
    def quantize_rows(cls, plain: Tensor, agree: Callable[[Tensor], Tensor]) -> Self:
        """For inputs scaled by token. `agree` may raise the scales, if the rows go on elsewhere."""
        pieces = bands(plain)
        scales = agree(stack_rows([dynamic_scale(each) for each in pieces]))
        values = map(to_fp8, pieces, scales.split_with_sizes([len(each) for each in pieces]))
        return cls(stack_rows(list(values)), scales, (1, plain.shape[1]), Fp8Input())

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def format(self) -> str:
        return "fp8"

    @property
    def wanted_input(self) -> Fp8Input | None:
        return self.input_format

    @property
    def title(self) -> str:
        return f"FP8 {self._describe_scales()}, {self._describe_inputs()}"

    def describe(self) -> str:
        return f"{self.title}, {self._describe_routes()}"

    def decode(self) -> Tensor:
        return decode_weight_reference(self.values, self._weight_scales)

    def shard(self, rows: Rows, columns: slice) -> Self:
        """A cut inside a block makes the blocks smaller, and repeats their scales."""
        height, row_blocks = reblock(rows, self.shape[0], self.block[0])
        width, column_blocks = reblock(columns, self.shape[1], self.block[1])
        scales = self.scales[row_blocks][:, column_blocks]
        return replace(
            self, values=self.values[rows, columns], scales=scales, block=(height, width)
        )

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
            scales_of_parts=" and ".join(dict.fromkeys(p._describe_scales() for p in parts)),
        )

    def prepare(self, dtype: torch.dtype, *, activations: bool) -> Self:
        by_rows = self.scales.shape[1] == 1 and len(self.scales) > 1
        block = (1, self.block[1]) if by_rows else self.block
        return type(self)(
            self.values.contiguous(),
            self._scales_by(*block).contiguous(),
            block,
            self.input_format if activations and self._gains_from_fp8_inputs() else None,
            dtype,
            self.scales_of_parts,
        )

    def multiply(self, x: Activation, bias: Tensor | None) -> Tensor:
        return linear(quantize(x, self.input_format), self.values, self._weight_scales, bias)

    def multiply_swiglu(
        self, x: Activation, bias: Tensor | None, wanted: Fp8Input | None
    ) -> Activation:
        x = quantize(x, self.input_format)
        return linear_swiglu(x, self.values, self._weight_scales, bias, wanted)

    @property
    def _weight_scales(self) -> WeightScales:
        return WeightScales(self.scales, self.block)

    def _gains_from_fp8_inputs(self) -> bool:
        group = group_within(self.input_format, self.shape[1])
        return (
            hardware(self.values.device).has_fp8
            and all(size % SIZE_UNIT == 0 for size in self.shape)
            and (group is None or group.bit_count() == 1)
        )

    def _describe_scales(self) -> str:
        if self.scales_of_parts:
            return self.scales_of_parts
        if self.scales.shape[1] > 1:
            return f"in blocks of {self.block[0]}x{self.block[1]}"
        return "per tensor" if len(self.scales) == 1 else "per row"

    def _describe_inputs(self) -> str:
        if self.input_format is None:
            return "activations not quantized"
        if self.input_format.scale is not None:
            return "static FP8 activations"
        group = self.input_format.group
        return f"FP8 activations per group of {group}" if group else "FP8 activations per token"

    def _describe_routes(self) -> str:
        layer = self.values, self._weight_scales, self.input_format, self.dtype
        most_tokens = {choose_route(n, *layer): n for n in (2**power for power in range(16))}
        *bounded, last = most_tokens
        if last is Route.REFERENCE:
            return "decoded by PyTorch at each use"
        steps = [f"{route.value} up to {most_tokens[route]} tokens" for route in bounded]
        routes = ", then ".join([*steps, last.value])
        if (gated := choose_route(most_tokens[last], *layer, gate=True)) is not last:
            routes += f" (before SwiGLU, {gated.value})"
        return routes if hardware(self.values.device).has_fp8 else f"decoded from bytes: {routes}"

    def _scales_by(self, rows: int, columns: int) -> Tensor:
        """The scales of smaller blocks that divide the present ones."""
        scales = self.scales.repeat_interleave(self.block[0] // rows, dim=0)
        scales = scales.repeat_interleave(self.block[1] // columns, dim=1)
        return scales[: cdiv(self.shape[0], rows), : cdiv(self.shape[1], columns)]


def _round(plain: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    (outputs, inputs), (rows, columns) = plain.shape, block
    padded = F.pad(plain, (0, -inputs % columns, 0, -outputs % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = dynamic_scale(blocks).amax(dim=1, keepdim=True)
    values = to_fp8(blocks, scales).view(padded.shape)[:outputs, :inputs]
    return values.contiguous(), scales[:, 0, :, 0]


def _kind(wanted: Fp8Input | None) -> tuple[bool, int | None] | None:
    return None if wanted is None else (wanted.scale is None, wanted.group)
