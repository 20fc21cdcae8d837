"""Linear layers, plain or FP8: which kernel or library multiplies, for a card and a batch."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from enum import Enum

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels import small_matmul as small
from tokenmill.kernels.fp8 import (
    Activation,
    Fp8Input,
    Fp8Tensor,
    group_within,
    if_fixed,
    quantize,
    values_of,
)
from tokenmill.kernels.fp8_matmul import cuda_cores, few_tokens, many_tokens
from tokenmill.kernels.fp8_matmul.scales import (
    SHORTEST_RUN,
    WeightScales,
    decode_weight,
    decode_weight_reference,
)
from tokenmill.kernels.gluon import runs_hopper_gluon
from tokenmill.kernels.gluon_tiles import COPY_UNIT
from tokenmill.kernels.hopper_matmul import streamed
from tokenmill.kernels.hopper_matmul.tiled import tiled_swiglu
from tokenmill.kernels.launch import hardware, uses_triton
from tokenmill.kernels.swiglu import swiglu


class Route(Enum):
    """The values are the log's words."""

    REFERENCE = "PyTorch"
    CUDA_CORES = "Triton on CUDA cores"
    SMALL = "Triton"
    SMALL_BLOCKS = "Triton with block scales"
    TILED_BLOCKS = "tiled Triton with block scales"
    STREAMED = "streamed Gluon"
    TILED = "tiled Gluon"
    LIBRARY = "cuBLASLt"
    LIBRARY_BLOCKS = "cuBLASLt with block scales"
    SCRATCH = "cuBLAS on a decoded copy"


# The kernels that have SwiGLU and quantization in their epilogue, by the scales that they take.
_BY_ROWS = {Route.SMALL: small.small_matmul, Route.TILED: tiled_swiglu}
_BY_BLOCKS: dict[Route, Callable[..., Activation]] = {
    Route.CUDA_CORES: cuda_cores.cuda_core_matmul,
    Route.SMALL_BLOCKS: few_tokens.few_token_matmul,
    Route.STREAMED: streamed.streamed_matmul,
}
_WITH_EPILOGUE = (*_BY_ROWS, *_BY_BLOCKS)


def choose_route(
    tokens: int,
    weight: Tensor,
    scales: WeightScales | None,
    input_format: Fp8Input | None,
    dtype: torch.dtype,
    *,
    gate: bool = False,
) -> Route:
    """It changes only just above a power of two of tokens, as warm-up runs no other sizes."""
    if not uses_triton(weight):
        return Route.REFERENCE
    group = group_within(input_format, weight.shape[1])
    run = scales and scales.run_length(group)
    if tokens and (input_format or scales is None) and _suits_hopper(weight, dtype):
        if tokens <= streamed.max_tokens(weight, scales, group):
            return Route.STREAMED
        if gate and not run and len(weight) // 2 % COPY_UNIT == 0:
            return Route.TILED
    is_few = tokens <= small.max_tokens(weight)
    if scales is None:
        return Route.SMALL if is_few else Route.REFERENCE
    if run and run < SHORTEST_RUN:
        return Route.SCRATCH
    if run and input_format and tokens > few_tokens.MAX_FP8_TOKENS:
        has_blocks = many_tokens.library_has_blocks(weight, scales, group, dtype)
        is_faster = tokens > many_tokens.MAX_TOKENS_BEFORE_LIBRARY
        return Route.LIBRARY_BLOCKS if has_blocks and is_faster else Route.TILED_BLOCKS
    if is_few:
        suits_cuda_cores = input_format and tokens <= cuda_cores.MAX_TOKENS
        if suits_cuda_cores and hardware(weight.device).capability in cuda_cores.CAPABILITIES:
            return Route.CUDA_CORES
        return Route.SMALL_BLOCKS if run else Route.SMALL
    if input_format is None:
        return Route.SCRATCH
    return Route.LIBRARY if weight.is_cuda and dtype != torch.float32 else Route.SCRATCH


def _suits_hopper(weight: Tensor, dtype: torch.dtype) -> bool:
    if dtype.itemsize != 2 or not runs_hopper_gluon(hardware(weight.device)):
        return False
    return (weight.data_ptr() | weight.shape[1] * weight.itemsize) % COPY_UNIT == 0


def linear_reference(
    x: Activation, weight: Tensor, scales: WeightScales | None = None, bias: Tensor | None = None
) -> Tensor:
    if scales is not None:
        decoded = decode_weight_reference(weight, scales)
        return F.linear(x.float(), decoded, None if bias is None else bias.float()).to(x.dtype)
    assert isinstance(x, Tensor)
    if weight.is_mkldnn:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return out
    return F.linear(x, weight, bias)


def pack_weight(weight: Tensor) -> Tensor:
    """The same weight in the layout that `linear` reads fastest, which may be an opaque one."""
    has_onednn = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
    if uses_triton(weight) or weight.is_cuda or not has_onednn:
        return weight
    # oneDNN and torch's wrapper each keep 1,024 compiled shapes, and every number of tokens is one.
    # So many take hundreds of megabytes, and the heap keeps growing as they are replaced.
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "64")
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16):
        # Otherwise every call repacks the weight: twice the time, for a few tokens.
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return weight


def linear(
    x: Activation, weight: Tensor, scales: WeightScales | None = None, bias: Tensor | None = None
) -> Tensor:
    """[tokens, inputs] x [outputs, inputs] -> [tokens, outputs]. FP8 weights come with scales."""
    route = _route_for(x, weight, scales, gate=False)
    if route not in _WITH_EPILOGUE:
        return _plain_linear(route, x, weight, scales, bias)
    out = _fused_linear(route, x, weight, scales, bias, gate=False, wanted=None)
    assert isinstance(out, Tensor)
    return out


def linear_swiglu(
    x: Activation,
    weight: Tensor,
    scales: WeightScales | None = None,
    bias: Tensor | None = None,
    wanted: Fp8Input | None = None,
) -> Activation:
    """`swiglu(linear(x))`, the gate's rows first."""
    route = _route_for(x, weight, scales, gate=True)
    if route not in _WITH_EPILOGUE:
        return swiglu(_plain_linear(route, x, weight, scales, bias), wanted)
    fused = if_fixed(wanted)
    return quantize(_fused_linear(route, x, weight, scales, bias, gate=True, wanted=fused), wanted)


def _route_for(x: Activation, weight: Tensor, scales: WeightScales | None, *, gate: bool) -> Route:
    input_format = x.format if isinstance(x, Fp8Tensor) else None
    return choose_route(len(values_of(x)), weight, scales, input_format, x.dtype, gate=gate)


def _fused_linear(
    route: Route,
    x: Activation,
    weight: Tensor,
    scales: WeightScales | None,
    bias: Tensor | None,
    *,
    gate: bool,
    wanted: Fp8Input | None,
) -> Activation:
    if route in _BY_ROWS:
        row_scales = None if scales is None else scales.by_row(len(weight))
        return _BY_ROWS[route](x, weight, row_scales, bias, swiglu=gate, wanted=wanted)
    return _BY_BLOCKS[route](x, weight, scales, bias, swiglu=gate, wanted=wanted)


def _plain_linear(
    route: Route, x: Activation, weight: Tensor, scales: WeightScales | None, bias: Tensor | None
) -> Tensor:
    if scales is None or route is Route.REFERENCE:
        return linear_reference(x, weight, scales, bias)
    if route is Route.SCRATCH:
        plain = x if isinstance(x, Tensor) else x.float().to(x.dtype)
        return F.linear(plain, decode_weight(weight, scales, x.dtype), bias)
    assert isinstance(x, Fp8Tensor)
    if route is Route.LIBRARY:
        return _library_linear(x, weight, scales.by_row(len(weight))[:, 0], bias)
    matmul = many_tokens.tiled_matmul if route is Route.TILED_BLOCKS else many_tokens.library_matmul
    return matmul(x, weight, scales, bias)


def _library_linear(
    x: Fp8Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None
) -> Tensor:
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
