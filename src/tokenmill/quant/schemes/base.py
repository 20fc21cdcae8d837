"""What loading asks of a way to store a layer."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from tokenmill.checkpoint.module import StoredModule
from tokenmill.quant.formats.base import NumberFormat


class Scheme(ABC):
    format: ClassVar[str]  # that of the weights that it yields

    @abstractmethod
    def read(self, module: StoredModule) -> NumberFormat:
        """Checked, and unless it had to be rearranged, still a view of the checkpoint's files."""

    @abstractmethod
    def imitate(self, plain: Tensor) -> NumberFormat:
        """A weight such as `read` yields, for a model with random weights."""

    def check_shape(self, module: str, inputs: int) -> None:  # noqa: B027
        """Refuse a layer that the format cannot hold."""
