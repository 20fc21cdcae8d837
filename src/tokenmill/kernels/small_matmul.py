"""A linear layer for few tokens, where reading the weights is the whole cost."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.e4m3 import kernel_view, widen
from tokenmill.kernels.epilogue import finish_tile, prepare_epilogue, weight_rows
from tokenmill.kernels.fp8 import FP8, Activation, Fp8Input, needs_widening, values_of
from tokenmill.kernels.launch import (
    Hardware,
    Pointer,
    await_inputs,
    cdiv,
    hardware,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
)
from tokenmill.kernels.products import add_decoded_product


def max_tokens(weight: Tensor) -> int:
    """Beyond this, cuBLASLt is faster."""
    return 128 if weight.dtype == FP8 else 32


@dataclass(frozen=True)
class Tiles:
    tokens: int
    outputs: int
    inputs: int
    stages: int


def choose_tiles(tokens: int, weight: Tensor, input_bytes: int, card: Hardware) -> Tiles:
    block_tokens = max(16, next_power_of_2(tokens))
    is_narrow, widens = cdiv(len(weight), 64) <= card.processors, weight.itemsize < input_bytes
    if is_narrow and widens and block_tokens == 16:
        outputs, row_bytes, stages = 32, 512, 5  # decoding is too much work for half the processors
    elif is_narrow:
        # A narrow layer leaves processors idle, so each busy one keeps many loads in flight.
        outputs, row_bytes, stages = (64, 512, 5) if block_tokens == 16 else (64, 256, 6)
    elif block_tokens <= 32:
        outputs, row_bytes, stages = 64, 256, 4
    else:
        outputs, row_bytes, stages = 128, 128, 4
    # Weights that must be widened first take room for one more tile.
    spare = outputs if widens else 0
    rows = outputs * weight.itemsize // input_bytes + block_tokens
    while (stages * rows + spare) * row_bytes > card.shared_memory:
        if stages > 4:
            stages -= 1
        else:
            row_bytes //= 2
    return Tiles(block_tokens, outputs, row_bytes // input_bytes, stages)


@kernel("tokens")
def _small_matmul_kernel(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    weight_scale_ptr: Pointer,
    x_scale_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    tokens: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PER_ROW: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    WIDEN: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.arange(0, BLOCK_M)
    is_token = token < tokens
    row = weight_rows(OUTPUTS, SWIGLU, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    weight_ptrs = weight_ptr + row.to(tl.int64)[:, None] * INPUTS + depth[None, :]
    x_ptrs = x_ptr + token[None, :] * INPUTS + depth[:, None]
    if weight_scale_ptr is not None:
        weight_scale = tl.load(weight_scale_ptr + row * PER_ROW)

    await_inputs(CHAINED)
    # The weights take the tensor cores' tall side, so tokens are padded to 16 rather than 64.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        if INPUTS % BLOCK_K == 0:
            weight = tl.load(weight_ptrs + start, eviction_policy="evict_first")
            x = tl.load(x_ptrs + start, mask=is_token[None, :], other=0.0)
        else:
            inside = depth < INPUTS - start
            weight = tl.load(weight_ptrs + start, mask=inside[None, :], other=0.0)
            x = tl.load(x_ptrs + start, mask=is_token[None, :] & inside[:, None], other=0.0)
        if WIDEN:
            x = x.to(tl.float16)
        if weight.dtype == x.dtype:
            total = tl.dot(weight, x, total, input_precision="ieee")
        else:
            total = add_decoded_product(total, widen(weight, x.dtype), x)
    release_next(CHAINED)  # any earlier, and waiting programs crowd out working ones

    out = tl.trans(total)
    if weight_scale_ptr is not None:
        out *= weight_scale[None, :]
    finish_tile(
        out, x_scale_ptr, bias_ptr, out_ptr, out_scale_ptr, tokens, OUTPUTS, PER_TOKEN, SWIGLU
    )


def small_matmul(
    x: Activation,
    weight: Tensor,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    swiglu: bool = False,
    wanted: Fp8Input | None = None,
) -> Activation:
    """Up to `max_tokens`, then SwiGLU and a fixed scale if asked. Scales are [outputs] or [1]."""
    values = values_of(x)
    tokens, (outputs, inputs) = len(values), weight.shape
    assert values.is_contiguous() and weight.is_contiguous() and tokens <= max_tokens(weight)
    result, epilogue = prepare_epilogue(x, outputs, bias, swiglu, wanted)
    tiles = choose_tiles(tokens, weight, values.itemsize, hardware(values.device))
    launch(
        _small_matmul_kernel,
        (cdiv(outputs, tiles.outputs),),
        values,
        kernel_view(weight, values.dtype),
        weight_scale,
        INPUTS=inputs,
        PER_ROW=int(weight_scale is not None and len(weight_scale) > 1),
        WIDEN=needs_widening(x),
        BLOCK_M=tiles.tokens,
        BLOCK_N=tiles.outputs,
        BLOCK_K=tiles.inputs,
        num_stages=tiles.stages,
        **epilogue,
    )
    return result
