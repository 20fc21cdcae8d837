"""Host-to-device copies that never make the host wait."""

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
