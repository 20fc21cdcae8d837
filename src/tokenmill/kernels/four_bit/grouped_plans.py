"""Which kernel multiplies a stack of 4-bit experts, and in what tiles."""

from dataclasses import dataclass, replace

import torch

from tokenmill.kernels.experts.groups import Groups
from tokenmill.kernels.four_bit.few_tokens import REGISTERS, WARPS_PER_PROCESSOR
from tokenmill.kernels.four_bit.tiles import COLUMNS, ROWS, TiledWeight
from tokenmill.kernels.launch import Hardware, cdiv


@dataclass(frozen=True)
class FewPairs:
    """Weights go straight to registers, and a program's warps share the columns."""

    pairs: int
    row_tiles: int
    warps: int
    ahead: int  # the steps whose weights are on their way at any time
    registers: int = REGISTERS


@dataclass(frozen=True)
class ManyPairs:
    """Inputs pass through shared memory, and a program's warps share the rows."""

    pairs: int
    shorter: tuple[int, ...]  # the further sizes that a group's last tile may take, descending
    row_tiles: int
    column_tiles: int
    warps: int
    stages: int


def choose_plan(
    groups: Groups, stack: TiledWeight, dtype: torch.dtype, swiglu: bool, card: Hardware
) -> FewPairs | ManyPairs:
    usual = groups.usual_size
    if dtype == torch.float32:  # exact products, so not on the tensor cores
        return ManyPairs(16, (), row_tiles=2, column_tiles=1, warps=4, stages=2)
    if usual <= 4:
        return _for_few_pairs(groups, stack, swiglu, card)
    if usual <= 16:
        plan = ManyPairs(32, (16,), row_tiles=4, column_tiles=2, warps=4, stages=4)
    elif usual <= 32:
        plan = ManyPairs(64, (32,), row_tiles=8, column_tiles=2, warps=4, stages=3)
    else:  # small enough that programs share a processor: one decodes while another multiplies
        plan = ManyPairs(128, (32,), row_tiles=8, column_tiles=1, warps=4, stages=4)
    stage_bytes = plan.column_tiles * COLUMNS * (2 * plan.pairs + 10 * plan.row_tiles)
    return replace(plan, stages=min(plan.stages, card.shared_memory // stage_bytes))


def _for_few_pairs(groups: Groups, stack: TiledWeight, swiglu: bool, card: Hardware) -> FewPairs:
    outputs, inputs = stack.shape
    if groups.order is not None and inputs <= 2048:
        # Finding a sorted tile takes a while, so each program is given more to do.
        return FewPairs(8, row_tiles=4, warps=1, ahead=2, registers=168)
    row_tiles = 2 if swiglu or groups.order is not None else 1
    programs = min(groups.padded_pairs, groups.num_slots) * cdiv(outputs, ROWS * row_tiles)
    # As many warps as still let all programs run at once, and have a few steps each.
    most = min(WARPS_PER_PROCESSOR * card.processors // programs, inputs // (3 * COLUMNS))
    return FewPairs(8, row_tiles, warps=8 if most >= 8 else 4 if most >= 4 else 2, ahead=4)
