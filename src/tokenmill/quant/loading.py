"""From the modules of a checkpoint to one layer's weight."""

from collections.abc import Mapping

import torch

from tokenmill.checkpoint.reader import WeightReader
from tokenmill.errors import ModelError
from tokenmill.kernels.fp8 import FP8, Fp8Input
from tokenmill.quant.description import Quantization
from tokenmill.quant.formats.base import LinearWeight, NumberFormat
from tokenmill.quant.formats.fp8 import Fp8Weight
from tokenmill.quant.formats.plain import PlainWeight

Parts = Mapping[str, int]  # module name -> outputs, in the order in which they are stacked


def load_linear_weight(
    reader: WeightReader, quantization: Quantization, parts: Parts, inputs: int
) -> LinearWeight:
    first, *rest = (_read(reader, quantization, name, (parts[name], inputs)) for name in parts)
    if not all(map(first.fuses_with, rest)):
        raise ModelError(f"{', '.join(parts)} run as one layer, but only some are stored in FP8")
    return first.fuse([first, *rest]).prepare(reader.dtype, activations=quantization.activations)


def _read(
    reader: WeightReader, quantization: Quantization, module: str, shape: tuple[int, int]
) -> NumberFormat:
    name = f"{module}.weight"
    expected = FP8 if quantization.covers(module) else reader.dtype
    if quantization.stored and reader.stored_dtype(name, expected=expected) == FP8:
        values = reader.read(name, shape, FP8)
        scales = [reader.read_scale(f"{module}.{each}_scale") for each in ("weight", "input")]
        scale, input_scale = torch.tensor(scales, device=reader.device)[:, None]
        return Fp8Weight(values, scale[None], shape, Fp8Input(input_scale))
    if quantization.on_load and quantization.covers(module):
        return Fp8Weight.quantize(reader.read(name, shape), (1, shape[1]), Fp8Input())
    return PlainWeight(reader.read(name, shape))
