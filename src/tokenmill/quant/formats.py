"""Number formats of linear layers. Each class loads, fuses and multiplies its own weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from tokenmill.checkpoint.reader import WeightReader
from tokenmill.errors import ModelError
from tokenmill.kernels.fp8 import FP8, Activation, Fp8Input, dynamic_scale, quantize, to_fp8
from tokenmill.kernels.linear import linear, linear_swiglu, pack_weight
from tokenmill.quant.description import Quantization

Parts = Mapping[str, int]  # module name -> outputs, in the order in which they are stacked


def _rows_of(parts: Parts) -> Iterator[tuple[str, slice]]:
    stop = 0
    for module, outputs in parts.items():
        start, stop = stop, stop + outputs
        yield module, slice(start, stop)


@dataclass(frozen=True)
class PlainWeight:
    """In the model's own dtype."""

    values: Tensor  # [outputs, inputs]
    wanted_input: ClassVar[None] = None

    @classmethod
    def load(cls, reader: WeightReader, parts: Parts, inputs: int) -> Self:
        values = torch.empty(sum(parts.values()), inputs, dtype=reader.dtype, device=reader.device)
        for module, rows in _rows_of(parts):
            reader.read_into(f"{module}.weight", values[rows])
        return cls(pack_weight(values))

    def multiply(self, x: Activation, bias: Tensor | None) -> Tensor:
        return linear(x, self.values, None, bias)

    def multiply_swiglu(
        self, x: Activation, bias: Tensor | None, wanted: Fp8Input | None
    ) -> Activation:
        return linear_swiglu(x, self.values, None, bias, wanted)


@dataclass(frozen=True)
class Fp8Weight:
    """E4M3 with a scale per row, so fused parts keep their own scales without being requantized."""

    values: Tensor  # [outputs, inputs]
    scales: Tensor  # float32 [outputs], or [1] for a single part, which cuBLASLt does faster
    wanted_input: Fp8Input | None  # None: inputs stay unquantized

    @classmethod
    def load(cls, reader: WeightReader, parts: Parts, inputs: int, activations: bool) -> Self:
        """From a checkpoint with one scale per weight and a fixed one for its input."""
        values, scales = cls._empty(reader, parts, inputs)
        for module, rows in _rows_of(parts):
            reader.read_into(f"{module}.weight", values[rows])
            scales[rows] = reader.read_scale(f"{module}.weight_scale")
        if len(parts) == 1:
            scales = scales[:1]
        # The parts share their input, so these agree; were it otherwise, the widest clips least.
        input_scale = max(reader.read_scale(f"{module}.input_scale") for module in parts)
        wanted = Fp8Input(scales.new_tensor([input_scale]))
        return cls(values, scales, wanted if activations and _fits_tensor_cores(values) else None)

    @classmethod
    def quantize(cls, reader: WeightReader, parts: Parts, inputs: int, activations: bool) -> Self:
        """From unquantized weights. With no calibration, inputs get a scale per token."""
        values, scales = cls._empty(reader, parts, inputs)
        for module, rows in _rows_of(parts):
            plain = reader.read(f"{module}.weight", (parts[module], inputs))
            scales[rows] = dynamic_scale(plain)[:, 0]
            values[rows] = to_fp8(plain, scales[rows, None])
        return cls(
            values, scales, Fp8Input() if activations and _fits_tensor_cores(values) else None
        )

    @staticmethod
    def _empty(reader: WeightReader, parts: Parts, inputs: int) -> tuple[Tensor, Tensor]:
        values = torch.empty(sum(parts.values()), inputs, dtype=FP8, device=reader.device)
        return values, torch.empty(len(values), dtype=torch.float32, device=reader.device)

    def multiply(self, x: Activation, bias: Tensor | None) -> Tensor:
        return linear(quantize(x, self.wanted_input), self.values, self.scales, bias)

    def multiply_swiglu(
        self, x: Activation, bias: Tensor | None, wanted: Fp8Input | None
    ) -> Activation:
        return linear_swiglu(quantize(x, self.wanted_input), self.values, self.scales, bias, wanted)


LinearWeight = PlainWeight | Fp8Weight


def _fits_tensor_cores(values: Tensor) -> bool:
    return all(size % 16 == 0 for size in values.shape)


def load_linear_weight(
    reader: WeightReader, quantization: Quantization, parts: Parts, inputs: int
) -> LinearWeight:
    """Exclusion lists are often incomplete, so the stored dtype settles a layer's format."""

    def is_stored_in_fp8(module: str) -> bool:
        expected = FP8 if quantization.covers(module) else reader.dtype
        return reader.stored_dtype(f"{module}.weight", expected=expected) == FP8

    if quantization.stored and (in_fp8 := [*filter(is_stored_in_fp8, parts)]):
        if len(in_fp8) < len(parts):
            raise ModelError(
                f"{', '.join(parts)} run as one layer, but only some are stored in FP8"
            )
        return Fp8Weight.load(reader, parts, inputs, quantization.activations)
    if quantization.on_load and all(map(quantization.covers, parts)):
        return Fp8Weight.quantize(reader, parts, inputs, quantization.activations)
    return PlainWeight.load(reader, parts, inputs)
