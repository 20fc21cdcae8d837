"""A checkpoint's tensors by name, read a slice at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Set as AbstractSet
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenmill.checkpoint.layout import weight_files
from tokenmill.errors import ModelError

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_LFS_POINTER = b"version https://git-lfs"


class Tensors(ABC):
    """Tensors by name, wherever they lie."""

    folder: Path  # what errors call their place

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __contains__(self, name: str) -> bool:
        return name in self.names

    @property
    def total_bytes(self) -> int:
        return sum(math.prod(self.shape(name)) * self.dtype(name).itemsize for name in self.names)

    @property
    @abstractmethod
    def names(self) -> AbstractSet[str]: ...

    @abstractmethod
    def dtype(self, name: str) -> torch.dtype: ...

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        """`tensor[index]`. It may be a view of a mapped file: copy it to keep it."""

    @abstractmethod
    def close(self) -> None: ...

    def _check_present(self, name: str) -> None:
        if name not in self:
            raise ModelError(f"the checkpoint in {self.folder} has no tensor {name}")


class TensorFiles(Tensors):
    """The safetensors files of a folder. Opening checks all of them and reads only headers."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self._file_of: dict[str, Any] = {}
        with ExitStack() as files:
            for path in weight_files(self.folder):
                file = files.enter_context(_open(path))
                names = file.keys()
                if repeated := self._file_of.keys() & names:
                    raise ModelError(f"tensor {min(repeated)} is in {path} and in another file")
                self._file_of |= dict.fromkeys(names, file)
            self._files = files.pop_all()

    def close(self) -> None:
        self._files.close()

    @property
    def names(self) -> AbstractSet[str]:
        return self._file_of.keys()

    def dtype(self, name: str) -> torch.dtype:
        code = self._file(name).get_slice(name).get_dtype()
        if code not in _DTYPES:
            raise ModelError(f"tensor {name} in {self.folder} has the unsupported type {code}")
        return _DTYPES[code]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._file(name).get_slice(name).get_shape())

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        file = self._file(name)
        tensor: Tensor = file.get_slice(name)[index] if index else file.get_tensor(name)
        return tensor

    def _file(self, name: str) -> Any:
        self._check_present(name)
        return self._file_of[name]


class HeldTensors(Tensors):
    """Tensors that are in memory already."""

    def __init__(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        self.folder, self._tensors = folder, tensors

    def close(self) -> None:
        self._tensors = {}

    @property
    def names(self) -> AbstractSet[str]:
        return self._tensors.keys()

    def dtype(self, name: str) -> torch.dtype:
        return self.read(name).dtype

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.read(name).shape)

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        self._check_present(name)
        return self._tensors[name].detach()[index]


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"{path} is a Git LFS pointer, not weights: run `git lfs pull`")


def _open(path: Path) -> Any:
    try:
        refuse_lfs_pointer(path)
        return safe_open(path, framework="pt")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise ModelError(f"{path} is truncated or damaged; download it again ({error})") from error
