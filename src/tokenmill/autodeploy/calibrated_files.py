"""Float weights and their quantizers' ranges, seen as the checkpoint that ModelOpt would export."""

import re
from collections import defaultdict
from collections.abc import Callable
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenmill.autodeploy.calibration import STACKS, Calibration
from tokenmill.autodeploy.names import EMBEDDING, OUTPUT
from tokenmill.autodeploy.quantizers import has_constant_amax, is_calibrated
from tokenmill.autodeploy.shared_inputs import SharedInputs
from tokenmill.checkpoint.reader import PLAIN_FLOATS
from tokenmill.checkpoint.tensors import Tensors
from tokenmill.errors import ModelError
from tokenmill.kernels.fp4 import BLOCK, FP4_MAX, quantize_fp4_reference
from tokenmill.kernels.fp8 import FP8, FP8_MAX, SMALLEST_SCALE

_OF_QUANTIZER = re.compile(r"_quantizers?\.")
_SAVED_AS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}  # by Mixtral


@dataclass(frozen=True)
class _Entry:
    dtype: torch.dtype
    shape: tuple[int, ...]
    make: Callable[[], Tensor]


class CalibratedFiles(Tensors):
    """A matrix is quantized when it is read, on `device`. Experts appear one by one."""

    def __init__(
        self, floats: Tensors, calibration: Calibration, stock: Any, device: torch.device
    ) -> None:
        self.folder, self._floats, self._device = floats.folder, floats, device
        self._states, self._matrices = calibration.states, calibration.matrices
        self._entries = {n: self._stored(n) for n in floats.names if not _OF_QUANTIZER.search(n)}
        for name, experts in calibration.experts.items():
            self._split_experts(name, experts)
        if OUTPUT in self._matrices and f"{OUTPUT}.weight" not in self._entries:  # tied
            self._entries[f"{OUTPUT}.weight"] = self._stored(f"{EMBEDDING}.weight")
        self._plain = {module: self._take_weight(module) for module in self._matrices}
        self._covered: dict[str, list[str]] = defaultdict(list)
        for module, matrix in self._matrices.items():
            self._covered[matrix.weight_quantizer].append(module)
            self._add_quantized(module)
        for attention in calibration.cached:
            for part in "kv":
                self._add_scale(f"{attention}.{part}_scale", f"{attention}.{part}_bmm_quantizer")
        in_fp4 = {name for name, each in self._matrices.items() if "NVFP4" in each.algorithm}
        self._shared = SharedInputs(stock, in_fp4)
        self._measured: dict[str, Tensor] = {}
        self._latest: dict[str, tuple[Tensor, Tensor]] = {}

    def close(self) -> None:
        self._latest = {}
        self._floats.close()

    @property
    def names(self) -> AbstractSet[str]:
        return self._entries.keys()

    def dtype(self, name: str) -> torch.dtype:
        return self._entry(name).dtype

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        return self._entry(name).make()[index].cpu()

    def _entry(self, name: str) -> _Entry:
        self._check_present(name)
        return self._entries[name]

    def _stored(self, name: str) -> _Entry:
        floats = self._floats
        return _Entry(floats.dtype(name), floats.shape(name), partial(floats.read, name))

    def _split_experts(self, name: str, module: Any) -> None:
        is_transposed = getattr(module, "is_transposed", True)  # Llama 4's do not say
        for stack, parts in STACKS.items():
            whole = self._entries.pop(f"{name}.{stack}", None)
            experts, *sizes = wanted = tuple(getattr(module, stack).shape)
            if whole and whole.shape != wanted:
                raise ModelError(
                    f"tensor {name}.{stack} has the shape {list(whole.shape)}, "
                    f"but the config implies {list(wanted)}"
                )
            rows, columns = sizes[::-1] if is_transposed else sizes
            rows //= len(parts)
            for expert in range(experts):
                for number, part in enumerate(parts):
                    own, saved = (f"{name}.{expert}.{n}.weight" for n in (part, _SAVED_AS[part]))
                    if whole:
                        place = f"{name}.{stack}", expert, slice(number * rows, (number + 1) * rows)
                        cut = partial(self._cut_from_stack, *place, is_transposed)
                        self._entries[own] = _Entry(whole.dtype, (rows, columns), cut)
                    elif saved in self._entries:
                        self._entries[own] = self._entries.pop(saved)

    def _cut_from_stack(self, name: str, expert: int, rows: slice, is_transposed: bool) -> Tensor:
        matrix = self._floats.read(name, (slice(expert, expert + 1),))[0]
        return (matrix.T if is_transposed else matrix)[rows]

    def _take_weight(self, module: str) -> _Entry:
        weight = self._entry(f"{module}.weight")
        if weight.dtype not in PLAIN_FLOATS or len(weight.shape) != 2:
            raise ModelError(
                f"{module} has quantizers, but its weight is {weight.dtype} {list(weight.shape)} "
                "and not a matrix of floats. ModelOpt's export packs a model in place: if that "
                "has run, load the folder that it wrote"
            )
        return weight

    def _add_quantized(self, module: str) -> None:
        matrix, (rows, columns) = self._matrices[module], self._plain[module].shape
        scale, largest = partial(self._weight_scale, module), _largest(matrix.algorithm)
        if "NVFP4" in matrix.algorithm:
            codes, blocks = (partial(self._in_fp4, module, which) for which in range(2))
            own = {
                "weight": _Entry(torch.uint8, (rows, columns // 2), codes),
                "weight_scale": _Entry(FP8, (rows, columns // BLOCK), blocks),
                "weight_scale_2": _Entry(torch.float32, (), scale),
            }
        else:
            shape = () if matrix.algorithm == "FP8" else (rows, 1)
            own = {
                "weight": _Entry(FP8, (rows, columns), partial(self._in_fp8, module)),
                "weight_scale": _Entry(torch.float32, shape, scale),
            }
        self._entries |= {f"{module}.{role}": entry for role, entry in own.items()}
        if matrix.input_quantizer:
            self._add_scale(f"{module}.input_scale", matrix.input_quantizer, largest)

    def _add_scale(self, name: str, quantizer: str, largest: float = FP8_MAX) -> None:
        amax = self._amax(quantizer)
        if amax is None or amax.numel() != 1 or not amax > 0:
            found = "no amax" if amax is None else f"the amax {amax.flatten()[:4].tolist()}"
            raise ModelError(f"the quantizer {quantizer} has {found}, but needs one above zero")
        scale = amax.view(()) / largest
        self._entries[name] = _Entry(torch.float32, (), lambda: scale)

    def _in_fp8(self, module: str) -> Tensor:
        scale = self._weight_scale(module).to(self._device)
        return (self._on_device(module).float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)

    def _in_fp4(self, module: str, which: int) -> Tensor:
        """The codes or the block scales, which are made together."""
        if module not in self._latest:
            scale = self._weight_scale(module).to(self._device)
            codes, blocks = quantize_fp4_reference(self._on_device(module), scale)
            self._latest = {module: (codes.cpu(), blocks.cpu())}
        return self._latest[module][which]

    def _on_device(self, module: str) -> Tensor:
        return self._plain[module].make().to(self._device).contiguous()

    def _weight_scale(self, module: str) -> Tensor:
        """As in ModelOpt's export, NVFP4 layers with one input take the widest of their ranges."""
        amax = torch.stack([self._weight_amax(each) for each in self._shared.group_of(module)])
        largest = _largest(self._matrices[module].algorithm)
        return (amax.amax(dim=0) / largest).clamp_min(SMALLEST_SCALE)

    def _weight_amax(self, module: str) -> Tensor:
        """A quantizer without one, as of an expert that no token reached, takes its weights'."""
        matrix = self._matrices[module]
        quantizer, is_by_row = matrix.weight_quantizer, "PER_CHANNEL" in matrix.algorithm
        covered, amax = self._covered[quantizer], self._amax(quantizer)
        if amax is None or not amax.any():
            if is_by_row:
                return self._on_device(module).abs().amax(dim=1, keepdim=True).float().cpu()
            if quantizer not in self._measured:
                each = [self._on_device(name).abs().amax().float().cpu() for name in covered]
                self._measured[quantizer] = torch.stack(each).amax()
            return self._measured[quantizer]
        rows = self._plain[module].shape[0]
        if amax.numel() != (count := len(covered) * rows if is_by_row else 1):
            raise ModelError(f"the quantizer {quantizer} has {amax.numel()} ranges, not {count}")
        return amax.view(-1, rows, 1)[covered.index(module)] if is_by_row else amax.view(())

    def _amax(self, quantizer: str) -> Tensor | None:
        state, name = self._states[quantizer], f"{quantizer}._amax"
        if has_constant_amax(state):
            return torch.tensor(FP8_MAX)
        if not is_calibrated(state):
            return None
        amax = self._floats.read(name).float().cpu()
        if not (amax.isfinite() & (amax >= 0)).all():
            raise ModelError(
                f"the quantizer {quantizer} has an amax that is negative or not finite"
            )
        return amax


def _largest(algorithm: str) -> float:
    """What a value at `amax` becomes under the layer's scale."""
    return FP4_MAX * FP8_MAX if "NVFP4" in algorithm else FP8_MAX
