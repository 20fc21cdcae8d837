"""From the original's tensors to the quantized checkpoint's, one layer at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.errors import ModelError
from tokenmill.tools.progress import progress_bar
from tokenmill.tools.quantize.schemes import Scheme, largest_magnitude
from tokenmill.tools.quantize.shards import Tensors
from tokenmill.tools.quantize.survey import FusedLayer


class Conversion:
    """Quantizes `layers`, and keeps every other tensor as it is."""

    def __init__(self, files: TensorFiles, scheme: Scheme, layers: Sequence[FusedLayer]) -> None:
        self._files, self._scheme, self._layers = files, scheme, layers
        quantized = {f"{module}.weight" for layer in layers for module in layer.modules}
        self._kept = sorted(files.names - quantized)
        self._peaks: dict[str, Tensor] = {}

    @property
    def least_bytes(self) -> int:
        weights = sum(math.prod(layer.shape) for layer in self._layers)
        kept = sum(self._files.read(name).nbytes for name in self._kept)
        return kept + int(weights * self._scheme.bytes_per_weight)

    def check_weights(self) -> None:
        """Comes first: once the model runs, a bad weight shows only in some later layer."""
        with progress_bar("Checking weights", self._files.total_bytes, "B") as progress:
            for name in sorted(self._files.names):
                tensor = self._files.read(name)
                self._peaks[name] = largest_magnitude(tensor)
                if not self._peaks[name].isfinite():
                    raise ModelError(f"tensor {name} in {self._files.folder} holds NaN or infinity")
                progress.update(tensor.nbytes)

    def tensors(self, input_peaks: Mapping[str, Tensor], device: torch.device) -> Iterator[Tensors]:
        """On the CPU, grouped by module. `input_peaks` is empty, or has every layer."""
        with progress_bar("Quantizing", self._files.total_bytes, "B") as progress:
            for name in self._kept:
                tensor = self._files.read(name)
                yield {name: tensor}
                progress.update(tensor.nbytes)
            for layer in self._layers:
                peak = torch.stack([self._peaks[f"{each}.weight"] for each in layer.modules]).amax()
                input_peak = input_peaks[layer.modules[0]] if input_peaks else None
                for module in layer.modules:
                    weight = self._files.read(f"{module}.weight")
                    yield under(module, self._scheme.encode(weight.to(device), peak, input_peak))
                    progress.update(weight.nbytes)


def under(module: str, tensors: Tensors) -> Tensors:
    return {f"{module}.{role}": tensor.cpu().contiguous() for role, tensor in tensors.items()}
