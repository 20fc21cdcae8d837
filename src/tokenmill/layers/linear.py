"""Linear layers in any number format."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmill.checkpoint.cut import ALL
from tokenmill.kernels.fp8 import Activation, Fp8Input
from tokenmill.kernels.launch import uses_triton
from tokenmill.layers.split import Outputs, feeding, split_inputs, split_outputs
from tokenmill.layers.weights import Weights
from tokenmill.parallel.ranks import Ranks
from tokenmill.quant.formats.base import LinearWeight
from tokenmill.quant.formats.plain import PlainWeight
from tokenmill.quant.loading import StoredLinear

_INNER_UNIT = 64


class Linear(nn.Module):
    """Whatever produces its input can be told that it `feeds` this layer, and then writes that
    input in the right format at no extra cost."""

    def __init__(
        self, weight: LinearWeight, bias: Tensor | None = None, remark: str | None = None
    ) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.remark = remark  # why it is not in the format that one would expect

    @staticmethod
    def load(
        weights: Weights, inputs: int, parts: Mapping[str, int | Outputs], *, bias: bool = False
    ) -> "Linear":
        """One layer from the named modules, whose outputs it yields side by side.

        Every rank computes all the outputs of a module that comes with just their number.
        """
        outputs = {n: Outputs(p, ALL) if isinstance(p, int) else p for n, p in parts.items()}
        stored = split_outputs(weights, inputs, outputs)
        biases = _read_biases(weights, outputs, bias)
        return Linear(stored.load(), biases, stored.remark)

    @staticmethod
    def load_last(
        weights: Weights, inputs: int, module: str, outputs: int, *, bias: bool = False
    ) -> "Linear":
        """A block's last layer: from this rank's part of the inputs to its share of the result."""
        stored = split_inputs(weights, inputs, module, outputs)
        layer = _load_share(weights, stored, module, outputs, bias)
        if (scattered := stored.scattered_inputs()) is None:
            return layer
        return GatheringLinear(layer, weights.ranks, scattered.to(weights.reader.device, copy=True))

    @property
    def outputs(self) -> int:
        """On this rank."""
        return self.weight.shape[0]

    @property
    def wanted_input(self) -> Fp8Input | None:
        return self.weight.wanted_input

    def forward(self, x: Activation) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]."""
        return self.weight.multiply(x, self.bias)

    def swiglu(self, x: Activation, *, feeds: "Linear") -> Activation:
        """silu(gate) * up, for a layer whose two parts are the gate and the up projection."""
        return self.weight.multiply_swiglu(x, self.bias, feeds.wanted_input)


class GatheringLinear(Linear):
    """INT4 in activation order, whose groups of columns each need inputs from every rank."""

    def __init__(self, layer: Linear, ranks: Ranks, inputs: Tensor) -> None:
        remark = layer.remark or "in activation order, so its input is gathered from all ranks"
        super().__init__(layer.weight, layer.bias, remark)
        self.ranks, self.inputs = ranks, inputs

    def forward(self, x: Activation) -> Tensor:
        assert isinstance(x, Tensor)
        return super().forward(side_by_side(self.ranks, x).index_select(1, self.inputs))


def load_mlp(weights: Weights, hidden: int, inner: int, *, bias: bool) -> tuple[Linear, Linear]:
    """Gate and up as one layer, and down. Each rank has a part of the inner size."""
    down = split_inputs(weights, inner, "down_proj", hidden)
    parts = dict.fromkeys(("gate_proj", "up_proj"), feeding(down, weights.ranks, inner))
    gate_up = Linear.load(weights, hidden, parts, bias=bias)
    return gate_up, _load_share(weights, down, "down_proj", hidden, bias)


def aligned_mlp(gate_up: Linear, down: Linear) -> tuple[Linear, Linear]:
    """Widened with zeros, as cuBLAS has only slow kernels for an inner size such as 3,420."""
    first, last = gate_up.weight, down.weight
    if not (isinstance(first, PlainWeight) and isinstance(last, PlainWeight)):
        return gate_up, down
    if not uses_triton(first.values):
        return gate_up, down
    extra = -last.shape[1] % _INNER_UNIT
    rows = F.pad(first.values.unflatten(0, (2, -1)), (0, 0, 0, extra)).flatten(0, 1)
    bias = None if gate_up.bias is None else F.pad(gate_up.bias.view(2, -1), (0, extra)).flatten()
    columns = F.pad(last.values, (0, extra))
    return Linear(PlainWeight(rows), bias), Linear(PlainWeight(columns), down.bias)


def side_by_side(ranks: Ranks, x: Tensor) -> Tensor:
    """[tokens, width] on each rank -> [tokens, ranks * width] on all."""
    return ranks.gather(x).transpose(0, 1).flatten(1)


def _load_share(
    weights: Weights, stored: StoredLinear, module: str, outputs: int, bias: bool
) -> Linear:
    """The shares are added up, so only one of them has the bias."""
    biases = _read_biases(weights, {module: Outputs(outputs, ALL)}, bias)
    return Linear(stored.load(), None if weights.ranks.index else biases, stored.remark)


def _read_biases(weights: Weights, parts: Mapping[str, Outputs], bias: bool) -> Tensor | None:
    if bias:
        return torch.cat([weights.read(f"{n}.bias", p.total)[p.own] for n, p in parts.items()])
    for part in parts:  # older releases of AutoGPTQ give every layer a bias
        weights.reader.pass_over_zeros(weights.name(f"{part}.bias"))
    return None
