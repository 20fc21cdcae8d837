"""From the modules of a checkpoint to one layer's weight."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenmill.checkpoint.cut import ALL, Cut, Rows
from tokenmill.checkpoint.module import StoredModule, find_quantized_tensor
from tokenmill.checkpoint.reader import CheckpointReader, WeightReader
from tokenmill.errors import ModelError
from tokenmill.kernels.fp4 import BLOCK, global_scale
from tokenmill.kernels.transfer import copy_into
from tokenmill.parallel.ranks import ALONE, Ranks
from tokenmill.quant.description import Quantization
from tokenmill.quant.formats.base import Extras, LinearWeight, NumberFormat, stack_rows
from tokenmill.quant.formats.fp8 import Fp8Weight
from tokenmill.quant.formats.nvfp4 import Nvfp4Weight
from tokenmill.quant.formats.plain import PlainWeight
from tokenmill.quant.formats.separate import SeparateWeights
from tokenmill.quant.formats.smoothed import SmoothedWeight
from tokenmill.quant.modules import OUTPUT_LAYER
from tokenmill.quant.placement import made_compactly
from tokenmill.quant.schemes.base import Scheme
from tokenmill.quant.schemes.fp8 import PER_ROW, Fp8Scheme

Parts = Mapping[str, int]  # module name -> outputs, in the order in which they are stacked
_SMOOTHING = "pre_quant_scale"  # ModelOpt leaves it on layers where no norm could absorb it
_FP8_ON_LOAD = Fp8Scheme(PER_ROW, "token")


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

    def decode(self) -> Tensor:
        decoded = self.weight.decode()
        return decoded if self.smoothing is None else decoded * self.smoothing.to(decoded.device)

    def prepare(self, reader: WeightReader, activations: bool) -> LinearWeight:
        weight = self.weight.prepare(reader.dtype, activations=activations)
        if self.smoothing is None:
            return weight
        return SmoothedWeight(weight, self.smoothing.to(reader.device, reader.dtype, copy=True))


class StoredLinear:
    """One layer in a checkpoint, its format settled and its tensors not yet read.

    It may be only this rank's part of the layer: some `rows` of each module, or a run of `columns`.
    All `ranks` must then load theirs together.
    """

    def __init__(
        self,
        reader: WeightReader,
        quantization: Quantization,
        parts: Parts,
        inputs: int,
        *,
        rows: Mapping[str, Rows] | None = None,
        columns: slice = ALL,
        ranks: Ranks = ALONE,
    ) -> None:
        self._reader, self._ranks = reader, ranks
        self._cuts = {
            name: Cut(outputs, inputs, rows[name] if rows else ALL, columns)
            for name, outputs in parts.items()
        }
        self._activations = quantization.activations
        self._schemes = {name: _settle(reader, quantization, name) for name in parts}
        is_spared = quantization.spares_output and any(name in OUTPUT_LAYER for name in parts)
        self._wanted = None if is_spared else quantization.on_load
        # For the log: why it is not in the format that one would expect.
        self.remark = _disagreement(quantization, self._schemes) or self._cost_of_cuts()
        if self._wanted == "nvfp4" and inputs % BLOCK:
            self._wanted = None
            self.remark = f"NVFP4 needs a multiple of {BLOCK} inputs, not {inputs}"

    def scattered_inputs(self) -> Tensor | None:
        """On the host: the inputs that a run of columns multiplies, if they are not that run."""
        ((name, cut),) = self._cuts.items()
        return _scattered_inputs(self._reader, self._schemes[name], name, cut)

    def load(self) -> LinearWeight:
        if self._wanted or any(self._schemes.values()):
            return made_compactly(self._reader.device, self.prepare)
        return self.prepare()  # plain weights are read straight into place

    def prepare(self, extras: Extras = Extras.NONE) -> LinearWeight:
        """As `load`, for a weight that will be copied elsewhere."""
        if any(self._schemes.values()):
            read = [replace(p, weight=p.weight.with_extras(extras)) for p in self._read_parts()]
        else:
            read = [_Part(self._quantize(_read_plain(self._reader, self._cuts)))]
        parts = read if Extras.PARTS in extras else _fuse(read)
        weights = tuple(part.prepare(self._reader, self._activations) for part in parts)
        return weights[0] if len(weights) == 1 else SeparateWeights(weights)

    def decode(self) -> Tensor:
        """[outputs, inputs] in the model's dtype, and never quantized on loading."""
        return stack_rows([part.decode().to(self._reader.dtype) for part in self._read_parts()])

    def pass_over(self) -> None:
        """Another rank reads this layer, and finds any fault that it has."""
        for module in self._cuts:
            self._reader.pass_over_module(module)

    def _read_parts(self) -> list[_Part]:
        return [_read(self._reader, self._schemes[n], n, cut) for n, cut in self._cuts.items()]

    def _quantize(self, plain: Tensor) -> NumberFormat:
        """With the scales of the whole layer. Fused parts come as one matrix, and share NVFP4's."""
        cuts = self._cuts.values()
        if self._wanted == "fp8":
            sharing = ALONE if all(cut.has_whole_rows for cut in cuts) else self._ranks
            return Fp8Weight.quantize_rows(plain, sharing.maximum)
        if self._wanted == "nvfp4":
            return Nvfp4Weight.quantize(plain, self._ranks.maximum(global_scale(plain)))
        return PlainWeight(plain)

    def _cost_of_cuts(self) -> str | None:
        for name, cut in self._cuts.items():
            scheme = _FP8_ON_LOAD if self._wanted == "fp8" else self._schemes[name]
            if scheme and (cost := scheme.cost_of(cut)):
                return cost
        return None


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
        f"tensor {reader.stored_name(tensor)} is stored as {reader.stored_dtype(tensor)} and "
        "belongs to a quantized layer, but no quantization config says how to read it"
    )


def _disagreement(quantization: Quantization, schemes: Mapping[str, Scheme | None]) -> str | None:
    for module, scheme in schemes.items():
        if scheme != (implied := quantization.scheme_of(module)):
            expected = implied.format if implied else "no quantization"
            return f"as stored, though the config implies {expected}"
    return None


def _read(reader: WeightReader, scheme: Scheme | None, module: str, cut: Cut) -> _Part:
    if scheme is None:
        return _Part(PlainWeight(_read_plain(reader, {module: cut})))
    scheme.check_shape(module, cut.inputs)
    width = cut.shape[1]
    if not cut.has_whole_rows and width % (unit := scheme.cutting_unit(cut.inputs, width)):
        raise ModelError(
            f"{module} is stored as {scheme.format}, which can be cut only at multiples of {unit} "
            f"inputs, but tensor_parallel_size gives each rank {width} of its {cut.inputs}"
        )
    if not isinstance(reader, CheckpointReader):
        whole = scheme.imitate(reader.read(f"{module}.weight", (cut.outputs, cut.inputs)))
        return _Part(whole if cut.is_whole else _copy_to(reader.device, whole.cut(cut)))
    stored = StoredModule(reader, module, cut.outputs, cut.inputs)
    smoothing = None
    if stored.has(_SMOOTHING):
        scattered = _scattered_inputs(reader, scheme, module, cut)
        inputs = cut.columns if scattered is None else scattered
        smoothing = stored.scales(_SMOOTHING, cut.inputs, 1)[inputs, 0].float()
    return _Part(_copy_to(reader.device, scheme.read(stored, cut)), smoothing)


def _scattered_inputs(
    reader: WeightReader, scheme: Scheme | None, module: str, cut: Cut
) -> Tensor | None:
    if scheme is None or cut.has_whole_rows:
        return None
    if isinstance(reader, CheckpointReader):
        order = scheme.read_order(StoredModule(reader, module, cut.outputs, cut.inputs))
    else:
        order = scheme.imitate_order(cut.inputs)
    return None if order is None else order[cut.columns]


def _read_plain(reader: WeightReader, cuts: Mapping[str, Cut]) -> Tensor:
    heights, widths = zip(*(cut.shape for cut in cuts.values()), strict=True)
    values = torch.empty(sum(heights), widths[0], dtype=reader.dtype, device=reader.device)
    for (module, cut), rows in zip(cuts.items(), values.split_with_sizes(heights), strict=True):
        reader.read_into(f"{module}.weight", rows, cut)
    return values


def _copy_to(device: torch.device, weight: Any) -> NumberFormat:
    """Even on the host it is a copy, since the weight must outlive the checkpoint's files."""
    copies = {
        name: copy_into(each.new_empty(each.shape, device=device), each)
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
