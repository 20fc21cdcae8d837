"""Where layers get their tensors: a checkpoint, or a generator of plausible random ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.errors import ModelError

_FP8 = torch.float8_e4m3fn
_PLAIN_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class WeightReader(ABC):
    """Hands out tensors on one device. `dtype` is the one that the model computes in."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    @abstractmethod
    def has(self, name: str, *, expected: bool) -> bool:
        """The files decide; random weights follow what the config makes one expect."""

    @abstractmethod
    def stored_dtype(self, name: str, *, expected: torch.dtype) -> torch.dtype:
        """Likewise."""

    @abstractmethod
    def read_into(self, name: str, out: Tensor) -> None:
        """Fill `out`, converting between plain floats."""

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        out = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.read_into(name, out)
        return out

    def read_scale(self, name: str) -> float:
        scale = self.read(name, (), torch.float32).item()
        if not 0 < scale < float("inf"):
            raise ModelError(f"tensor {name} is {scale}, but a scale must be positive and finite")
        return scale


class CheckpointReader(WeightReader):
    def __init__(
        self,
        files: TensorFiles,
        device: torch.device,
        dtype: torch.dtype,
        on_bytes: Callable[[int], object],
    ) -> None:
        super().__init__(device, dtype)
        self._files = files
        self._on_bytes = on_bytes
        # Older checkpoints store RoPE's frequencies, which the config determines.
        self._unread = {name for name in files.names if ".rotary_emb." not in name}

    def has(self, name: str, *, expected: bool) -> bool:
        return name in self._files

    def stored_dtype(self, name: str, *, expected: torch.dtype) -> torch.dtype:
        return self._files.dtype(name)

    def read_into(self, name: str, out: Tensor) -> None:
        stored = self._files.read(name)
        if stored.shape != out.shape and not stored.numel() == out.numel() == 1:
            raise ModelError(
                f"tensor {name} has the shape {list(stored.shape)}, "
                f"but the config implies {list(out.shape)}"
            )
        if stored.dtype != out.dtype and not {stored.dtype, out.dtype} <= {*_PLAIN_FLOATS}:
            raise ModelError(
                f"tensor {name} is stored as {stored.dtype}, but the config implies {out.dtype}"
            )
        out.copy_(stored.view(out.shape))
        self._unread.discard(name)
        self._on_bytes(stored.nbytes)

    def check_all_read(self) -> None:
        if self._unread:
            others = f" (and {len(self._unread) - 1} more)" if len(self._unread) > 1 else ""
            raise ModelError(
                f"the checkpoint in {self._files.folder} has a tensor that its config does not "
                f"account for: {min(self._unread)}{others}"
            )


class RandomReader(WeightReader):
    """Keeps activations near unit size in every format: zeros or NaNs would run too fast."""

    _CODE_SPREAD = 100.0  # the standard deviation of FP8 codes, which end at 448
    _LARGEST_ACTIVATION = 16.0

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        super().__init__(device, dtype)
        self._generator = torch.Generator(device).manual_seed(seed % 2**63)
        self._inputs_of: dict[str, int] = {}

    def has(self, name: str, *, expected: bool) -> bool:
        return expected

    def stored_dtype(self, name: str, *, expected: torch.dtype) -> torch.dtype:
        return expected

    def read_into(self, name: str, out: Tensor) -> None:
        module, _, role = name.rpartition(".")
        if out.dtype == _FP8:
            self._inputs_of[module] = out.shape[1]
            codes = torch.empty_like(out, dtype=self.dtype)
            out.copy_(
                codes.normal_(0, self._CODE_SPREAD, generator=self._generator).clamp_(-448, 448)
            )
        elif role == "weight_scale":  # unequal, as those of fused parts really are
            scale = _spread(module, self._inputs_of[module]) / self._CODE_SPREAD
            out.uniform_(0.8 * scale, 1.2 * scale, generator=self._generator)
        elif role.endswith("scale"):
            out.fill_(self._LARGEST_ACTIVATION / 448)
        elif role == "bias":
            out.normal_(0, 0.1, generator=self._generator)
        elif out.dim() == 1:
            out.fill_(1.0)
        else:
            out.normal_(0, _spread(module, out.shape[1]), generator=self._generator)


def _spread(module: str, inputs: int) -> float:
    """The standard deviation of a random weight matrix."""
    if module.endswith("embed_tokens"):
        return 1.0
    # Attention averages tokens. At full strength, deep layers would make them all alike.
    return (0.25 if module.endswith("o_proj") else 1.0) / math.sqrt(inputs)
