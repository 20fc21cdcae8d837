"""Reading a slice of contexts out of the paged cache, in the model's dtype."""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.e4m3 import kernel_view, widen
from tokenmill.kernels.latent.parts import read_cache
from tokenmill.kernels.latent.slices import Slice
from tokenmill.kernels.launch import (
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces

KEYS_PER_PROGRAM = 16


def gather_slice_reference(
    kv: PagedKV, places: TokenPlaces, current: Slice, latents: Tensor, keys: Tensor
) -> None:
    for token, first, count, offset in current.pieces.tolist():
        rows = slice(offset, offset + count)
        latents[rows], keys[rows] = read_cache(kv, int(places.rows[token]), first, first + count)


@kernel("table_stride")
def _gather_latents_kernel(
    latents_out_ptr: Pointer,
    keys_out_ptr: Pointer,
    pieces_ptr: Pointer,
    rows_ptr: Pointer,
    page_table_ptr: Pointer,
    latents_ptr: Pointer,
    keys_ptr: Pointer,
    key_scales_ptr: Pointer,
    table_stride: int,
    latent_scale: float,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    piece_ptr = pieces_ptr + 4 * tl.program_id(1)
    steps = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    positions, live = tl.load(piece_ptr + 1) + steps, steps < tl.load(piece_ptr + 2)
    targets = tl.load(piece_ptr + 3).to(tl.int64) + steps
    # The step's layout was fixed before the first layer, so it needs no wait.
    pages_ptr = page_table_ptr + tl.load(rows_ptr + tl.load(piece_ptr)).to(tl.int64) * table_stride
    pages = tl.load(pages_ptr + positions // PAGE_SIZE, mask=live, other=0).to(tl.int64)
    slots = pages * PAGE_SIZE + positions % PAGE_SIZE
    await_inputs(CHAINED)
    release_next(CHAINED)

    dims, rope_dims = tl.arange(0, BLOCK_RANK)[None, :], tl.arange(0, BLOCK_ROPE)[None, :]
    inside, inside_rope = live & (dims < RANK), live & (rope_dims < ROPE)
    latents = tl.load(latents_ptr + slots * RANK + dims, mask=inside, other=0.0)
    keys = tl.load(keys_ptr + slots * ROPE + rope_dims, mask=inside_rope, other=0.0)
    if key_scales_ptr is not None:
        latents = widen(latents, tl.float32) * latent_scale
        keys = widen(keys, tl.float32) * tl.load(key_scales_ptr + slots, mask=live, other=0.0)
    tl.store(latents_out_ptr + targets * RANK + dims, latents, mask=inside)
    tl.store(keys_out_ptr + targets * ROPE + rope_dims, keys, mask=inside_rope)


def gather_slice(
    kv: PagedKV, places: TokenPlaces, current: Slice, latents: Tensor, keys: Tensor
) -> None:
    """Fill `latents` [keys, rank] and the rotated `keys` [keys, rope]."""
    if not uses_triton(latents):
        gather_slice_reference(kv, places, current, latents, keys)
        return
    rank, rope = latents.shape[1], keys.shape[1]
    launch(
        _gather_latents_kernel,
        (max(1, cdiv(current.longest_piece, KEYS_PER_PROGRAM)), len(current.pieces)),
        latents,
        keys,
        current.pieces,
        places.rows,
        kv.page_table,
        kernel_view(kv.values),
        kernel_view(kv.keys),
        kv.key_token_scales,
        kv.page_table.stride(0),
        kv.value_scale,
        RANK=rank,
        ROPE=rope,
        PAGE_SIZE=kv.page_size,
        BLOCK_N=KEYS_PER_PROGRAM,
        BLOCK_RANK=next_power_of_2(rank),
        BLOCK_ROPE=next_power_of_2(rope),
    )
