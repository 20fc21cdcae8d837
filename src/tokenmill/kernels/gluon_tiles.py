"""Tiles in Hopper's shared memory, and the barriers that hand them from warps to warps."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tokenmill.kernels.gluon import barrier, descriptors, gl, gluon_kernel, hopper
from tokenmill.kernels.launch import Block, tl

COPY_UNIT = 16  # bytes: the copy engine's rows start at multiples of it


def describe(tensor: Tensor, *block: int) -> Any:
    """For the copy engine, which reads zeros beyond a tensor's ends and writes nothing there."""
    swizzle = min(128, block[-1] * tensor.itemsize)
    layout = gl.NVMMASharedLayout(swizzle, 8 * tensor.itemsize, rank=len(block))
    return descriptors.TensorDescriptor.from_tensor(tensor, list(block), layout)


def copyable(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % COPY_UNIT else tensor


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
def publish() -> None:
    """What each thread has written to shared memory becomes visible to the tensor cores.

    This also waits for the thread's loads, so those are best started just after it.
    """
    hopper.fence_async_shared()
    barrier()


@gluon_kernel()
def make_signals(STAGES: tl.constexpr, ARRIVALS: tl.constexpr) -> Block:
    """One for each stage of a ring, whose steps take the stages in turn."""
    signals = gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        hopper.mbarrier.init(signals.index(stage), count=ARRIVALS)
    return signals


@gluon_kernel()
def stage_of(ring: Block, step: Block) -> Block:
    return ring.index(step % ring.shape[0])


@gluon_kernel()
def await_filled(filled: Block, step: Block) -> None:
    hopper.mbarrier.wait(stage_of(filled, step), step // filled.shape[0] & 1)


@gluon_kernel()
def await_freed(freed: Block, step: Block) -> None:
    """By the step a round earlier. In the first round, it does not wait."""
    hopper.mbarrier.wait(stage_of(freed, step), (step // freed.shape[0] & 1) ^ 1)


@gluon_kernel()
def signal(signals: Block, step: Block) -> None:
    """One arrival, once all the warps of this partition have come here."""
    barrier()
    hopper.mbarrier.arrive(stage_of(signals, step))
