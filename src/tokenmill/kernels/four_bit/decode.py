"""Loading and decoding the tiles of `tiles.py`, inside a kernel."""

from __future__ import annotations

from tokenmill.kernels.launch import INTERPRETED, Block, kernel, tl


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
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    words = words.to(tl.uint32, bitcast=True).reshape(COUNT, 8, 4, 4)
    scales = scales.reshape(COUNT, 8, scales.numel // (8 * COUNT), 1)
    if IS_INT4:
        pairs, scale = (words, words >> 4, words >> 8, words >> 12), _halves(scales, dtype)
        if len(packed) == 3:
            zero = _halves(packed[2].reshape(scales.shape), half)
        else:
            middle = tl.full(scales.shape, 128 + 8 if half == tl.bfloat16 else 1024 + 8, half)
            zero = middle, middle
    else:
        pairs, scale, zero = _e2m1_pairs(words, half), _e5m3_halves(scales, half), (None, None)

    upper = tl.join(
        _scale_pair(pairs[0], zero[0], scale[0], half),
        _scale_pair(pairs[2], zero[0], scale[0], half),
    )
    lower = tl.join(
        _scale_pair(pairs[1], zero[1], scale[1], half),
        _scale_pair(pairs[3], zero[1], scale[1], half),
    )
    # [tile, r, block, t, even or odd, 2t or 2t + 8, r or r + 8]
    return tl.join(upper, lower).permute(0, 6, 1, 2, 5, 3, 4).reshape(COUNT, 16, 64).to(dtype)


@kernel()
def _e2m1_pairs(words: Block, half: tl.constexpr) -> Block:
    """Four words of two floats each: the codes' values times 2**-126, or in float16 2**-14."""
    if half == tl.bfloat16:
        a, b, c = words & 0x81C081C0, words << 3 & 0x81C081C0, words << 6 & 0x81C081C0
        d = words << 1 & 0x80008000 | words >> 5 & 0x01000100 | words >> 4 & 0x00C000C0
    else:
        a, b = words & 0x8E008E00, words << 3 & 0x8E008E00
        c = words << 1 & 0x80008000 | words << 6 & 0x0E000E00
        d = words << 2 & 0x80008000 | words << 9 & 0x0E000E00
    return a, b, c, d


@kernel()
def _e5m3_halves(scales: Block, half: tl.constexpr) -> Block:
    """The block scales of both rows times 2**119, or in float16 2**7."""
    if half == tl.bfloat16:
        low, high = scales << 4 & 0x0FF0 | 0x7000, scales >> 4 & 0x0FF0 | 0x7000
    else:
        low, high = scales << 7 & 0x7F80, scales >> 1 & 0x7F80
    return low.to(half, bitcast=True), high.to(half, bitcast=True)


@kernel()
def _halves(word: Block, dtype: tl.constexpr) -> Block:
    bits: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int16
    high = word >> bits.primitive_bitwidth
    return word.to(bits).to(dtype, bitcast=True), high.to(bits).to(dtype, bitcast=True)


@kernel()
def _scale_pair(pair: Block, zero: Block, scale: Block, half: tl.constexpr) -> Block:
    """`(x - zero) * scale` for both 16-bit floats in each word -> [..., 2].

    With a zero point, x is each half's lowest nibble, made the float 128 + x, or 1024 + x.
    """
    if not INTERPRETED and scale.dtype == half:  # both halves in one instruction
        # Ampere has only fma for pairs of bfloat16.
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
