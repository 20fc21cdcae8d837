"""How a kernel that works token by token shares [tokens, width] among its programs."""

from __future__ import annotations

from dataclasses import dataclass

from tokenmill.kernels.launch import Block, cdiv, kernel, tl


@dataclass(frozen=True)
class RowSplit:
    width: int
    block: int  # the channels of one program
    span: int = 0  # the channels under one fitted scale, if the kernel fits any

    def grid(self, tokens: int) -> tuple[int]:
        return (tokens * cdiv(self.width, self.block),)

    @property
    def arguments(self) -> dict[str, int]:
        warps = min(max(self.block // 512, 1), 16)
        return {"WIDTH": self.width, "BLOCK": self.block, "SPAN": self.span, "num_warps": warps}


@kernel()
def row_place(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Block:
    """This program's token and channels, under a `RowSplit`."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    return token, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
