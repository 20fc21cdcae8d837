"""Decoding a whole 4-bit weight into scratch memory, for cuBLAS."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.kernels.four_bit.decode import decode_tiles, load_tiles
from tokenmill.kernels.four_bit.tiles import TiledWeight
from tokenmill.kernels.launch import Pointer, await_inputs, cdiv, kernel, launch, release_next, tl

_TILES = 4  # one for each warp


@kernel()
def _four_bit_decode_kernel(
    out_ptr: Pointer,
    words_ptr: Pointer,
    scales_ptr: Pointer,
    zeros_ptr: Pointer,
    row_scales_ptr: Pointer,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TILES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (INPUTS + 64 * TILES - 1) // (64 * TILES)
    row_tile, first = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * TILES
    weight, index = (words_ptr, scales_ptr, zeros_ptr), tl.arange(0, TILES)
    packed = load_tiles(weight, row_tile + 0 * index, first + index, INPUTS, GROUP, True, True)
    weights = decode_tiles(packed, out_ptr.dtype.element_ty, GROUP > 0)
    weights = weights.permute(1, 0, 2).reshape(16, 64 * TILES)
    rows = row_tile.to(tl.int64) * 16 + tl.arange(0, 16)[:, None]
    if row_scales_ptr is not None:  # in float32, before the weights are rounded
        weights = weights * tl.load(row_scales_ptr + rows, mask=rows < OUTPUTS)
    columns = first * 64 + tl.arange(0, 64 * TILES)[None, :]
    await_inputs(CHAINED)
    release_next(CHAINED)
    tl.store(out_ptr + rows * INPUTS + columns, weights, mask=(rows < OUTPUTS) & (columns < INPUTS))


def decode_weight(weight: TiledWeight, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs] in the dtype that the weight was tiled for."""
    out = torch.empty(weight.shape, dtype=dtype, device=weight.words.device)
    down, across, _ = weight.words.shape
    launch(
        _four_bit_decode_kernel,
        (down * cdiv(across, _TILES),),
        out,
        **weight.arguments(),
        TILES=_TILES,
    )
    return out
