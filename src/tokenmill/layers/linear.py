"""Linear layers in any number format, and the embedding that the output layer may share."""

from collections.abc import Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmill.kernels.fp8 import Activation, Fp8Input
from tokenmill.kernels.linear import pack_weight
from tokenmill.layers.weights import Weights
from tokenmill.quant.formats import LinearWeight, PlainWeight, load_linear_weight


class Linear(nn.Module):
    """Whatever produces its input can be told that it `feeds` this layer, and then writes that
    input in the right format at no extra cost."""

    def __init__(self, weight: LinearWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    @classmethod
    def load(
        cls, weights: Weights, inputs: int, parts: Mapping[str, int], *, bias: bool = False
    ) -> Self:
        """One layer from the named modules, whose outputs it yields side by side."""
        named = {weights.name(part): outputs for part, outputs in parts.items()}
        weight = load_linear_weight(weights.reader, weights.quantization, named, inputs)
        if not bias:
            return cls(weight)
        return cls(weight, torch.cat([weights.read(f"{part}.bias", parts[part]) for part in parts]))

    @property
    def wanted_input(self) -> Fp8Input | None:
        return self.weight.wanted_input

    def forward(self, x: Activation) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]."""
        return self.weight.multiply(x, self.bias)

    def swiglu(self, x: Activation, *, feeds: "Linear") -> Activation:
        """silu(gate) * up, for a layer whose two parts are the gate and the up projection."""
        return self.weight.multiply_swiglu(x, self.bias, feeds.wanted_input)


class Embedding(nn.Module):
    def __init__(self, weights: Weights, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = weights.read("weight", vocab_size, hidden_size)

    def forward(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.weight)

    def output_layer(self, weights: Weights, name: str, *, tied: bool) -> Linear:
        """As in transformers, a stored output layer counts even if the config calls it tied."""
        stored = weights.reader.has(weights.name(f"{name}.weight"), expected=False)
        vocab_size, hidden_size = self.weight.shape
        if not tied:
            return Linear.load(weights, hidden_size, {name: vocab_size})
        own = weights.read(f"{name}.weight", vocab_size, hidden_size) if stored else self.weight
        return Linear(PlainWeight(pack_weight(self.weight if own.equal(self.weight) else own)))
