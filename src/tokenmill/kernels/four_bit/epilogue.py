"""From a tile of sums to a layer's output."""

from __future__ import annotations

from tokenmill.kernels.fp8 import load_scale, store_scaled
from tokenmill.kernels.launch import Block, Pointer, kernel, tl
from tokenmill.kernels.swiglu import gated


@kernel()
def own_row_tiles(
    part: Block, index: Block, COUNT: tl.constexpr, OUTPUTS: tl.constexpr, SWIGLU: tl.constexpr
) -> Block:
    """Those of the COUNT that make up `part` of a weight. Past the end they repeat the last."""
    tile = part * COUNT + index
    if SWIGLU:  # gate and up tiles alternate, so that one program holds both
        return tl.minimum(tile // 2, OUTPUTS // 32 - 1) + tile % 2 * (OUTPUTS // 32)
    return tl.minimum(tile, (OUTPUTS - 1) // 16)


@kernel()
def load_row_terms(
    part: Block,
    row_scales_ptr: Pointer,
    bias_ptr: Pointer,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SWIGLU: tl.constexpr,
) -> Block:
    """The factor and the bias of each of the part's rows."""
    index = tl.arange(0, 16 * COUNT)
    rows = own_row_tiles(part, index // 16, COUNT, OUTPUTS, SWIGLU) * 16 + index % 16
    factor, bias = tl.full(index.shape, 1.0, tl.float32), tl.zeros(index.shape, tl.float32)
    if row_scales_ptr is not None:
        factor = tl.load(row_scales_ptr + rows, mask=rows < OUTPUTS)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + rows, mask=rows < OUTPUTS).to(tl.float32)
    return factor, bias


@kernel()
def store_outputs(
    part: Block,
    total: Block,
    row_terms: Block,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    token: Block,
    tokens: Block,
    out_row: Block,
    OUTPUTS: tl.constexpr,
    SWIGLU: tl.constexpr,
) -> None:
    """`total` is [the part's rows, `token`]. Without `out_row`, each token has its own row."""
    factor, bias = row_terms
    out = total * factor[:, None] + bias[:, None]
    if SWIGLU:
        PAIRS: tl.constexpr = total.shape[0] // 32
        gate, up = out.reshape(PAIRS, 2, 16, total.shape[1]).permute(0, 2, 3, 1).split()
        out = gated(gate, up).reshape(16 * PAIRS, total.shape[1])
    width: tl.constexpr = OUTPUTS // 2 if SWIGLU else OUTPUTS
    cols = part * out.shape[0] + tl.arange(0, out.shape[0])
    inside = (cols < width)[:, None] & (token < tokens)[None, :]
    row = token if out_row is None else out_row
    store_scaled(
        out_ptr + row[None, :] * width + cols[:, None], out, inside, load_scale(out_scale_ptr)
    )
