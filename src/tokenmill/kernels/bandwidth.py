"""A kernel that does nothing but read, to measure how fast memory can be read."""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.launch import Pointer, await_inputs, kernel, launch, tl, uses_triton

BLOCK_SIZE = 8192


def block_sums_reference(blocks: Tensor) -> Tensor:
    return blocks.sum(dim=1)


@kernel()
def _block_sums_kernel(
    blocks_ptr: Pointer, sums_ptr: Pointer, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64)
    await_inputs(CHAINED)
    values = tl.load(blocks_ptr + block * BLOCK + tl.arange(0, BLOCK))
    tl.store(sums_ptr + block, tl.sum(values))


def block_sums(blocks: Tensor) -> Tensor:
    """float32 [n, BLOCK_SIZE] -> the sum of each row, [n]."""
    if not uses_triton(blocks):
        return block_sums_reference(blocks)
    assert blocks.is_contiguous() and blocks.shape[1] == BLOCK_SIZE
    sums = blocks.new_empty(len(blocks))
    launch(_block_sums_kernel, (len(blocks),), blocks, sums, BLOCK=BLOCK_SIZE, num_warps=8)
    return sums
