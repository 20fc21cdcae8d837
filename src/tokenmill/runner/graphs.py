"""Whole steps as CUDA graphs, one per padded size: of decodes alone, and of any mix."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from tokenmill.garbage import without_collections
from tokenmill.runner.inputs import StepShape


def padded_sizes(largest: int) -> list[int]:
    """Finer steps would gain little, as matmuls work on tiles of 64 tokens or more."""
    sizes = [1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 1024, 64)]
    sizes += range(1024, largest, 128)
    return [size for size in sizes if size < largest] + [largest] * (largest > 0)


def decode_shape(size: int) -> StepShape:
    return StepShape(tokens=size, decodes=size, chunks=0)


def mixed_shape(size: int, max_decodes: int) -> StepShape:
    sequences = min(size, max_decodes)
    return StepShape(tokens=size, decodes=sequences, chunks=sequences)


def graph_shapes(max_tokens: int, max_decodes: int) -> list[StepShape]:
    shapes = [decode_shape(size) for size in padded_sizes(min(max_tokens, max_decodes))]
    mixed_sizes = [size for size in padded_sizes(max_tokens) if size >= min(16, max_tokens)]
    return shapes + [mixed_shape(size, max_decodes) for size in mixed_sizes]


class _Arena:
    """Graphs that never run at once can share their memory."""

    @cached_property
    def pool_and_stream(self) -> tuple[Any, torch.cuda.Stream]:
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()


class StepGraphs:
    def __init__(self, arena: _Arena | None = None) -> None:
        self._arena = arena or _Arena()
        self._graphs: dict[StepShape, torch.cuda.CUDAGraph] = {}
        self._shapes: dict[bool, list[StepShape]] = {False: [], True: []}  # by "has chunks"
        self._output = torch.empty(0)

    def sibling(self) -> Self:
        """For graphs of another function, in the same memory."""
        return type(self)(self._arena)

    def capture(self, shapes: Iterable[StepShape], forward: Callable[[StepShape], Tensor]) -> None:
        """`forward` must be warm for each shape, and harmless to run on the largest."""
        # Largest first, so that the others fit in the memory that it has taken.
        shapes = sorted(shapes, reverse=True)
        if not shapes:
            return
        pool, stream = self._arena.pool_and_stream
        stream.wait_stream(torch.cuda.current_stream())
        # A collection could destroy an earlier engine's graphs, and that spoils a capture.
        with torch.cuda.stream(stream), without_collections():
            self._output = forward(shapes[0])  # also gives cuBLAS its workspace on this stream
            stream.synchronize()
            torch.cuda.empty_cache()
            for shape in shapes:
                graph = self._graphs[shape] = torch.cuda.CUDAGraph()
                # `torch.cuda.graph` would synchronize and empty the allocator for every size.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._output[: shape.tokens] = forward(shape)
                finally:
                    graph.capture_end()
                self._shapes[shape.chunks > 0].insert(0, shape)

    def pad(self, shape: StepShape) -> StepShape | None:
        """The smallest captured shape that holds this one."""
        shapes = self._shapes[shape.chunks > 0]
        index = bisect_left(shapes, shape.tokens, key=lambda captured: captured.tokens)
        return shapes[index] if index < len(shapes) else None

    def replay(self, shape: StepShape) -> Tensor:
        """The result holds until the next replay."""
        self._graphs[shape].replay()
        return self._output
