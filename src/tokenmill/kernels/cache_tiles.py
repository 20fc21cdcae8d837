"""Loading a tile of a paged cache's slots, for any attention."""

from __future__ import annotations

from tokenmill.kernels.e4m3 import widen, widen_pairs
from tokenmill.kernels.launch import Block, Pointer, kernel, tl


@kernel()
def load_slots(
    cache_ptr: Pointer, slots: Block, live: Block, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> Block:
    """[slots, BLOCK] as stored, with zeros past SIZE and in the slots that are not `live`."""
    dims = tl.arange(0, BLOCK)[None, :]
    inside = live[:, None] if BLOCK == SIZE else live[:, None] & (dims < SIZE)
    return tl.load(cache_ptr + slots[:, None] * SIZE + dims, mask=inside, other=0.0)


@kernel()
def load_pieces(
    cache_ptr: Pointer,
    slots: Block,
    live: Block,
    dtype: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRED: tl.constexpr,
) -> Block:
    """The same in `dtype`: whole, or as its even and its odd channels.

    A dot with the softmax's weights takes it transposed, which shared memory offers only for 16-bit
    elements. So FP8 codes that travel in pairs save a load for each.
    """
    if PAIRED:
        pairs_ptr = cache_ptr.to(tl.pointer_type(tl.int16))
        pairs = load_slots(pairs_ptr, slots, live, SIZE // 2, BLOCK // 2)
        pieces = widen_pairs(pairs, dtype, cache_ptr.dtype.element_ty != tl.uint8)
    else:
        pieces = (widen(load_slots(cache_ptr, slots, live, SIZE, BLOCK), dtype),)
    return pieces
