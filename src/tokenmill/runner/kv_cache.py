"""The KV cache: one pool of pages, shared by groups of layers that cache alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tokenmill.config.window import Window
from tokenmill.kernels.launch import cdiv
from tokenmill.kernels.paged_kv import PagedKV
from tokenmill.kernels.transfer import upload
from tokenmill.layers.attention import CacheSpec


class CacheLayout:
    """Sorts layers into groups of one window and one size, so that any page suits any group.

    A page is `depth` blocks of keys and values, one for each layer of the group that holds it.
    A draft head adds a block of its own size to every page, and follows one group's tables.
    """

    def __init__(
        self, specs: Sequence[CacheSpec], page_size: int, draft: CacheSpec | None = None
    ) -> None:
        self.specs, self.draft = specs, draft
        self.page_size = page_size
        self.depth = min(Counter(spec.window for spec in specs).values())
        groups: list[list[int]] = []
        for window in dict.fromkeys(spec.window for spec in specs):
            layers = [layer for layer, spec in enumerate(specs) if spec.window == window]
            groups += [layers[i : i + self.depth] for i in range(0, len(layers), self.depth)]
        self.groups = groups
        self.windows = tuple(specs[group[0]].window for group in groups)
        self.widest = max(specs, key=lambda spec: spec.bytes_per_token)
        self.page_bytes = self.depth * page_size * self.widest.bytes_per_token
        if draft is not None:
            self.page_bytes += page_size * draft.bytes_per_token

    def pages_for(self, tokens: int) -> int:
        """For a sequence that keeps all of them."""
        return len(self.groups) * cdiv(tokens, self.page_size)

    def longest_in_tables(self, table_bytes: int, rows: int) -> int:
        return table_bytes // (len(self.groups) * rows * torch.int32.itemsize) * self.page_size


class _Blocks(NamedTuple):
    """One block of every page."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None
    value_scales: Tensor | None

    @classmethod
    def allocate(cls, pages: int, page_size: int, device: torch.device, spec: CacheSpec) -> Self:
        shape = (pages, spec.heads.kv, page_size)
        keys, values = (torch.empty(*shape, n, dtype=spec.dtype, device=device) for n in spec.sizes)
        key_scales, value_scales = (
            torch.empty(shape, dtype=torch.float32, device=device) if is_scaled else None
            for is_scaled in spec.scaled_by_token
        )
        return cls(keys, values, key_scales, value_scales)

    def seen_by(self, layer: CacheSpec, table: Tensor) -> PagedKV:
        key_scale, value_scale = layer.fixed_scales or (1.0, 1.0)
        scales_keys, scales_values = layer.scaled_by_token
        return PagedKV(
            self.keys,
            self.values,
            table,
            key_scale,
            value_scale,
            self.key_scales if scales_keys else None,
            self.value_scales if scales_values else None,
            layer.window,
        )


class KVCache:
    def __init__(
        self, layout: CacheLayout, pages: int, rows: int, max_length: int, device: torch.device
    ) -> None:
        # A multiple of 4 keeps each group's table aligned, whatever the number of rows.
        width = 4 * cdiv(max_length, 4 * layout.page_size)
        self._tables = torch.zeros(
            len(layout.groups), rows, width, dtype=torch.int32, device=device
        )
        allocate = partial(_Blocks.allocate, pages, layout.page_size, device)
        blocks = [allocate(layout.widest) for _ in range(layout.depth)]
        by_layer = {
            layer: own.seen_by(layout.specs[layer], table)
            for table, group in zip(self._tables, layout.groups, strict=True)
            for own, layer in zip(blocks, group, strict=False)
        }
        self.layers = [by_layer[layer] for layer in range(len(by_layer))]
        self.draft = None
        if layout.draft is not None:
            group = layout.windows.index(None) if None in layout.windows else 0
            spec = replace(layout.draft, window=_one_behind(layout.windows[group]))
            self.draft = allocate(spec).seen_by(spec, self._tables[group])

    def write_pages(self, quadruples: list[int]) -> None:
        """Enter (group, row, index, page) in the page tables."""
        if quadruples:
            group, row, index, page = np.array(quadruples, dtype=np.int64).reshape(-1, 4).T
            _, rows, width = self._tables.shape
            entries = np.stack([(group * rows + row) * width + index, page])
            where, what = upload(entries, self._tables.device)
            self._tables.view(-1)[where] = what.int()


def _one_behind(window: Window | None) -> Window | None:
    """A head's first row lies one position before its target's, and must see no older page."""
    return Window(max(window.size - 1, 1)) if window and window.slides else window
