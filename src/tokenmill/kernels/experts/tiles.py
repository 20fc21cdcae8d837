"""The tiles of the grouped matmul, for any shape of experts and any card."""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenmill.kernels.experts.groups import Groups
from tokenmill.kernels.launch import Hardware, cdiv

_FOR_SUMS = 2048  # bytes of shared memory that reductions take beside the operands


@dataclass(frozen=True)
class Tiles:
    pairs: tuple[int, ...]  # of a full tile, then the smaller sizes for a group's last one
    outputs: int
    inputs: int
    stages: int
    warps: int
    in_boxes: bool = False  # whether Hopper's copy engine fetches the weights

    def shared_bytes(self, weight_bytes: int, input_bytes: int) -> int:
        stage = self.inputs * (self.outputs * weight_bytes + self.pairs[0] * input_bytes)
        # Weights that must be widened first take room for one more tile.
        spare = self.inputs * self.outputs * input_bytes * (weight_bytes < input_bytes)
        return self.stages * stage + spare + _FOR_SUMS


def choose_tiles(
    groups: Groups, weight: Tensor, input_bytes: int, run: int | None, card: Hardware
) -> Tiles:
    """`run` is the number of columns under one scale, if scales change along a row."""
    (_, outputs, inputs), size = weight.shape, groups.usual_size
    is_narrow = groups.order is None and groups.padded_pairs * cdiv(outputs, 64) <= card.processors
    is_direct = run is None and weight.itemsize == input_bytes < 4
    steps, ragged = divmod(inputs * input_bytes, 128)
    if size > 128 and is_direct and steps > 8 and not ragged and card.capability == 90:
        return Tiles((128, 64, 32), 256, 128 // input_bytes, stages=4, warps=8, in_boxes=True)

    pairs: tuple[int, ...]
    if is_narrow:  # processors stay idle, so each busy one keeps many loads in flight
        pairs, rows, row_bytes, stages, warps = (16,), 64, 256, 6, 4
    elif size <= 16:
        pairs, rows, row_bytes, stages, warps = (16 if size <= 8 else 32,), 64, 256, 4, 4
    elif size <= 32 or run or input_bytes == 4:
        # Small enough that programs share a processor: one scales its sums while another adds.
        pairs, rows, row_bytes, stages, warps = (64,), 128, 128, 3 if run else 4, 4
    else:
        pairs, rows, row_bytes, stages, warps = (128, 32), 128, 128, 3, 8

    tiles = Tiles(pairs, rows, run or row_bytes // input_bytes, stages, warps)
    while tiles.shared_bytes(weight.itemsize, input_bytes) > card.shared_memory:
        if tiles.stages > 2:
            tiles = replace(tiles, stages=tiles.stages - 1)
        else:
            tiles = replace(tiles, inputs=tiles.inputs // 2)
    return tiles
