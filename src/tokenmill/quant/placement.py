"""Keeping the weights on a GPU close together, though repacking them takes large temporaries."""

import functools
from collections.abc import Callable

import torch

from tokenmill.quant.formats.base import LinearWeight, tensors_in


def made_compactly(device: torch.device, make: Callable[[], LinearWeight]) -> LinearWeight:
    """`make()`, with none of its tensors inside a block that a temporary has left.

    One small tensor there would keep the whole block from the KV cache. torch's allocator has
    blocks for each stream, so the work is done on another one, and its result copied out.
    Call it in inference mode: outside that, a view keeps the memory that it was copied from.
    """
    if device.type != "cuda":
        return make()
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            weight = make()
    finally:
        main.wait_stream(side)
    for tensor in tensors_in(weight):
        tensor.data = tensor.clone()
    return weight


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
