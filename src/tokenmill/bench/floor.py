"""The least time in which a device could have served a set of requests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.bench.figures import Measurement
from tokenmill.config.window import Window

if TYPE_CHECKING:
    from tokenmill.models.cost import ModelCost


@dataclass(frozen=True)
class Ceilings:
    read: float  # bytes a second
    matmul: dict[str, float]  # operations a second, by the operands' format


@dataclass(frozen=True)
class Floor:
    """Three lower bounds, in seconds. They are not added, as reading and arithmetic overlap."""

    memory: float  # all the bytes that must be read
    arithmetic: float  # all the operations that must be done
    serial: float  # a request's steps follow one another, and only so many requests run at once

    @property
    def seconds(self) -> float:
        return max(self.memory, self.arithmetic, self.serial)


def time_floor(
    requests: Sequence[Measurement],
    *,
    slots: int,
    cost: ModelCost,
    dtype: str,
    ceilings: Ceilings,
) -> Floor:
    """`slots` is the most requests that can run at once, and `dtype` the output layer's format."""
    weights_time = cost.weight_bytes / ceilings.read
    key_time = cost.kv_bytes_per_token / ceilings.read
    token_time = sum(flops / ceilings.matmul[name] for name, flops in cost.layer_flops.items())
    head_time = cost.head_flops / ceilings.matmul[dtype]
    fastest_matmul = max(ceilings.matmul[name] for name in (dtype, *cost.layer_flops))
    pair_time = cost.attention_flops / fastest_matmul
    windows = Counter(cost.windows)

    kv_reading = arithmetic = 0.0
    alone = []
    for request in requests:
        prompt, cached, decodes = request.input_len, request.cached_len, request.output_len - 1
        prefill_pairs = _keys_seen(cached, prompt, windows)
        decode_pairs = _keys_seen(prompt, prompt + decodes, windows)
        # A cached prefix may be shared, and then one reading of it could serve every request.
        own_keys = _keys_seen(prompt, prompt + decodes, windows, since=cached)

        prefill = (prompt - cached) * token_time + prefill_pairs * pair_time + head_time
        decoding = decodes * (token_time + head_time) + decode_pairs * pair_time
        decode_reading = decodes * weights_time + decode_pairs * key_time
        kv_reading += own_keys * key_time
        arithmetic += prefill + decoding
        alone.append(max(weights_time, prefill) + max(decode_reading, decoding))

    output_lens = [request.output_len for request in requests]
    steps = max(*output_lens, -(-sum(output_lens) // slots))
    return Floor(
        memory=steps * weights_time + kv_reading,
        arithmetic=arithmetic,
        serial=max(*alone, sum(alone) / slots),
    )


def _keys_seen(start: int, stop: int, windows: Counter[Window | None], since: int = 0) -> float:
    """The keys from `since` on that the tokens at start..stop see, summed, in an average layer."""
    positions, total = np.arange(start, stop), 0
    for window, layers in windows.items():
        first = np.maximum(window.first_seen(positions), since) if window else since
        total += layers * int((positions + 1 - first).sum())
    return total / windows.total()
