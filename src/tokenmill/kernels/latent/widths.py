"""The sizes of latent attention, and the queries that both of its forms take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tokenmill.kernels.launch import next_power_of_2


@dataclass(frozen=True)
class Widths:
    heads: int
    rank: int  # of a token's latent, from which every head's key and value are projected
    plain: int  # the part of a head's query and key that RoPE leaves alone
    rope: int  # the rotated part; all heads share that of the key
    value: int


class Queries(NamedTuple):
    plain: Tensor  # [tokens, heads, plain], with any strides for tokens and heads
    rotated: Tensor  # [tokens, heads, rope], contiguous


def block_for(width: int) -> int:
    """The narrowest block that holds `width` channels and that a dot accepts."""
    return max(16, next_power_of_2(width))
