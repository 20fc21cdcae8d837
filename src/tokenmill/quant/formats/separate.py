"""The parts of one layer, when their formats keep them from being fused."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from tokenmill.kernels.fp8 import Activation
from tokenmill.quant.formats.base import Extras, LinearWeight


@dataclass(frozen=True)
class SeparateWeights(LinearWeight):
    """Takes a plain input, which each part quantizes in its own way."""

    parts: tuple[LinearWeight, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def format(self) -> str:
        return "+".join(sorted({part.format for part in self.parts}))

    @property
    def extras(self) -> Extras:
        return reduce(or_, (part.extras for part in self.parts), Extras.PARTS)

    def describe(self) -> str:
        return "in parts: " + " | ".join(part.describe() for part in self.parts)

    def multiply(self, x: Activation, bias: Tensor | None) -> Tensor:
        sizes = [part.shape[0] for part in self.parts]
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        outputs = [part.multiply(x, own) for part, own in zip(self.parts, biases, strict=True)]
        return torch.cat(outputs, dim=1)


def parts_of(weight: LinearWeight) -> tuple[LinearWeight, ...]:
    return weight.parts if isinstance(weight, SeparateWeights) else (weight,)
