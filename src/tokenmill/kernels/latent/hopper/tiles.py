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


@gluon_kernel()
def publish() -> None:
    """What each thread has written to shared memory becomes visible to the tensor cores.

    This also waits for the thread's loads, so those are best started just after it.
    """
    hopper.fence_async_shared()
    barrier()
