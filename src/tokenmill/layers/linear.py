"""Linear layers in any number format."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from tokenmill.kernels.fp8 import Activation, Fp8Input
from tokenmill.layers.weights import Weights
from tokenmill.quant.formats.base import LinearWeight
from tokenmill.quant.loading import StoredLinear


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

    @classmethod
    def load(
        cls, weights: Weights, inputs: int, parts: Mapping[str, int], *, bias: bool = False
    ) -> Self:
        """One layer from the named modules, whose outputs it yields side by side."""
        named = {weights.name(part): outputs for part, outputs in parts.items()}
        stored = StoredLinear(weights.reader, weights.quantization, named, inputs)
        if bias:
            biases = [weights.read(f"{part}.bias", parts[part]) for part in parts]
            return cls(stored.load(), torch.cat(biases), stored.remark)
        for name in named:  # older releases of AutoGPTQ give every layer a bias
            weights.reader.pass_over_zeros(f"{name}.bias")
        return cls(stored.load(), None, stored.remark)

    @property
    def wanted_input(self) -> Fp8Input | None:
        return self.weight.wanted_input

    def forward(self, x: Activation) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]."""
        return self.weight.multiply(x, self.bias)

    def swiglu(self, x: Activation, *, feeds: "Linear") -> Activation:
        """silu(gate) * up, for a layer whose two parts are the gate and the up projection."""
        return self.weight.multiply_swiglu(x, self.bias, feeds.wanted_input)
