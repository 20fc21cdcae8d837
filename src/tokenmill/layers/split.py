"""How linear layers are split over the ranks.

A block's first layer is split by its outputs and its last by its inputs, so nothing passes between
the ranks inside it. Each ends with a share of the block's result, and the shares add up to it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.checkpoint.cut import Rows
from tokenmill.layers.weights import Weights
from tokenmill.parallel.ranks import Ranks
from tokenmill.quant.loading import StoredLinear


@dataclass(frozen=True)
class Outputs:
    """Those of one module, and which of them this rank computes."""

    total: int
    own: Rows


def can_share_heads(count: int, ranks: int, *, can_repeat: bool = False) -> bool:
    """Evenly. KV heads can repeat, on several ranks each."""
    return count % ranks == 0 or (can_repeat and ranks % count == 0)


def own_heads(ranks: Ranks, count: int) -> range:
    """Where there are fewer heads than ranks, neighbours hold the same one."""
    first = ranks.index * count // ranks.count
    return range(first, first + max(1, count // ranks.count))


def by_heads(ranks: Ranks, count: int, size: int) -> Outputs:
    own = own_heads(ranks, count)
    return Outputs(count * size, slice(own.start * size, own.stop * size))


def split_outputs(weights: Weights, inputs: int, parts: Mapping[str, Outputs]) -> StoredLinear:
    named = {weights.name(part): outputs for part, outputs in parts.items()}
    totals = {name: outputs.total for name, outputs in named.items()}
    rows = {name: outputs.own for name, outputs in named.items()}
    reader, quantization = weights.reader, weights.quantization
    return StoredLinear(reader, quantization, totals, inputs, rows=rows, ranks=weights.ranks)


def split_inputs(weights: Weights, inputs: int, module: str, outputs: int) -> StoredLinear:
    reader, quantization, ranks = weights.reader, weights.quantization, weights.ranks
    parts, columns = {weights.name(module): outputs}, ranks.part(inputs)
    return StoredLinear(reader, quantization, parts, inputs, columns=columns, ranks=ranks)


def feeding(down: StoredLinear, ranks: Ranks, inner: int) -> Outputs:
    """Of an MLP's gate or up projection: what this rank's part of the down projection takes.

    INT4 in activation order needs them in its own order, which then costs nothing in a step.
    """
    scattered = down.scattered_inputs()
    return Outputs(inner, ranks.part(inner) if scattered is None else scattered)
