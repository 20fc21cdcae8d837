"""A router's logits. They stay in float32, where near ties between experts are rarer."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    release_next,
    tl,
    uses_triton,
)

_MAX_SPLITS = 8


def router_logits_reference(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.float(), weight.float())[None]


@kernel()
def _load_tile(ptr: Pointer, row: Block, rows: Block, column: Block, WIDTH: tl.constexpr) -> Block:
    inside = (row < rows)[:, None] & (column < WIDTH)[None, :]
    return tl.load(ptr + row[:, None] * WIDTH + column[None, :], mask=inside, other=0.0)


@kernel("tokens")
def _router_logits_kernel(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    out_ptr: Pointer,
    tokens: int,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    expert = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    column = tl.program_id(2) * SPAN + tl.arange(0, BLOCK_K)
    # The first weights travel while the kernel before still runs.
    weight = _load_tile(weight_ptr, expert, EXPERTS, column, INPUTS)
    await_inputs(CHAINED)
    release_next(CHAINED)
    x = _load_tile(x_ptr, token, tokens, column, INPUTS)
    total = tl.dot(x, weight.T, input_precision="ieee")
    for start in range(BLOCK_K, SPAN, BLOCK_K):
        x = _load_tile(x_ptr, token, tokens, column + start, INPUTS)
        weight = _load_tile(weight_ptr, expert, EXPERTS, column + start, INPUTS)
        total = tl.dot(x, weight.T, total, input_precision="ieee")
    offsets = (tl.program_id(2) * tokens + token[:, None]) * EXPERTS + expert[None, :]
    tl.store(out_ptr + offsets, total, mask=(token < tokens)[:, None] & (expert < EXPERTS)[None, :])


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """[tokens, inputs] x [experts, inputs] -> float32 [splits, tokens, experts], to be summed.

    A router is so narrow that only splitting its columns gives few tokens enough programs.
    """
    if not uses_triton(x):
        return router_logits_reference(x, weight)
    assert x.is_contiguous() and weight.is_contiguous()
    tokens, (experts, inputs) = len(x), weight.shape
    if tokens <= 256:
        block_tokens, block_experts, row_bytes, splits = 16, 16, 512, _MAX_SPLITS
    else:
        block_tokens, block_experts, row_bytes, splits = 64, 64 if experts > 16 else 16, 128, 2
    depth = row_bytes // x.itemsize
    span = cdiv(inputs, splits * depth) * depth
    out = x.new_empty(cdiv(inputs, span), tokens, experts, dtype=torch.float32)
    launch(
        _router_logits_kernel,
        (cdiv(tokens, block_tokens), cdiv(experts, block_experts), len(out)),
        x,
        weight,
        out,
        tokens,
        EXPERTS=experts,
        INPUTS=inputs,
        SPAN=span,
        BLOCK_M=block_tokens,
        BLOCK_N=block_experts,
        BLOCK_K=depth,
        num_stages=5,
    )
    return out
