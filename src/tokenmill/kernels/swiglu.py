"""SwiGLU and quantization in one pass."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.fp8 import (
    Activation,
    Fp8Input,
    empty_activation,
    quantize_reference,
    split_for,
    store_row,
)
from tokenmill.kernels.launch import (
    INTERPRETED,
    Block,
    Pointer,
    await_inputs,
    kernel,
    launch,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.rows import row_place


def swiglu_reference(gate_up: Tensor, wanted: Fp8Input | None = None) -> Activation:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return quantize_reference(F.silu(gate).mul_(up), wanted, gate_up.dtype)


@kernel()
def gated(gate: Block, up: Block) -> Block:
    product, denominator = gate * up, 1.0 + tl.exp2(gate * -1.4426950408889634)  # log2(e)
    if INTERPRETED:
        return product / denominator
    # As exact as Triton's own division, less its care for subnormals, which slows an epilogue.
    return tl.inline_asm_elementwise(
        "div.approx.ftz.f32 $0, $1, $2;", "=f,f,f", [product, denominator], tl.float32, True, 1
    )


@kernel()
def _swiglu_kernel(
    gate_up_ptr: Pointer,
    out_ptr: Pointer,
    scale_ptr: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token, cols = row_place(WIDTH, BLOCK)
    inside = cols < WIDTH
    gate_ptrs = gate_up_ptr + token * (2 * WIDTH) + cols
    await_inputs(CHAINED)
    release_next(CHAINED)
    gate = tl.load(gate_ptrs, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_ptrs + WIDTH, mask=inside, other=0.0).to(tl.float32)
    store_row(out_ptr, scale_ptr, gated(gate, up), WIDTH, SPAN)


def swiglu(gate_up: Tensor, wanted: Fp8Input | None = None) -> Activation:
    """[tokens, 2 * width], gate first -> silu(gate) * up, [tokens, width]."""
    if not uses_triton(gate_up):
        return swiglu_reference(gate_up, wanted)
    assert gate_up.is_contiguous()
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    result, out, scale = empty_activation(tokens, width, wanted, gate_up.dtype, gate_up.device)
    split = split_for(width, wanted)
    launch(_swiglu_kernel, split.grid(tokens), gate_up, out, scale, **split.arguments)
    return result
