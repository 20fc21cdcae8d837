"""Linear layers: our kernel for few tokens, cuBLASLt for many."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels import small_matmul as small
from tokenmill.kernels.fp8 import Activation, Fp8Input, Fp8Tensor, is_per_token, quantize
from tokenmill.kernels.launch import uses_triton
from tokenmill.kernels.swiglu import swiglu


def linear_reference(
    x: Activation, weight: Tensor, weight_scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    if weight_scale is None:
        assert isinstance(x, Tensor)
        return F.linear(x, weight, bias)
    decoded = weight.float().mul_(weight_scale[:, None])
    return F.linear(x.float(), decoded, None if bias is None else bias.float()).to(x.dtype)


def _is_small(x: Activation) -> bool:
    values = x.values if isinstance(x, Fp8Tensor) else x
    return uses_triton(values) and len(values) <= small.MAX_TOKENS


def _library_linear(
    x: Activation, weight: Tensor, weight_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    if weight_scale is None or not weight.is_cuda or x.dtype == torch.float32:
        return linear_reference(x, weight, weight_scale, bias)
    if isinstance(x, Tensor):
        return F.linear(x, weight.to(x.dtype).mul_(weight_scale[:, None]), bias)
    token_scales = x.scale.expand(len(x.values), 1).contiguous()
    # Scales per row give bfloat16 alone in some releases of torch.
    out = torch._scaled_mm(
        x.values,
        weight.T,
        token_scales,
        weight_scale[None, :],
        bias=None if bias is None else bias.bfloat16(),
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )
    return out.to(x.dtype)


def linear(
    x: Activation, weight: Tensor, weight_scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """[tokens, inputs] x [outputs, inputs] -> [tokens, outputs]. FP8 weights have a scale a row."""
    if not _is_small(x):
        return _library_linear(x, weight, weight_scale, bias)
    out = small.small_matmul(x, weight, weight_scale, bias)
    assert isinstance(out, Tensor)
    return out


def linear_swiglu(
    x: Activation,
    weight: Tensor,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    wanted: Fp8Input | None = None,
) -> Activation:
    """`swiglu(linear(x))`, the gate's rows first."""
    if not _is_small(x):
        return swiglu(_library_linear(x, weight, weight_scale, bias), wanted)
    fused = None if is_per_token(wanted) else wanted  # no program sees a token's whole row
    out = small.small_matmul(x, weight, weight_scale, bias, swiglu=True, wanted=fused)
    return quantize(out, wanted)
