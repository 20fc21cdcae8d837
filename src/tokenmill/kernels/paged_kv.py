"""The paged cache of one layer, and where a step's tokens stand in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from tokenmill.config.window import Window

T = TypeVar("T")


@dataclass(frozen=True)
class PagedKV:
    """A stored value times its fixed scale, and its token's scale if any, is the true one."""

    keys: Tensor  # [pages, kv heads, page size, head size]
    values: Tensor  # likewise; in a cache of latents, of another size
    page_table: Tensor  # int32 [rows, pages per row]
    key_scale: float = 1.0
    value_scale: float = 1.0
    key_token_scales: Tensor | None = None  # float32 [pages, kv heads, page size]
    value_token_scales: Tensor | None = None
    window: Window | None = None

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    @property
    def head_size(self) -> int:
        return self.keys.shape[3]

    def slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        """[n, m] rows and positions, or shapes that broadcast so -> [n, kv heads, m] indices
        into the cache flattened to [slots, head size]."""
        pages = self.page_table[rows, positions // self.page_size].long()
        first_head = pages * (self.kv_heads * self.page_size) + positions % self.page_size
        heads = first_head.new_tensor(range(self.kv_heads)) * self.page_size
        return first_head[:, None, :] + heads[:, None]


@dataclass(frozen=True)
class TokenPlaces:
    rows: Tensor  # int32 [tokens]: the row of the page table; -1 for padding, which is last
    positions: Tensor  # int32 [tokens]
    _derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def at(self, tokens: Tensor | slice) -> TokenPlaces:
        return TokenPlaces(self.rows[tokens], self.positions[tokens])

    def once_per_table(self, derive: Callable[..., T], kv: PagedKV, *options: int) -> T:
        """`derive(kv, self, *options)`. On a CPU, it pays for layers to share index arithmetic."""
        key = derive, kv.page_table, kv.window, options
        if key not in self._derived:
            self._derived[key] = derive(kv, self, *options)
        result: T = self._derived[key]
        return result
