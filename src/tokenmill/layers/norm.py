"""RMS norm on the residual stream."""

from torch import Tensor, nn

from tokenmill.kernels.fp8 import Activation
from tokenmill.kernels.norm import add_rms_norm
from tokenmill.layers.linear import Linear
from tokenmill.layers.weights import Weights


class RMSNorm(nn.Module):
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        super().__init__()
        self.weight = weights.read("weight", size)
        self.eps = eps

    def forward(
        self, x: Tensor, residual: Tensor | None, *, feeds: Linear | None = None
    ) -> tuple[Activation, Tensor]:
        """Add a block's output to the residual stream -> the normed stream, and the stream."""
        wanted = None if feeds is None else feeds.wanted_input
        return add_rms_norm(x, residual, self.weight, self.eps, wanted)
