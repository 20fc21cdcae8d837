"""A dot whose left operand a loop has computed, not merely loaded."""

from __future__ import annotations

from tokenmill.kernels.launch import INTERPRETED, Block, kernel, tl


@kernel()
def add_decoded_product(total: Block, decoded: Block, x: Block) -> Block:
    """`total + decoded @ x`, finished before the loop goes on.

    Hopper's tensor cores read `decoded` from registers while the thread runs ahead. Before CUDA
    13.3 the assembler may give those registers to the next step, and a sum is then wrong now and
    again. Any use of the sum, even one of no instructions, makes Triton wait for it.
    """
    total = tl.dot(decoded, x, total, input_precision="ieee")
    if not INTERPRETED:
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=True, pack=1)
    return total
