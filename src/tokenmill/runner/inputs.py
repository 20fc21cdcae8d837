"""A step's inputs: packed on the host, sent in one copy, and completed on the device."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.attention.work import AttentionWork
from tokenmill.kernels.latent.shares import AbsorbedWork
from tokenmill.kernels.latent.slices import Expansion
from tokenmill.kernels.next_inputs import ON_DEVICE
from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.media.recipes.base import Recipe
from tokenmill.runner.planning import Planner, Planners
from tokenmill.runner.row_state import RowState
from tokenmill.scheduler.plan import TEXT, Span, Step

PADDING_ROW = -1

Array = Any  # int32: a NumPy array on the host, a tensor on the device


class StepShape(NamedTuple):
    """What a step's tensors have room for. It alone decides which kernels run, and how."""

    tokens: int
    decodes: int
    chunks: int  # but for those that are expanded


class Arranged(NamedTuple):
    """A step whose chunks are in the order of its tokens."""

    decode_rows: list[int]  # a draft counts as one more decode of its row
    decode_lengths: list[int]
    paged: list[Span]  # attend straight from the cache, as decodes do
    expanded: list[Span]  # their work depends on the host's tables, so they rule out a graph
    width: int = 1  # decodes of each row

    @property
    def chunks(self) -> list[Span]:
        return self.paged + self.expanded

    @property
    def shape(self) -> StepShape:
        decodes = len(self.decode_rows)
        return StepShape(decodes + _count_tokens(self.chunks), decodes, len(self.paged))


NOTHING = Arranged([], [], [], [])


class _Fields(NamedTuple):
    counts: Array  # [4]: the real rows of each table
    rows: Array  # [tokens]
    cells: Array  # [tokens] of the rows' state if there are drafts, and otherwise `rows` again
    ids_and_positions: Array  # [2, tokens or a few more]
    slots_and_shifts: Array  # [4, tokens] if the model sees, and otherwise empty
    tables: list[Array]  # of attention's work


class Inputs(NamedTuple):
    token_ids: Tensor
    places: TokenPlaces
    work: AttentionWork | AbsorbedWork
    slots: Tensor  # of features
    shifts: Tensor | None


class StepInputs:
    """Owns the buffer that graphs read."""

    def __init__(
        self, planners: Planners, largest: StepShape, state: RowState, recipe: Recipe | None = None
    ) -> None:
        self._planners, self._state = planners, state
        self._sees = recipe is not None
        self._has_axes = recipe is not None and recipe.HAS_AXES
        self._row_shifts = np.zeros(state.max_rows, dtype=np.int32)  # of the tokens that decode
        size = max(self._bounds(shape)[-1] for shape in (largest, largest._replace(chunks=0)))
        self._buffer = torch.zeros(size, dtype=torch.int32, device=state.device)

    def arrange(self, step: Step) -> Arranged:
        rows, lengths, width = step.decode_rows, step.decode_lengths, 1 + step.depth
        if step.depth:
            rows = np.repeat(rows, width).tolist()
            lengths = np.add.outer(lengths, range(width)).ravel().tolist()
        if self._planners.expansions is None:
            return Arranged(rows, lengths, step.spans, [], width)
        arranged = Arranged(rows, lengths, [], [], width)
        choices = self._planners.expansions.choose(_bounds_of(step.spans))
        for span, expands in zip(step.spans, choices, strict=True):
            (arranged.expanded if expands else arranged.paged).append(span)
        return arranged

    def upload(self, step: Arranged, shape: StepShape) -> Expansion | None:
        size = self._bounds(shape)[-1]
        staging = torch.zeros(size, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        self._pack(step, self._planner(shape), self._fields(staging.numpy(), shape))
        self._buffer[:size].copy_(staging, non_blocking=True)
        if not step.expanded:
            return None
        assert self._planners.expansions is not None
        first_token = len(step.decode_rows) + _count_tokens(step.paged)
        return self._planners.expansions.plan(first_token, _bounds_of(step.expanded))

    def complete(self, shape: StepShape) -> Inputs:
        """Give decodes their token and position, which the host may not know yet."""
        fields = self._fields(self._buffer, shape)
        given = fields.ids_and_positions[:, : shape.tokens]
        self._state.fill_in(given, fields.cells)
        work = self._planner(shape).work(fields.counts, *fields.tables)
        seen = fields.slots_and_shifts[:, : shape.tokens]
        shifts = seen[1:] if self._has_axes else None
        return Inputs(given[0], self.places(shape), work, seen[0], shifts)

    def places(self, shape: StepShape) -> TokenPlaces:
        fields = self._fields(self._buffer, shape)
        return TokenPlaces(fields.rows, fields.ids_and_positions[1, : shape.tokens])

    def _planner(self, shape: StepShape) -> Planner:
        return self._planners.mixed if shape.chunks else self._planners.decodes

    def _pack(self, step: Arranged, planner: Planner, fields: _Fields) -> None:
        decodes = len(step.decode_rows)
        fields.rows[:decodes] = step.decode_rows
        fields.ids_and_positions[:, :decodes] = ON_DEVICE
        stop = decodes
        for chunk in step.chunks:
            start, stop = stop, stop + len(chunk.token_ids)
            fields.rows[start:stop] = chunk.row
            fields.ids_and_positions[0, start:stop] = chunk.token_ids
            fields.ids_and_positions[1, start:stop] = np.arange(chunk.start, chunk.stop)
        fields.rows[stop:] = PADDING_ROW
        if self._state.max_drafts:
            fields.cells[:decodes] = self._state.cells(fields.rows[:decodes], step.width)
        if self._sees:
            self._pack_pictures(step, fields)

        lengths = np.array(step.decode_lengths, dtype=np.int32)
        tables = planner.tables(lengths, _bounds_of(step.paged))
        for index, table in enumerate(tables):
            fields.counts[index] = len(table)
            fields.tables[index][: len(table)] = table

    def _pack_pictures(self, step: Arranged, fields: _Fields) -> None:
        slots, shifts = fields.slots_and_shifts[0], fields.slots_and_shifts[1:]
        stop = len(step.decode_rows)
        slots[:] = TEXT
        shifts[:, :stop] = self._row_shifts[fields.rows[:stop]]
        for chunk in step.chunks:
            start, stop = stop, stop + len(chunk.token_ids)
            if chunk.slots is not None:
                slots[start:stop] = chunk.slots
            if chunk.shifts is not None:
                shifts[:, start:stop] = chunk.shifts[:, :-1]
            self._row_shifts[chunk.row] = 0 if chunk.shifts is None else chunk.shifts[0, -1]

    def _field_shapes(self, shape: StepShape) -> list[tuple[int, int]]:
        return [
            (1, 4),
            (1, shape.tokens),
            (1, shape.tokens if self._state.max_drafts else 0),
            (2, _aligned(shape.tokens)),
            (4, shape.tokens if self._sees else 0),
            *self._planner(shape).table_shapes(*shape),
        ]

    def _bounds(self, shape: StepShape) -> list[int]:
        sizes = (_aligned(rows * cols) for rows, cols in self._field_shapes(shape))
        return list(accumulate(sizes, initial=0))

    def _fields(self, buffer: Array, shape: StepShape) -> _Fields:
        counts, rows, cells, ids_and_positions, slots_and_shifts, *tables = (
            buffer[start : start + rows * cols].reshape(rows, cols)
            for start, (rows, cols) in zip(
                self._bounds(shape), self._field_shapes(shape), strict=False
            )
        )
        cells = cells if self._state.max_drafts else rows
        return _Fields(counts[0], rows[0], cells[0], ids_and_positions, slots_and_shifts, tables)


def _bounds_of(spans: list[Span]) -> list[tuple[int, int]]:
    return [(span.start, span.stop) for span in spans]


def _count_tokens(spans: list[Span]) -> int:
    return sum(len(span.token_ids) for span in spans)


def _aligned(count: int) -> int:
    """To 16 bytes: Triton would compile another kernel for a pointer that is not."""
    return (count + 3) // 4 * 4
