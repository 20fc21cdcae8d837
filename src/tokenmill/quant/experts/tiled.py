"""NVFP4 and INT4 experts that a GPU decodes, and multiplies by unquantized activations."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tokenmill.kernels.experts.groups import Groups
from tokenmill.kernels.four_bit.grouped import grouped_four_bit, grouped_four_bit_swiglu
from tokenmill.kernels.four_bit.reorder import reorder_inputs
from tokenmill.kernels.four_bit.tiles import TiledWeight
from tokenmill.kernels.fp8 import Activation, Fp8Input
from tokenmill.quant.experts.base import ExpertWeights
from tokenmill.quant.formats.tiled import TiledFourBit


@dataclass(frozen=True)
class TiledExperts(ExpertWeights):
    tiles: TiledWeight
    title: str
    orders: Tensor | None  # [slots, inputs]: the input of each column

    @classmethod
    def of(cls, stacked: TiledFourBit) -> Self:
        return cls(stacked.tiles, stacked.title, stacked.order)

    @property
    def shape(self) -> tuple[int, int]:
        return self.tiles.shape

    @property
    def format(self) -> str:
        return self.tiles.format

    def describe(self) -> str:
        return f"{self.title}, activations not quantized, decoded in our grouped matmul"

    def multiply(self, x: Activation, groups: Groups) -> Tensor:
        return grouped_four_bit(self._arrange(x, groups), self.tiles, groups)

    def multiply_swiglu(self, x: Activation, groups: Groups, wanted: Fp8Input | None) -> Activation:
        return grouped_four_bit_swiglu(self._arrange(x, groups), self.tiles, groups)

    def _arrange(self, x: Activation, groups: Groups) -> Tensor:
        assert isinstance(x, Tensor)
        return x if self.orders is None else reorder_inputs(x, self.orders, groups.slots)
