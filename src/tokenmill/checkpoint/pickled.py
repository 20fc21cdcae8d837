"""A `pytorch_model.bin`, in which some draft heads are published. Only tensors are unpickled."""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from tokenmill.checkpoint.tensors import HeldTensors, refuse_lfs_pointer
from tokenmill.errors import ModelError

PICKLED_FILE = "pytorch_model.bin"


class PickledTensors(HeldTensors):
    def __init__(self, folder: Path) -> None:
        super().__init__(Path(folder), _load(Path(folder) / PICKLED_FILE))


def _load(path: Path) -> dict[str, Tensor]:
    try:
        refuse_lfs_pointer(path)
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except ModelError:
        raise
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is damaged or holds more than tensors; it is not read, as it could run code"
        ) from error
    except PermissionError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # torch's readers raise errors of many types
        raise ModelError(f"{path} is truncated or damaged; download it again") from error
    if not isinstance(loaded, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in loaded.items()
    ):
        raise ModelError(f"{path} must hold a state dict: tensors by name, and nothing else")
    return loaded
