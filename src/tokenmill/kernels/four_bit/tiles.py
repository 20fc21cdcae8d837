"""How 4-bit weights are laid out for the tensor cores, and how a kernel decodes them.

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
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.fp4 import BLOCK
from tokenmill.kernels.launch import INTERPRETED, Block, cdiv, kernel, tl

ROWS, COLUMNS = 16, 64
_ROWS_AT_ONCE = 2048  # bounds the temporaries of packing

# For the four codes in half a word, the places of their bits, highest first. An E2M1 code lands on
# a float's sign, two lowest exponent bits and highest mantissa bit in the fewest operations.
_INT4_PLACES = ((3, 2, 1, 0), (7, 6, 5, 4), (11, 10, 9, 8), (15, 14, 13, 12))
_BFLOAT16_PLACES = ((15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 13, 11, 10))
_FLOAT16_PLACES = ((15, 11, 10, 9), (12, 8, 7, 6), (14, 5, 4, 3), (13, 2, 1, 0))
_FP4_SHORTFALL = 2.0**7  # decoded E2M1 weights are this much too small, which float16 holds exactly


@dataclass(frozen=True)
class TiledWeight:
    shape: tuple[int, int]
    words: Tensor  # int32 [row tiles, column tiles, 128]
    # A pair of rows shares an integer. NVFP4: two bytes, [row tiles, column tiles, 8, 4].
    # INT4: two floats of the model's dtype, [row tiles, groups, 8].
    scales: Tensor
    zeros: Tensor | None = None  # INT4: two 16-bit floats, [row tiles, groups, 8]
    row_scales: Tensor | None = None  # NVFP4: float32 [outputs]
    group: int = 0  # INT4: the columns under one scale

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
    sizes = (block_scales.half().abs_().mul_(2.0**7).view(torch.int16) >> 7).to(torch.uint8)
    signs = (block_scales.view(torch.uint8) >> 7) * 0x88
    blocks = codes.unflatten(1, (-1, BLOCK // 2)) ^ signs[..., None]
    codes = blocks.mul_(sizes[..., None] > 0).flatten(1)
    places = _BFLOAT16_PLACES if dtype == torch.bfloat16 else _FLOAT16_PLACES
    scales = _pad(sizes, COLUMNS // BLOCK).view(cdiv(len(codes), ROWS), 2, 8, -1, COLUMNS // BLOCK)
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
    if zeros is not None:
        zeros = _pair_rows(
            zeros.bfloat16() + 128 if dtype == torch.bfloat16 else zeros.half() + 1024
        )
    return TiledWeight(
        shape=(outputs, inputs),
        words=_tile_codes(codes, _INT4_PLACES),
        scales=_pair_rows(scales.to(dtype)),
        zeros=zeros,
        group=group,
    )


def _pad(matrix: Tensor, columns: int) -> Tensor:
    padding = (0, -matrix.shape[1] % columns, 0, -len(matrix) % ROWS)
    return F.pad(matrix, padding) if any(padding) else matrix.contiguous()


def _pair_rows(matrix: Tensor) -> Tensor:
    pairs = _pad(matrix, 1).view(-1, 2, 8, matrix.shape[1]).permute(0, 3, 2, 1).contiguous()
    return pairs.view(torch.int32 if matrix.itemsize == 2 else torch.int64)[..., 0]


def _tile_codes(codes: Tensor, places: tuple[tuple[int, ...], ...]) -> Tensor:
    size = cdiv(len(codes), ROWS), cdiv(2 * codes.shape[1], COLUMNS)
    words = torch.zeros(*size, 128, dtype=torch.int32, device=codes.device)
    spread = _spread_bytes(places, codes.device)
    for rows, tiles in zip(
        codes.split(_ROWS_AT_ONCE), words.split(_ROWS_AT_ONCE // ROWS), strict=True
    ):
        # [row tile, r or r + 8, r, column tile, block, 2t or 2t + 8, t]
        pairs = _pad(rows, COLUMNS // 2).view(len(tiles), 2, 8, -1, 4, 2, 4)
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


@kernel()
def load_tiles(
    weight: Block,
    row_tiles: Block,
    column_tiles: Block,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    MASKED: tl.constexpr,
    BY_LANE: tl.constexpr,
) -> Block:
    """Tiles [n], still packed. If MASKED, those past the last column decode to zero.

    BY_LANE has each thread load the scales of the very words that it loads.
    """
    words_ptr, scales_ptr, zeros_ptr = weight
    WIDTH: tl.constexpr = (INPUTS + 63) // 64
    rows, columns = row_tiles.to(tl.int64)[:, None], column_tiles[:, None]
    inside = columns < WIDTH if MASKED else tl.full(columns.shape, True, tl.int1)
    words_ptrs = words_ptr + (rows * WIDTH + columns) * 128 + tl.arange(0, 128)[None, :]
    words = tl.load(words_ptrs, mask=inside, other=0, eviction_policy="evict_first")

    block = tl.arange(0, 32)[None, :]
    if GROUP == 0:
        offsets = (rows * WIDTH + columns) * 32 + block
    else:
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        if GROUP % 64 == 0:
            group = columns // (GROUP // 64)
        else:
            group = tl.minimum((columns * 4 + block % 4) // (GROUP // 16), GROUPS - 1)
        if GROUP % 64 == 0 and not BY_LANE:
            offsets = (rows * GROUPS + group) * 8 + tl.arange(0, 8)[None, :]
        else:
            offsets = (rows * GROUPS + group) * 8 + block // 4
    if BY_LANE:  # flat, they go to consecutive threads
        inside = inside.broadcast_to(offsets.shape).reshape(offsets.numel)
        offsets = tl.max_contiguous(offsets.reshape(offsets.numel), 1)
    scales = tl.load(scales_ptr + offsets, mask=inside, other=0)
    packed: Block = (words, scales)
    if zeros_ptr is not None:
        packed += (tl.load(zeros_ptr + offsets, mask=inside, other=0),)
    return packed


@kernel()
def decode_tiles(packed: Block, dtype: tl.constexpr, IS_INT4: tl.constexpr) -> Block:
    """-> [n, 16, 64] in `dtype`. NVFP4 comes out exact, and still lacks its row's scale."""
    words, scales = packed[0], packed[1]
    COUNT: tl.constexpr = words.shape[0]
    IS_BF16: tl.constexpr = dtype == tl.bfloat16
    half: tl.constexpr = tl.bfloat16 if IS_BF16 else tl.float16
    words = words.to(tl.uint32, bitcast=True).reshape(COUNT, 8, 4, 4)
    scales = scales.reshape(COUNT, 8, scales.numel // (8 * COUNT), 1)
    if IS_INT4:
        a, b, c, d = words, words >> 4, words >> 8, words >> 12
        scale = _halves(scales, dtype)
        if len(packed) == 3:
            zero = _halves(packed[2].reshape(scales.shape), half)
        else:
            middle = tl.full(scales.shape, 128 + 8 if IS_BF16 else 1024 + 8, half)
            zero = middle, middle
    else:
        zero = (None, None)
        if IS_BF16:
            a, b, c = words & 0x81C081C0, words << 3 & 0x81C081C0, words << 6 & 0x81C081C0
            d = words << 1 & 0x80008000 | words >> 5 & 0x01000100 | words >> 4 & 0x00C000C0
            low, high = scales << 4 & 0x0FF0 | 0x7000, scales >> 4 & 0x0FF0 | 0x7000
        else:
            a, b = words & 0x8E008E00, words << 3 & 0x8E008E00
            c = words << 1 & 0x80008000 | words << 6 & 0x0E000E00
            d = words << 2 & 0x80008000 | words << 9 & 0x0E000E00
            low, high = scales << 7 & 0x7F80, scales >> 1 & 0x7F80
        scale = low.to(half, bitcast=True), high.to(half, bitcast=True)

    upper = tl.join(
        _scale_pair(a, zero[0], scale[0], half), _scale_pair(c, zero[0], scale[0], half)
    )
    lower = tl.join(
        _scale_pair(b, zero[1], scale[1], half), _scale_pair(d, zero[1], scale[1], half)
    )
    # [tile, r, block, t, even or odd, 2t or 2t + 8, r or r + 8]
    return tl.join(upper, lower).permute(0, 6, 1, 2, 5, 3, 4).reshape(COUNT, 16, 64).to(dtype)


@kernel()
def _halves(word: Block, dtype: tl.constexpr) -> Block:
    bits: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int16
    high = word >> bits.primitive_bitwidth
    return word.to(bits).to(dtype, bitcast=True), high.to(bits).to(dtype, bitcast=True)


@kernel()
def _scale_pair(pair: Block, zero: Block, scale: Block, half: tl.constexpr) -> Block:
    """`(x - zero) * scale` for both 16-bit floats in each word -> [..., 2]."""
    if not INTERPRETED and scale.dtype == half:  # the compiler would take the halves apart
        if zero is not None:
            pair = tl.inline_asm_elementwise(
                "{.reg .b32 x, z, m; lop3.b32 x, $1, 0x000F000F, 0x43004300, 0xEA;"
                "mov.b32 z, {$2, $2}; mov.b32 m, 0xBF80BF80; fma.rn.bf16x2 $0, z, m, x;}"
                if half == tl.bfloat16
                else "{.reg .b32 x, z; lop3.b32 x, $1, 0x000F000F, 0x64006400, 0xEA;"
                "mov.b32 z, {$2, $2}; sub.f16x2 $0, x, z;}",
                "=r,r,h", [pair, zero], tl.uint32, is_pure=True, pack=1,
            )  # fmt: skip
        even, odd = tl.inline_asm_elementwise(
            "{.reg .b32 s, z; mov.b32 s, {$3, $3}; mov.b32 z, 0x80008000;"
            "fma.rn.bf16x2 s, $2, s, z; mov.b32 {$0, $1}, s;}"
            if half == tl.bfloat16
            else "{.reg .b32 s; mov.b32 s, {$3, $3}; mul.f16x2 s, $2, s; mov.b32 {$0, $1}, s;}",
            "=h,=h,r,h", [pair, scale], (scale.dtype, scale.dtype), is_pure=True, pack=1,
        )  # fmt: skip
        return tl.join(even, odd)
    if zero is not None:
        pair = pair & 0x000F000F | (0x43004300 if half == tl.bfloat16 else 0x64006400)
    values = tl.join(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(half, bitcast=True)
    if zero is not None:
        values -= tl.expand_dims(zero, -1)
    return values * tl.expand_dims(scale, -1)
