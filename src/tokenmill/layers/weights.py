"""A place in the checkpoint, from which a layer loads itself as it is built."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from tokenmill.balance.seating import Seating
from tokenmill.checkpoint.reader import WeightReader
from tokenmill.parallel.ranks import ALONE, Ranks
from tokenmill.quant.description import Quantization


@dataclass(frozen=True)
class Weights:
    reader: WeightReader
    quantization: Quantization
    prefix: str = ""
    ranks: Ranks = ALONE  # over which layers are split
    seatings: Mapping[int, Seating] = field(default_factory=dict)  # by layer, if experts are whole
    body: str = "model"  # the module that has the language model's embedding and layers

    def name(self, child: str) -> str:
        return f"{self.prefix}.{child}" if self.prefix else child

    def at(self, child: str) -> Self:
        return replace(self, prefix=self.name(child))

    def at_first_of(self, *children: str) -> Self:
        """The spelling that the checkpoint has; failing that, the usual one, which is first."""
        found = (child for child in children if self.reader.has_module(self.name(child)))
        return self.at(next(found, children[0]))

    def read(self, child: str, *shape: int) -> Tensor:
        return self.reader.read(self.name(child), shape)
