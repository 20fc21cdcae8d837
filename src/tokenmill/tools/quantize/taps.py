"""Seeing, or changing, what goes into a linear layer or into experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from tokenmill.kernels.experts.groups import Groups
from tokenmill.kernels.fp8 import Activation
from tokenmill.layers.linear import Linear
from tokenmill.models.base import CausalLM
from tokenmill.quant.experts.base import ExpertWeights
from tokenmill.quant.formats.base import LinearWeight

Tap = Callable[[Tensor], Tensor]
Weight = TypeVar("Weight", LinearWeight, ExpertWeights)


def tap_input(model: CausalLM, path: str, tap: Tap) -> None:
    """From now on, the layer at `path` multiplies `tap(x)`. It is handed `x` unquantized."""
    parent, _, name = path.rpartition(".")
    owner = model.get_submodule(parent)
    if isinstance(layer := getattr(owner, name), Linear):
        layer.weight = _TappedLinear(layer.weight, tap)
    else:
        setattr(owner, name, _TappedExperts(layer, tap))


@dataclass(frozen=True)
class _Tapped(Generic[Weight]):
    weight: Weight
    tap: Tap

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape

    @property
    def format(self) -> str:
        return self.weight.format

    def describe(self) -> str:
        return self.weight.describe()


class _TappedLinear(_Tapped[LinearWeight], LinearWeight):
    def multiply(self, x: Activation, bias: Tensor | None) -> Tensor:
        assert isinstance(x, Tensor)
        return self.weight.multiply(self.tap(x), bias)


class _TappedExperts(_Tapped[ExpertWeights], ExpertWeights):
    def multiply(self, x: Activation, groups: Groups) -> Tensor:
        assert isinstance(x, Tensor)
        return self.weight.multiply(self.tap(x), groups)
