"""Weights whose columns were rescaled before rounding, so that their input must be too."""

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.fp8 import Activation
from tokenmill.quant.formats.base import Extras, LinearWeight


@dataclass(frozen=True)
class SmoothedWeight(LinearWeight):
    inner: LinearWeight
    factors: Tensor  # [inputs], in the model's dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape

    @property
    def format(self) -> str:
        return self.inner.format

    @property
    def extras(self) -> Extras:
        return self.inner.extras

    def describe(self) -> str:
        return f"{self.inner.describe()}, on a rescaled input"

    def multiply(self, x: Activation, bias: Tensor | None) -> Tensor:
        assert isinstance(x, Tensor)
        return self.inner.multiply(x * self.factors, bias)
