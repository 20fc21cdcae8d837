"""Where layers get their tensors: a checkpoint, or a generator of plausible random ones."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tokenmill.checkpoint.cut import Cut
from tokenmill.checkpoint.stacks import Unstacked
from tokenmill.checkpoint.tensors import Tensors
from tokenmill.errors import ModelError
from tokenmill.kernels.fp8 import FP8_MAX
from tokenmill.kernels.transfer import copy_into

PLAIN_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
LARGEST_RANDOM_ACTIVATION = 16.0  # what calibration would find in a model of random weights


class WeightReader(ABC):
    """Hands out tensors on one device. `dtype` is the one that the model computes in."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    @abstractmethod
    def has(self, name: str, *, expected: bool) -> bool:
        """The files decide; random weights follow what the config makes one expect."""

    @abstractmethod
    def read_into(self, name: str, out: Tensor, cut: Cut | None = None) -> None:
        """Fill `out` with a tensor, or with a cut of a matrix, converting between plain floats."""

    @abstractmethod
    def read_scale(self, name: str, *, count: int = 1) -> float:
        """A positive, finite number. If the tensor holds `count` of them, the largest."""

    def read(self, name: str, shape: tuple[int, ...] | Cut) -> Tensor:
        cut, shape = (shape, shape.shape) if isinstance(shape, Cut) else (None, shape)
        out = torch.empty(shape, dtype=self.dtype, device=self.device)
        self.read_into(name, out, cut)
        return out

    def has_module(self, name: str) -> bool:
        """Whether any stored tensor lies under this name, at any depth."""
        return False

    def pass_over(self, name: str) -> None:  # noqa: B027
        """Accept a tensor that the model has no use for, if there is one."""

    def pass_over_zeros(self, name: str) -> None:  # noqa: B027
        """Likewise, but only if it is all zeros."""

    def pass_over_module(self, module: str) -> None:  # noqa: B027
        """Accept all the tensors of a module."""


class CheckpointReader(WeightReader):
    def __init__(
        self,
        files: Tensors,
        device: torch.device,
        dtype: torch.dtype,
        on_bytes: Callable[[int], object],
    ) -> None:
        super().__init__(device, dtype)
        self._files = files
        self.tensors = Unstacked(files)
        self._holders: dict[str, list[str]] = defaultdict(list)  # each with its own tensors
        for name in files.names:
            self._holders[name.rpartition(".")[0]].append(name)
        self._prefixes = {each for holder in self._holders for each in _with_parents(holder)}
        self._on_bytes = on_bytes
        # Older checkpoints store RoPE's frequencies, which the config determines.
        self._unread = {name for name in files.names if ".rotary_emb." not in name}

    def has(self, name: str, *, expected: bool) -> bool:
        return self.stored_name(name) in self._files

    def has_module(self, name: str) -> bool:
        return name in self._prefixes

    def has_tensors_of(self, module: str) -> bool:
        """Of its own, and not of its children."""
        return module in self._holders

    def stored_name(self, name: str) -> str:
        """For errors: the tensor in the files of which `name` is the whole or a slice."""
        return self.tensors.stored_name(name)

    def stored_dtype(self, name: str) -> torch.dtype:
        return self._files.dtype(self.stored_name(name))

    def stored_shape(self, name: str) -> tuple[int, ...]:
        return self.tensors.shape(name)

    def view(self, name: str, shape: tuple[int, ...], dtypes: Sequence[torch.dtype]) -> Tensor:
        """On the host, and perhaps a view of the mapped file: copy it to keep it."""
        if (dtype := self.stored_dtype(name)) not in dtypes:
            raise ModelError(
                f"tensor {self.stored_name(name)} is stored as {dtype}, "
                f"but the config implies {dtypes[0]}"
            )
        stored = self.tensors.read(name)
        if stored.shape != shape and not stored.numel() == math.prod(shape) == 1:
            raise self.tensors.misshapen(name, shape)
        self.pass_over(name)
        return stored.view(shape)

    def read_into(self, name: str, out: Tensor, cut: Cut | None = None) -> None:
        shape = tuple(out.shape) if cut is None else (cut.outputs, cut.inputs)
        stored = self.view(name, shape, (out.dtype, *PLAIN_FLOATS))
        copy_into(out, stored if cut is None else cut.of(stored))

    def read_scale(self, name: str, *, count: int = 1) -> float:
        shape = self.stored_shape(name)
        stored = self.view(name, shape if math.prod(shape) == count else (), PLAIN_FLOATS)
        scales: list[float] = stored.float().flatten().tolist()
        for scale in scales:
            if not 0 < scale < math.inf:
                raise ModelError(
                    f"tensor {self.stored_name(name)} holds {scale}, "
                    "but a scale must be positive and finite"
                )
        return max(scales)

    def pass_over(self, name: str) -> None:
        if (stored := self.stored_name(name)) in self._unread:
            self._unread.remove(stored)
            size = math.prod(self._files.shape(stored)) * self._files.dtype(stored).itemsize
            self._on_bytes(size)

    def pass_over_zeros(self, name: str) -> None:
        stored = self.stored_name(name)
        if stored in self._unread and not self._files.read(stored).float().any():
            self.pass_over(name)

    def pass_over_module(self, module: str) -> None:
        names = [*self._holders.get(module, ())]
        if stack := self.tensors.stack_of(module):
            beside = self._holders.get(stack.tensor("weight").rpartition(".")[0], ())
            names += [name for name in beside if name.startswith(stack.name)]
        for name in names:
            self.pass_over(name)

    def check_all_read(self) -> None:
        if self._unread:
            others = f" (and {len(self._unread) - 1} more)" if len(self._unread) > 1 else ""
            raise ModelError(
                f"the checkpoint in {self._files.folder} has a tensor that its config does not "
                f"account for: {min(self._unread)}{others}"
            )


class RandomReader(WeightReader):
    """Keeps activations near unit size: zeros or NaNs would run too fast.

    A tensor's name seeds it, so it is the same whichever others are read, and however often.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        super().__init__(device, dtype)
        self._seed = seed
        self._generator = torch.Generator(device)

    def has(self, name: str, *, expected: bool) -> bool:
        return expected

    def read_into(self, name: str, out: Tensor, cut: Cut | None = None) -> None:
        if cut is not None and not cut.is_whole:
            out.copy_(cut.of(self.read(name, (cut.outputs, cut.inputs))))
            return
        digest = hashlib.sha256(f"{self._seed} {name}".encode()).digest()
        self._generator.manual_seed(int.from_bytes(digest[:7]))
        module, _, role = name.rpartition(".")
        if role == "bias":
            out.normal_(0, 0.1, generator=self._generator)
        elif role == "e_score_correction_bias":  # any more, and some experts would be favoured
            out.normal_(0, 1e-3, generator=self._generator)
        elif out.dim() <= 1:
            out.fill_(1.0)
        else:
            out.normal_(0, _spread(module, out[0].numel()), generator=self._generator)

    def read_scale(self, name: str, *, count: int = 1) -> float:
        return LARGEST_RANDOM_ACTIVATION / FP8_MAX


def _with_parents(module: str) -> Iterator[str]:
    return accumulate(module.split("."), "{}.{}".format)


def _spread(module: str, inputs: int) -> float:
    """The standard deviation of a random weight matrix."""
    if module.endswith("embed_tokens"):
        return 1.0
    # Attention averages tokens. At full strength, deep layers would make them all alike.
    return (0.25 if module.endswith("o_proj") else 1.0) / math.sqrt(inputs)
