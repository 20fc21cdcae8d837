"""A step's inputs: packed on the host, sent in one copy, and completed on the device."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.attention.work import AttentionPlanner, AttentionWork
from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.scheduler.plan import StepPlan

PADDING_ROW = -1
ON_DEVICE = -1  # stands for a token or position that the sequence's row will supply

Array = Any  # int32: a NumPy array on the host, a tensor on the device


class StepShape(NamedTuple):
    """What a step's tensors have room for. It alone decides which kernels run, and how."""

    tokens: int
    decodes: int
    chunks: int

    @classmethod
    def of(cls, plan: StepPlan) -> "StepShape":
        prefill_tokens = sum(chunk.stop - chunk.start for chunk in plan.chunks)
        return cls(len(plan.decodes) + prefill_tokens, len(plan.decodes), len(plan.chunks))


class _Fields(NamedTuple):
    counts: Array  # [2]
    rows: Array  # [tokens]
    ids_and_positions: Array  # [2, tokens or a few more]
    decode_items: Array  # [capacity, 3]
    prefill_tiles: Array  # [capacity, 2]


class StepInputs:
    """Owns the buffer that graphs read, and each row's last token and length."""

    def __init__(
        self, planner: AttentionPlanner, largest: StepShape, max_rows: int, device: torch.device
    ) -> None:
        self._planner = planner
        self._buffer = torch.zeros(self._bounds(largest)[-1], dtype=torch.int32, device=device)
        self._row_state = torch.zeros(2, max_rows, dtype=torch.int32, device=device)

    def upload(self, plan: StepPlan, shape: StepShape) -> None:
        size = self._bounds(shape)[-1]
        staging = torch.zeros(size, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        self._pack(plan, self._fields(staging.numpy(), shape))
        self._buffer[:size].copy_(staging, non_blocking=True)

    def complete(self, shape: StepShape) -> tuple[Tensor, TokenPlaces, AttentionWork]:
        """Give decodes their token and position, which the host may not know yet."""
        fields = self._fields(self._buffer, shape)
        given = fields.ids_and_positions[:, : shape.tokens]
        torch.where(given == ON_DEVICE, self._row_state[:, fields.rows], given, out=given)
        work = self._planner.work(fields.counts, fields.decode_items, fields.prefill_tiles)
        return given[0], self.places(shape), work

    def places(self, shape: StepShape) -> TokenPlaces:
        fields = self._fields(self._buffer, shape)
        return TokenPlaces(fields.rows, fields.ids_and_positions[1, : shape.tokens])

    def advance(self, sampled_at: TokenPlaces, tokens: Tensor) -> None:
        """Make the sampled tokens their rows' next input."""
        self._row_state[:, sampled_at.rows] = torch.stack([tokens, sampled_at.positions + 1])

    def _pack(self, plan: StepPlan, fields: _Fields) -> None:
        decodes = len(plan.decodes)
        fields.rows[:decodes] = plan.decode_rows
        fields.ids_and_positions[:, :decodes] = ON_DEVICE
        stop = decodes
        for chunk in plan.chunks:
            start, stop = stop, stop + chunk.stop - chunk.start
            fields.rows[start:stop] = chunk.sequence.row
            fields.ids_and_positions[0, start:stop] = chunk.sequence.tokens[
                chunk.start : chunk.stop
            ]
            fields.ids_and_positions[1, start:stop] = np.arange(chunk.start, chunk.stop)
        fields.rows[stop:] = PADDING_ROW

        items = self._planner.decode_items(np.array(plan.decode_lengths, dtype=np.int32))
        tiles = self._planner.prefill_tiles(decodes, [(c.start, c.stop) for c in plan.chunks])
        fields.counts[:] = len(items), len(tiles)
        fields.decode_items[: len(items)] = items
        fields.prefill_tiles[: len(tiles)] = tiles

    def _field_shapes(self, shape: StepShape) -> list[tuple[int, int]]:
        return [
            (1, 2),
            (1, shape.tokens),
            (2, _aligned(shape.tokens)),
            (self._planner.decode_capacity(shape.decodes), 3),
            (self._planner.prefill_capacity(shape.tokens, shape.chunks), 2),
        ]

    def _bounds(self, shape: StepShape) -> list[int]:
        sizes = (_aligned(rows * cols) for rows, cols in self._field_shapes(shape))
        return list(accumulate(sizes, initial=0))

    def _fields(self, buffer: Array, shape: StepShape) -> _Fields:
        counts, rows, *others = (
            buffer[start : start + rows * cols].reshape(rows, cols)
            for start, (rows, cols) in zip(
                self._bounds(shape), self._field_shapes(shape), strict=False
            )
        )
        return _Fields(counts[0], rows[0], *others)


def _aligned(count: int) -> int:
    """To 16 bytes: Triton would compile another kernel for a pointer that is not."""
    return (count + 3) // 4 * 4
