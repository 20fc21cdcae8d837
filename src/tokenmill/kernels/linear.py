"""Linear layers: our kernel for few tokens, cuBLASLt for many, and oneDNN on a CPU."""

from __future__ import annotations

import platform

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


def pack_weight(weight: Tensor) -> Tensor:
    """The same weight in the layout that `linear` reads fastest, which may be an opaque one."""
    has_onednn = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
    if uses_triton(weight) or weight.is_cuda or not has_onednn:
        return weight
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16):
        # Otherwise every call repacks the weight: twice the time, for a few tokens.
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return weight


def _is_small(x: Activation, weight: Tensor) -> bool:
    values = x.values if isinstance(x, Fp8Tensor) else x
    return uses_triton(values) and len(values) <= small.max_tokens(weight)


def _library_linear(
    x: Activation, weight: Tensor, weight_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    if weight.is_mkldnn:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return out
    if weight_scale is None or not weight.is_cuda or x.dtype == torch.float32:
        return linear_reference(x, weight, weight_scale, bias)
    if isinstance(x, Tensor):
        return F.linear(x, weight.to(x.dtype).mul_(weight_scale[:, None]), bias)
    x_scale = x.scale
    if x.per_token or len(weight_scale) > 1:  # scales go by rows on both sides, or on neither
        x_scale = x_scale.expand(len(x.values), 1).contiguous()
        weight_scale = weight_scale.expand(1, len(weight)).contiguous()
    out = torch._scaled_mm(
        x.values,
        weight.T,
        x_scale,
        weight_scale,
        bias=None if bias is None else bias.bfloat16(),
        out_dtype=torch.bfloat16,  # all that scales by rows offer in some releases of torch
        use_fast_accum=True,
    )
    return out.to(x.dtype)


def linear(
    x: Activation, weight: Tensor, weight_scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """[tokens, inputs] x [outputs, inputs] -> [tokens, outputs].

    FP8 weights come with a float32 scale, [outputs] or [1].
    """
    if not _is_small(x, weight):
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
    if not _is_small(x, weight):
        return swiglu(_library_linear(x, weight, weight_scale, bias), wanted)
    fused = None if is_per_token(wanted) else wanted  # no program sees a token's whole row
    out = small.small_matmul(x, weight, weight_scale, bias, swiglu=True, wanted=fused)
    return quantize(out, wanted)
