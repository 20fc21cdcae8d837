"""Copies from the host to a device."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A contiguous copy of `array` on `device`. The caller may change `array` at once.

    A copy from ordinary memory can wait for all queued work, so this one is staged in pinned
    memory. PyTorch pools that memory and reuses a piece only after its copy has run.
    """
    dtype = getattr(torch, array.dtype.name)
    staging = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    np.copyto(staging.numpy(), array)
    return staging.to(device, non_blocking=True)


def copy_into(out: Tensor, source: Tensor) -> Tensor:
    """A transposed matrix travels as it lies, as the host would take far longer to turn it."""
    if out.is_cuda and source.dim() == 2 and source.stride(0) < source.stride(1):
        source = source.T.to(out.device).T
    return out.copy_(source)
