"""Keeping the weights on a GPU close together, though repacking them takes large temporaries."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tokenmill.quant.formats.base import LinearWeight, tensors_in


@contextmanager
def apart_from_weights(device: torch.device) -> Iterator[None]:
    """What is allocated inside shares no block with the weights.

    One small weight in a block that a temporary has left would keep the whole block from the KV
    cache. torch's allocator has blocks for each stream, so the work is done on another one.
    """
    if device.type != "cuda":
        yield
        return
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


def made_compactly(device: torch.device, make: Callable[[], LinearWeight]) -> LinearWeight:
    """`make()`, copied out from among its temporaries.

    Call it in inference mode: outside that, a view keeps the memory that it was copied from.
    """
    with apart_from_weights(device):
        weight = make()
    if device.type == "cuda":
        for tensor in tensors_in(weight):
            tensor.data = tensor.clone()
    return weight


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
