"""Seeing, or changing, what goes into a linear layer."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.fp8 import Activation
from tokenmill.layers.linear import Linear
from tokenmill.models.base import CausalLM
from tokenmill.quant.formats.base import LinearWeight

Tap = Callable[[Tensor], Tensor]


def tap_input(model: CausalLM, path: str, tap: Tap) -> None:
    """From now on, the layer at `path` multiplies `tap(x)`. It is handed `x` unquantized."""
    linear = model.get_submodule(path)
    assert isinstance(linear, Linear)
    linear.weight = _Tapped(linear.weight, tap)


@dataclass(frozen=True)
class _Tapped(LinearWeight):
    weight: LinearWeight
    tap: Tap

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape

    @property
    def format(self) -> str:
        return self.weight.format

    def describe(self) -> str:
        return self.weight.describe()

    def multiply(self, x: Activation, bias: Tensor | None) -> Tensor:
        assert isinstance(x, Tensor)
        return self.weight.multiply(self.tap(x), bias)
