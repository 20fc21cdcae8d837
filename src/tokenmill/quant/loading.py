"""From the modules of a checkpoint to one layer's weight."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenmill.checkpoint.module import StoredModule, find_quantized_tensor
from tokenmill.checkpoint.reader import CheckpointReader, WeightReader
from tokenmill.errors import ModelError
from tokenmill.kernels.fp4 import BLOCK
from tokenmill.kernels.fp8 import Fp8Input
from tokenmill.quant.description import Quantization
from tokenmill.quant.formats.base import LinearWeight, NumberFormat
from tokenmill.quant.formats.fp8 import Fp8Weight
from tokenmill.quant.formats.nvfp4 import Nvfp4Weight
from tokenmill.quant.formats.plain import PlainWeight
from tokenmill.quant.formats.separate import SeparateWeights
from tokenmill.quant.formats.smoothed import SmoothedWeight
from tokenmill.quant.modules import OUTPUT_LAYER
from tokenmill.quant.placement import made_compactly
from tokenmill.quant.schemes.base import Scheme

Parts = Mapping[str, int]  # module name -> outputs, in the order in which they are stacked
_SMOOTHING = "pre_quant_scale"  # ModelOpt leaves it on layers where no norm could absorb it


@dataclass(frozen=True)
class LoadedWeight:
    weight: LinearWeight
    remark: str | None = None  # for the log: why it is not in the format that one would expect


@dataclass(frozen=True)
class _Part:
    weight: NumberFormat
    smoothing: Tensor | None = None  # on the host: what multiplies each input first

    def fuses_with(self, other: "_Part") -> bool:
        if self.smoothing is None or other.smoothing is None:
            takes_same_input = self.smoothing is other.smoothing
        else:
            takes_same_input = self.smoothing.equal(other.smoothing)
        return takes_same_input and self.weight.fuses_with(other.weight)

    def prepare(self, reader: WeightReader, activations: bool) -> LinearWeight:
        weight = self.weight.prepare(reader.dtype, activations=activations)
        if self.smoothing is None:
            return weight
        return SmoothedWeight(weight, self.smoothing.to(reader.device, reader.dtype, copy=True))


def load_linear_weight(
    reader: WeightReader, quantization: Quantization, parts: Parts, inputs: int
) -> LoadedWeight:
    schemes = {name: _settle(reader, quantization, name) for name in parts}
    remark = _disagreement(quantization, schemes)
    is_stored_quantized = any(schemes.values())
    # Logits decide the token, so the output layer keeps its precision.
    wanted = None if any(name in OUTPUT_LAYER for name in parts) else quantization.on_load
    if wanted == "nvfp4" and inputs % BLOCK:
        wanted, remark = None, f"NVFP4 needs a multiple of {BLOCK} inputs, not {inputs}"

    def load() -> LinearWeight:
        if is_stored_quantized:
            read = [_read(reader, schemes[name], name, parts[name], inputs) for name in parts]
        else:
            read = [_Part(_quantize(_read_plain(reader, parts, inputs), wanted))]
        weights = tuple(part.prepare(reader, quantization.activations) for part in _fuse(read))
        return weights[0] if len(weights) == 1 else SeparateWeights(weights)

    # Plain weights are read straight into place.
    weight = made_compactly(reader.device, load) if is_stored_quantized or wanted else load()
    return LoadedWeight(weight, remark)


def _settle(reader: WeightReader, quantization: Quantization, module: str) -> Scheme | None:
    """The tensors say whether a layer is quantized, and the config says how.

    Exclusion lists are often incomplete, or written for the names of another library.
    """
    if not isinstance(reader, CheckpointReader):
        return quantization.scheme_of(module)
    if (tensor := find_quantized_tensor(reader, module)) is None:
        is_plain = reader.has(f"{module}.weight", expected=False)
        return None if is_plain else quantization.scheme_of(module)  # which names what is missing
    if scheme := quantization.scheme_unless_excluded(module):
        return scheme
    raise ModelError(
        f"tensor {tensor} is stored as {reader.stored_dtype(tensor)} and belongs to a quantized "
        "layer, but no quantization config says how to read it"
    )


def _disagreement(quantization: Quantization, schemes: Mapping[str, Scheme | None]) -> str | None:
    for module, scheme in schemes.items():
        if scheme != (implied := quantization.scheme_of(module)):
            expected = implied.format if implied else "no quantization"
            return f"as stored, though the config implies {expected}"
    return None


def _read(
    reader: WeightReader, scheme: Scheme | None, module: str, outputs: int, inputs: int
) -> _Part:
    if scheme is None:
        return _Part(PlainWeight(_read_plain(reader, {module: outputs}, inputs)))
    scheme.check_shape(module, inputs)
    if not isinstance(reader, CheckpointReader):
        return _Part(scheme.imitate(_read_plain(reader, {module: outputs}, inputs)))
    stored = StoredModule(reader, module, outputs, inputs)
    smoothing = None
    if stored.has(_SMOOTHING):
        smoothing = stored.scales(_SMOOTHING, inputs, 1)[:, 0].float()
    return _Part(_copy_to(reader.device, scheme.read(stored)), smoothing)


def _read_plain(reader: WeightReader, parts: Parts, inputs: int) -> Tensor:
    values = torch.empty(sum(parts.values()), inputs, dtype=reader.dtype, device=reader.device)
    for module, rows in zip(parts, values.split(list(parts.values())), strict=True):
        reader.read_into(f"{module}.weight", rows)
    return values


def _quantize(plain: Tensor, wanted: str | None) -> NumberFormat:
    """Fused parts come as one matrix, and so share NVFP4's global scale."""
    if wanted == "fp8":
        return Fp8Weight.quantize(plain, (1, plain.shape[1]), Fp8Input())
    return Nvfp4Weight.quantize(plain) if wanted == "nvfp4" else PlainWeight(plain)


def _copy_to(device: torch.device, weight: Any) -> NumberFormat:
    """Even on the host it is a copy, since the weight must outlive the checkpoint's files."""
    copies = {
        name: each.to(device, copy=True, memory_format=torch.contiguous_format)
        for name, each in vars(weight).items()
        if isinstance(each, Tensor)
    }
    copied: NumberFormat = replace(weight, **copies)
    return copied


def _fuse(parts: list[_Part]) -> list[_Part]:
    """Join each run of neighbours that allow it."""
    runs: list[list[_Part]] = []
    for part in parts:
        if runs and runs[-1][0].fuses_with(part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [replace(run[0], weight=run[0].weight.fuse([p.weight for p in run])) for run in runs]
