"""NVFP4 experts on Blackwell's tensor cores, which must first agree with the decoded weights."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.experts.groups import NO_SLOT, Groups, sort_pairs
from tokenmill.kernels.fp4_grouped import grouped_fp4
from tokenmill.kernels.fp4_matmul import FEW_TOKENS
from tokenmill.kernels.fp4_operands import TILE_ROWS
from tokenmill.kernels.fp8 import Activation, Fp8Input
from tokenmill.kernels.launch import cdiv
from tokenmill.quant.experts.base import ExpertWeights
from tokenmill.quant.formats.nvfp4_native import NativeNvfp4Weight, TrialWeight, check_outputs
from tokenmill.quant.placement import apart_from_weights


class FailedTrialError(Exception):
    """From now on NVFP4 weights are prepared for decoding, so these must be prepared again."""


@dataclass(frozen=True)
class NativeNvfp4Experts(ExpertWeights):
    codes: Tensor  # these two as `tile_weight` lays out each slot
    block_scales: Tensor
    row_scales: Tensor  # float32 [slots, outputs]
    input_scales: Tensor  # float32 [slots, 1]
    inputs: int

    @classmethod
    def of(cls, stacked: NativeNvfp4Weight) -> Self:
        with apart_from_weights(stacked.codes.device):
            if not stacked.passes(_run_trial):
                raise FailedTrialError
        return cls(*stacked.tensors, stacked.inputs)

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_scales.shape[1], self.inputs

    @property
    def format(self) -> str:
        return "nvfp4"

    def describe(self) -> str:
        return "NVFP4, with NVFP4 activations, grouped on block-scaled FP4 tensor cores"

    def multiply(self, x: Activation, groups: Groups) -> Tensor:
        return self._multiply(x, groups, swiglu=False)

    def multiply_swiglu(self, x: Activation, groups: Groups, wanted: Fp8Input | None) -> Activation:
        if self.fuses_swiglu(groups):
            return self._multiply(x, groups, swiglu=True)
        return super().multiply_swiglu(x, groups, wanted)

    def fuses_swiglu(self, groups: Groups) -> bool:
        """It halves the programs, of which a few unsorted pairs have none to spare."""
        return groups.order is not None and self.shape[0] % (2 * TILE_ROWS) == 0

    def _multiply(self, x: Activation, groups: Groups, swiglu: bool) -> Tensor:
        assert isinstance(x, Tensor)
        weights = self.codes, self.block_scales, self.row_scales
        return grouped_fp4(x, self.input_scales, *weights, groups, swiglu)


def _run_trial(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """Raise unless every variant of the kernels matches the reference on random weights.

    The kernels are those for all the slots, but only the first two are filled and chosen.
    """
    num_slots, outputs, inputs = shape
    filled = min(num_slots, 2)
    weights = [TrialWeight((outputs, inputs), dtype, device, seed) for seed in range(filled)]
    tensors = zip(*(each.native.tensors for each in weights), strict=True)
    codes, block_scales, row_scales, input_scales = (torch.stack(each) for each in tensors)
    experts = NativeNvfp4Experts(codes, block_scales, row_scales, input_scales, inputs)

    def route(tokens: int, choices: int) -> Tensor:
        slots = torch.full((tokens, choices), NO_SLOT, dtype=torch.int32, device=device)
        slots[1:, :filled] = torch.arange(filled, device=device)
        return slots

    # Unsorted; in short tiles; and among enough idle pairs for tall tiles, the last one ragged.
    for groups in (
        Groups(route(3, filled), num_slots),
        sort_pairs(route(FEW_TOKENS, filled), num_slots),
        sort_pairs(route(TILE_ROWS + 2, max(filled, cdiv(num_slots, 4))), num_slots),
    ):
        x = weights[0].normal(len(groups.slots), inputs)
        want = torch.stack([each.reference(x[1:]) for each in weights], dim=1).flatten(0, 1)
        is_routed = groups.slots.flatten() != NO_SLOT
        check_outputs(experts.multiply(x, groups)[is_routed], want)
        if experts.fuses_swiglu(groups):
            gate, up = want.chunk(2, dim=1)
            fused = experts.multiply_swiglu(x, groups, None)
            assert isinstance(fused, Tensor)
            check_outputs(fused[is_routed], F.silu(gate) * up)
