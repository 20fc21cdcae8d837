"""How 4-bit weights are laid out for the tensor cores.

A tile is 16 rows by 64 columns, in 128 consecutive words: 8 pairs of rows (r and r + 8), each with
4 blocks of 16 columns, each in 4 words. Word t of a block holds columns 2t, 2t + 1, 2t + 8 and
2t + 9 of both rows, which is what one thread gives to one tensor-core instruction. Even columns
are in the word's low half and odd ones in its high half, so one operation decodes two weights.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenmill.kernels.fp4 import BLOCK, pad_to_tiles, without_negative_scales
from tokenmill.kernels.launch import cdiv

ROWS, COLUMNS = 16, 64
_ROWS_AT_ONCE = 2048  # bounds the temporaries of packing

# For the four codes in half a word, the places of their bits, highest first. An E2M1 code lands on
# a float's sign, two lowest exponent bits and highest mantissa bit in the fewest operations.
_INT4_PLACES = ((3, 2, 1, 0), (7, 6, 5, 4), (11, 10, 9, 8), (15, 14, 13, 12))
_BFLOAT16_PLACES = ((15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 13, 11, 10))
_FLOAT16_PLACES = ((15, 11, 10, 9), (12, 8, 7, 6), (14, 5, 4, 3), (13, 2, 1, 0))
# NVFP4 weights decode this much too small, so that float16 holds every one of them exactly.
_FP4_SHORTFALL = 2.0**7


@dataclass(frozen=True)
class TiledWeight:
    """In a stack of experts, every tensor has the slots as a further, first axis."""

    shape: tuple[int, int]
    words: Tensor  # int32 [row tiles, column tiles, 128]
    # A pair of rows shares an integer. NVFP4: two bytes, [row tiles, column tiles, 8, 4].
    # INT4: two floats of the model's dtype, [row tiles, groups, 8].
    scales: Tensor
    zeros: Tensor | None = None  # INT4: two 16-bit floats, [row tiles, groups, 8]
    row_scales: Tensor | None = None  # NVFP4: float32 [outputs]
    group: int = 0  # INT4: the columns under one scale

    @property
    def format(self) -> str:
        return "int4" if self.group else "nvfp4"

    def arguments(self) -> dict[str, Any]:
        """What every kernel takes to find the weight."""
        return {
            "words_ptr": self.words,
            "scales_ptr": self.scales,
            "zeros_ptr": self.zeros,
            "row_scales_ptr": self.row_scales,
            "OUTPUTS": self.shape[0],
            "INPUTS": self.shape[1],
            "GROUP": self.group,
        }


def tile_nvfp4(
    codes: Tensor, block_scales: Tensor, row_scales: Tensor, dtype: torch.dtype
) -> TiledWeight:
    """From the tensors of `decode_fp4`, for a model of `dtype`."""
    # As E5M3 every scale is a normal number, but none is negative or zero: the codes say that.
    codes, block_scales = without_negative_scales(codes, block_scales)
    sizes = (block_scales.half().mul_(2.0**7).view(torch.int16) >> 7).to(torch.uint8)
    codes.unflatten(1, (-1, BLOCK // 2)).mul_(sizes[..., None] > 0)
    places = _BFLOAT16_PLACES if dtype == torch.bfloat16 else _FLOAT16_PLACES
    scales = pad_to_tiles(sizes, ROWS, COLUMNS // BLOCK)
    scales = scales.view(cdiv(len(codes), ROWS), 2, 8, -1, COLUMNS // BLOCK)
    return TiledWeight(
        shape=(len(codes), 2 * codes.shape[1]),
        words=_tile_codes(codes, places),
        scales=scales.permute(0, 3, 2, 4, 1).contiguous().view(torch.int16)[..., 0],
        row_scales=row_scales * _FP4_SHORTFALL,
    )


def tile_int4(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, group: int, dtype: torch.dtype
) -> TiledWeight:
    """From two codes to a byte, and [outputs, groups] scales and zero points."""
    outputs, inputs = len(codes), 2 * codes.shape[1]
    if scales.shape[1] == 1:
        group = cdiv(inputs, COLUMNS) * COLUMNS
    assert group % BLOCK == 0
    if zeros is not None:  # raised by as much as the codes are when they decode
        raised = zeros.bfloat16() + 128 if dtype == torch.bfloat16 else zeros.half() + 1024
        zeros = _pair_rows(raised)
    return TiledWeight(
        shape=(outputs, inputs),
        words=_tile_codes(codes, _INT4_PLACES),
        scales=_pair_rows(scales.to(dtype)),
        zeros=zeros,
        group=group,
    )


def _pair_rows(matrix: Tensor) -> Tensor:
    pairs = pad_to_tiles(matrix, ROWS, 1).view(-1, 2, 8, matrix.shape[1])
    pairs = pairs.permute(0, 3, 2, 1).contiguous()
    return pairs.view(torch.int32 if matrix.itemsize == 2 else torch.int64)[..., 0]


def _tile_codes(codes: Tensor, places: tuple[tuple[int, ...], ...]) -> Tensor:
    size = cdiv(len(codes), ROWS), cdiv(2 * codes.shape[1], COLUMNS)
    words = torch.zeros(*size, 128, dtype=torch.int32, device=codes.device)
    spread = _spread_bytes(places, codes.device)
    for rows, tiles in zip(
        codes.split(_ROWS_AT_ONCE), words.split(_ROWS_AT_ONCE // ROWS), strict=True
    ):
        # [row tile, r or r + 8, r, column tile, block, 2t or 2t + 8, t]
        pairs = pad_to_tiles(rows, ROWS, COLUMNS // 2).view(len(tiles), 2, 8, -1, 4, 2, 4)
        pairs = pairs.permute(5, 1, 0, 3, 2, 4, 6).reshape(4, *tiles.shape)
        for place in range(4):
            tiles |= spread[place][pairs[place].int()]
    return words


@functools.cache
def _spread_bytes(places: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """int32 [4, 256]: the bits that each byte of two codes sets in a word."""
    halves = torch.tensor(
        [
            [sum((code >> 3 - bit & 1) << at for bit, at in enumerate(bits)) for code in range(16)]
            for bits in places
        ]
    )
    return (halves[:, :, None] << 16 | halves[:, None, :]).flatten(1).int().to(device)
