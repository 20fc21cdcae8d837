"""From the original's tensors to the quantized checkpoint's, one layer at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tokenmill.checkpoint.stacks import Unstacked
from tokenmill.errors import ModelError
from tokenmill.tools.progress import progress_bar
from tokenmill.tools.quantize.schemes import Scheme, largest_magnitude
from tokenmill.tools.quantize.shards import Tensors
from tokenmill.tools.quantize.survey import FusedLayer


class Conversion:
    """Quantizes `layers`, stacked experts singly, and keeps every other tensor as it is."""

    def __init__(self, tensors: Unstacked, scheme: Scheme, layers: Sequence[FusedLayer]) -> None:
        self._tensors, self._files = tensors, tensors.files
        self._scheme, self._layers = scheme, layers
        weights = (f"{module}.weight" for layer in layers for module in layer.modules)
        self._kept = sorted(self._files.names - set(map(tensors.stored_name, weights)))

    @property
    def plain_modules(self) -> list[str]:
        """Those with a matrix that is kept, which a loader could take for a quantized layer."""
        return [
            name.removesuffix(".weight")
            for name in self._kept
            if name.endswith(".weight")
            and len(self._files.shape(name)) == 2
            and "embed_tokens" not in name
        ]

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
                if not largest_magnitude(tensor).isfinite():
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
                weights = [self._tensors.read(f"{module}.weight") for module in layer.modules]
                peak = torch.stack([largest_magnitude(each) for each in weights]).amax()
                input_peak = input_peaks[layer.modules[0]] if input_peaks else None
                for module, weight in zip(layer.modules, weights, strict=True):
                    yield under(module, self._scheme.encode(weight.to(device), peak, input_peak))
                    progress.update(weight.nbytes)


def under(module: str, tensors: Tensors) -> Tensors:
    return {f"{module}.{role}": tensor.cpu().contiguous() for role, tensor in tensors.items()}
