"""The KV cache: one pool of pages, shared by groups of layers that cache alike."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.launch import cdiv
from tokenmill.kernels.paged_kv import PagedKV
from tokenmill.kernels.transfer import upload
from tokenmill.layers.attention import CacheSpec


class CacheLayout:
    """Sorts layers into groups of one window and one size, so that any page suits any group.

    A page is `depth` blocks of keys and values, one for each layer of the group that holds it.
    """

    def __init__(self, specs: Sequence[CacheSpec], page_size: int) -> None:
        self.specs = specs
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

    def pages_for(self, tokens: int) -> int:
        """For a sequence that keeps all of them."""
        return len(self.groups) * cdiv(tokens, self.page_size)


class KVCache:
    def __init__(
        self, layout: CacheLayout, pages: int, rows: int, max_length: int, device: torch.device
    ) -> None:
        spec = layout.widest
        # A multiple of 4 keeps each group's table aligned, whatever the number of rows.
        width = 4 * cdiv(max_length, 4 * layout.page_size)
        self._tables = torch.zeros(
            len(layout.groups), rows, width, dtype=torch.int32, device=device
        )

        def blocks(*tail: int, dtype: torch.dtype) -> list[Tensor]:
            shape = (pages, spec.heads.kv, layout.page_size, *tail)
            return [torch.empty(shape, dtype=dtype, device=device) for _ in range(layout.depth)]

        keys, values = (blocks(size, dtype=spec.dtype) for size in spec.sizes)
        key_scales, value_scales = (
            blocks(dtype=torch.float32) if is_scaled else [] for is_scaled in spec.scaled_by_token
        )
        by_layer = {}
        for table, group in zip(self._tables, layout.groups, strict=True):
            for place, layer in enumerate(group):
                own = layout.specs[layer]
                key_scale, value_scale = own.fixed_scales or (1.0, 1.0)
                scales_keys, scales_values = own.scaled_by_token
                by_layer[layer] = PagedKV(
                    keys[place],
                    values[place],
                    table,
                    key_scale,
                    value_scale,
                    key_scales[place] if scales_keys else None,
                    value_scales[place] if scales_values else None,
                    own.window,
                )
        self.layers = [by_layer[layer] for layer in range(len(by_layer))]

    def write_pages(self, quadruples: list[int]) -> None:
        """Enter (group, row, index, page) in the page tables."""
        if quadruples:
            group, row, index, page = np.array(quadruples, dtype=np.int64).reshape(-1, 4).T
            _, rows, width = self._tables.shape
            entries = np.stack([(group * rows + row) * width + index, page])
            where, what = upload(entries, self._tables.device)
            self._tables.view(-1)[where] = what.int()
