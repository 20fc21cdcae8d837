"""The tiles of the grouped matmul, for any shape of experts and any card."""

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.experts.groups import Groups
from tokenmill.kernels.launch import Hardware


@dataclass(frozen=True)
class Tiles:
    pairs: tuple[int, ...]  # of a full tile, then the smaller sizes for a group's last one
    outputs: int
    inputs: int
    stages: int
    warps: int


def choose_tiles(
    groups: Groups, weight: Tensor, input_bytes: int, run: int | None, card: Hardware
) -> Tiles:
    if groups.usual_size <= 8:
        return Tiles((16,), 64, run or 256 // input_bytes, 4, 4)
    return Tiles((64, 16), 128, run or 128 // input_bytes, 3, 4)
