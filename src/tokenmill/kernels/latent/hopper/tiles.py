"""Bringing tiles of 64 keys from the cache into shared memory."""

from __future__ import annotations

from tokenmill.kernels.gluon import gl, gluon_kernel, hopper
from tokenmill.kernels.gluon_tiles import columns
from tokenmill.kernels.launch import Block, Pointer, tl


@gluon_kernel()
def load_pages(pages_ptr: Pointer, positions: Block, stop: Block, PAGE_SIZE: tl.constexpr) -> Block:
    """-1 past `stop`."""
    return gl.load(pages_ptr + positions // PAGE_SIZE, mask=positions < stop, other=-1)


@gluon_kernel()
def slots_in(pages: Block, positions: Block, PAGE_SIZE: tl.constexpr) -> Block:
    """Negative where there is no page."""
    return pages.to(gl.int64) * PAGE_SIZE + positions % PAGE_SIZE


@gluon_kernel()
def fetch(latents: Block, keys: Block, cache: Block, slots: Block, COPIES: tl.constexpr) -> None:
    """Start copying a tile, with zeros where there is no slot."""
    _copy_rows(latents, cache[0], slots, COPIES)
    _copy_rows(keys, cache[1], slots, COPIES)
    hopper.async_copy.commit_group()


@gluon_kernel()
def load_key_scales(key_scales_ptr: Pointer, slots: Block) -> Block:
    return 1.0 if key_scales_ptr is None else gl.load(key_scales_ptr + slots, slots >= 0, other=0.0)


@gluon_kernel()
def _copy_rows(tile: Block, ptr: Pointer, slots: Block, COPIES: tl.constexpr) -> None:
    ptrs = ptr.to(gl.pointer_type(tile.dtype)) + slots[:, None] * tile.shape[1]
    ptrs += columns(tile.shape[1], COPIES)
    hopper.async_copy.async_copy_global_to_shared(tile, ptrs, slots[:, None] >= 0)
