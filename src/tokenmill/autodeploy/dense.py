"""The sites of linear layers, norms and MLPs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tokenmill.autodeploy.sites import Site
from tokenmill.checkpoint.cut import ALL, Rows
from tokenmill.kernels.fp8 import Activation, Fp8Input
from tokenmill.kernels.norm import add_rms_norm
from tokenmill.layers.batch import Batch
from tokenmill.layers.linear import Linear
from tokenmill.layers.split import Outputs
from tokenmill.layers.weights import Weights
from tokenmill.parallel.ranks import ALONE, Ranks


def flat(x: Activation) -> Activation:
    return x.reshape(-1, x.shape[-1]).contiguous() if isinstance(x, Tensor) else x


def shaped_like(x: Activation, result: Tensor) -> Tensor:
    """A norm quantizes only what is [1, tokens, hidden]."""
    return result.view(*x.shape[:-1], -1) if isinstance(x, Tensor) else result[None]


def unsplit(weights: Weights) -> Weights:
    return replace(weights, ranks=ALONE)


class Entered(nn.Module):
    """A layer whose input goes to one matmul, so the norm before it can write that format."""

    entry: Linear


@dataclass(frozen=True, eq=False)
class LinearSite(Site):
    inputs: int
    outputs: int
    has_bias: bool

    def load(self, weights: Weights) -> nn.Module:
        return Projections([self], weights)

    def load_last(self, weights: Weights) -> Linear:
        return Linear.load_last(weights, self.inputs, self.name, self.outputs, bias=self.has_bias)


@dataclass(frozen=True, eq=False)
class SiblingsSite(Site):
    """Linear layers with one input -> the result of each."""

    parts: Sequence[LinearSite]

    def load(self, weights: Weights) -> nn.Module:
        return Projections(self.parts, weights)


class Projections(Entered):
    """Whole on every rank."""

    def __init__(self, parts: Sequence[LinearSite], weights: Weights) -> None:
        super().__init__()
        sizes = {part.name: part.outputs for part in parts}
        self.entry = Linear.load(unsplit(weights), parts[0].inputs, sizes, bias=parts[0].has_bias)
        self._sizes = list(sizes.values())

    def forward(self, batch: Batch, x: Activation) -> Tensor | Sequence[Tensor]:
        result = shaped_like(x, self.entry.forward(flat(x)))
        return result if len(self._sizes) == 1 else result.split_with_sizes(self._sizes, dim=-1)


@dataclass(frozen=True, eq=False)
class Columns:
    """Some of a linear layer's outputs, in any order."""

    linear: LinearSite
    numbers: Tensor

    def part(self, run: slice) -> "Columns":
        return Columns(self.linear, self.numbers[run])


def can_stack(parts: Sequence[Columns]) -> bool:
    linears = {part.linear for part in parts}
    return len(linears) in (1, len(parts)) and len({each.has_bias for each in linears}) == 1


def load_stacked(weights: Weights, parts: Sequence[Columns]) -> Linear:
    """One layer that yields these side by side."""
    first = parts[0].linear
    if all(part.linear is first for part in parts):
        parts = [Columns(first, torch.cat([part.numbers for part in parts]))]
    outputs = {each.linear.name: Outputs(each.linear.outputs, _as_rows(each)) for each in parts}
    return Linear.load(weights, first.inputs, outputs, bias=first.has_bias)


def _as_rows(columns: Columns) -> Rows:
    first, count = int(columns.numbers[0]), len(columns.numbers)
    if not columns.numbers.equal(torch.arange(first, first + count)):
        return columns.numbers
    return ALL if count == columns.linear.outputs else slice(first, first + count)


@dataclass(frozen=True, eq=False)
class MlpSite(Site):
    """Its activation treats each inner unit alike and by itself, so ranks can share them out."""

    parts: Sequence[Columns]
    activation: Callable[..., Tensor] | None  # of the parts; None is SwiGLU
    last: LinearSite

    def load(self, weights: Weights) -> nn.Module:
        return Mlp(self, unsplit(weights) if self.last.inputs % weights.ranks.count else weights)


class Mlp(Entered):
    def __init__(self, site: MlpSite, weights: Weights) -> None:
        super().__init__()
        self.ranks: Ranks = weights.ranks
        own = self.ranks.part(site.last.inputs)
        self.entry = load_stacked(weights, [part.part(own) for part in site.parts])
        self.last = site.last.load_last(weights)
        self._parts, self._activation = len(site.parts), site.activation

    def forward(self, batch: Batch, x: Activation) -> Tensor:
        if self._activation is None:
            inner = self.entry.swiglu(flat(x), feeds=self.last)
        else:
            inner = flat(self._activation(*self.entry.forward(flat(x)).chunk(self._parts, dim=1)))
        return shaped_like(x, self.ranks.sum(self.last.forward(inner)))


@dataclass(frozen=True, eq=False)
class NormSite(Site):
    """RMS norm. Given a second input, it takes their sum, and yields that too."""

    size: int
    eps: float
    offset: float  # added to the stored weight

    def load(self, weights: Weights) -> nn.Module:
        return Norm(self.read_weight(weights), self.eps)

    def read_weight(self, weights: Weights) -> Tensor:
        stored = weights.read(f"{self.name}.weight", self.size)
        return stored.float() + self.offset if self.offset else stored


class Norm(nn.Module):
    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps
        self.wanted: Fp8Input | None = None

    def forward(
        self, batch: Batch, x: Tensor, residual: Tensor | None = None
    ) -> Activation | tuple[Activation, Tensor]:
        rows, others = (t if t is None else t.flatten(0, -2).contiguous() for t in (x, residual))
        assert rows is not None
        normed, stream = add_rms_norm(rows, others, self.weight, self.eps, self.wanted)
        normed = normed.view(x.shape) if isinstance(normed, Tensor) else normed
        return normed if residual is None else (normed, stream.view(x.shape))
