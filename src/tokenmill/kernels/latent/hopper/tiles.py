"""Bringing tiles of 64 keys from the cache into shared memory."""

from __future__ import annotations

from tokenmill.kernels.gluon import barrier, gl, gluon_kernel, hopper
from tokenmill.kernels.launch import Block, Pointer, tl


@gluon_kernel()
def allocate(
    dtype: tl.constexpr, COUNT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> Block:
    """COUNT tiles in shared memory, as the tensor cores read them."""
    bits: tl.constexpr = dtype.primitive_bitwidth
    layout: tl.constexpr = gl.NVMMASharedLayout(min(128, WIDTH * bits // 8), bits, rank=2)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, WIDTH], layout)


@gluon_kernel()
def columns(WIDTH: tl.constexpr, LAYOUT: tl.constexpr) -> Block:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon_kernel()
def rows(LAYOUT: tl.constexpr, COUNT: tl.constexpr = 64) -> Block:
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))


@gluon_kernel()
def to_float16(x: Block) -> Block:
    return gl.minimum(gl.maximum(x.to(gl.float32), -65504.0), 65504.0).to(gl.float16)


@gluon_kernel()
def read_item(items_ptr: Pointer, positions_ptr: Pointer, item: Block) -> Block:
    """A row of `AbsorbedWork.items`, with its first token's position, and cut to the real keys."""
    token, count = gl.load(items_ptr + 5 * item).to(gl.int64), gl.load(items_ptr + 5 * item + 1)
    start, stop = gl.load(items_ptr + 5 * item + 2), gl.load(items_ptr + 5 * item + 3)
    position, part = gl.load(positions_ptr + token), gl.load(items_ptr + 5 * item + 4).to(gl.int64)
    return token, count, position, start, gl.minimum(stop, position + count), part


@gluon_kernel()
def load_pages(pages_ptr: Pointer, positions: Block, stop: Block, PAGE_SIZE: tl.constexpr) -> Block:
    return gl.load(pages_ptr + positions // PAGE_SIZE, mask=positions < stop, other=0)


@gluon_kernel()
def fetch(
    latents: Block,
    keys: Block,
    cache: Block,
    pages: Block,
    positions: Block,
    stop: Block,
    PAGE_SIZE: tl.constexpr,
    COPIES: tl.constexpr,
) -> Block:
    """Start copying a tile, with zeros past `stop`. Yields its keys' scales."""
    latents_ptr, keys_ptr, key_scales_ptr = cache
    slots, live = pages.to(gl.int64) * PAGE_SIZE + positions % PAGE_SIZE, positions < stop
    _copy_rows(latents, latents_ptr, slots, live, COPIES)
    _copy_rows(keys, keys_ptr, slots, live, COPIES)
    hopper.async_copy.commit_group()
    return 1.0 if key_scales_ptr is None else gl.load(key_scales_ptr + slots, live, other=0.0)


@gluon_kernel()
def _copy_rows(tile: Block, ptr: Pointer, slots: Block, live: Block, COPIES: tl.constexpr) -> None:
    ptrs = ptr.to(gl.pointer_type(tile.dtype)) + slots[:, None] * tile.shape[1]
    ptrs += columns(tile.shape[1], COPIES)
    hopper.async_copy.async_copy_global_to_shared(tile, ptrs, live[:, None])


@gluon_kernel()
def publish() -> None:
    """What each thread has written to shared memory becomes visible to the tensor cores."""
    hopper.fence_async_shared()
    barrier()
