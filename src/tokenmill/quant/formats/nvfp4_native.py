"""NVFP4 on Blackwell's tensor cores, which must first agree with the decoded weights."""

import logging
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tokenmill.kernels.fp4 import BLOCK
from tokenmill.kernels.fp4_matmul import FEW_TOKENS, fp4_linear, fp4_linear_reference
from tokenmill.kernels.fp4_operands import TILE_ROWS, tile_weight
from tokenmill.kernels.fp8 import FP8, Activation
from tokenmill.kernels.launch import hardware, uses_triton
from tokenmill.quant.formats.base import LinearWeight

logger = logging.getLogger(__name__)

BLACKWELL = 100
_TRIAL_TOKENS = (FEW_TOKENS - 1, TILE_ROWS + 1)  # each size of tile, and a ragged end
_DECODED_ROWS = 2048  # at a time, to bound the memory that a trial takes
_SUM_TOLERANCE = 1e-3  # of a typical output; one wrong block in the longest row makes 20 times that

_verdicts: dict[tuple[tuple[int, int], torch.dtype, torch.device], bool] = {}


class RowMajorNvfp4(Protocol):
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def codes(self) -> Tensor: ...
    @property
    def block_scales(self) -> Tensor: ...
    @property
    def row_scales(self) -> Tensor: ...
    @property
    def input_scale(self) -> Tensor | None: ...


@dataclass(frozen=True)
class NativeNvfp4Weight(LinearWeight):
    codes: Tensor  # these two as `tile_weight` lays them out
    block_scales: Tensor
    row_scales: Tensor  # float32 [outputs]
    input_scale: Tensor  # float32 [1]
    inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_scales), self.inputs

    @property
    def format(self) -> str:
        return "nvfp4"

    def describe(self) -> str:
        return "NVFP4, with NVFP4 activations, on block-scaled FP4 tensor cores"

    def multiply(self, x: Activation, bias: Tensor | None) -> Tensor:
        assert isinstance(x, Tensor)
        return fp4_linear(x, self.input_scale, self.codes, self.block_scales, self.row_scales, bias)


def native_nvfp4(weight: RowMajorNvfp4, dtype: torch.dtype) -> LinearWeight | None:
    """The weight for FP4 tensor cores; None if the device has none or they fail their trial."""
    device = weight.codes.device
    if not uses_triton(weight.codes) or hardware(device).capability < BLACKWELL:
        return None
    if weight.input_scale is None or not _is_trusted(weight.shape, dtype, device):
        return None
    return NativeNvfp4Weight(
        *tile_weight(weight.codes, weight.block_scales),
        # Copies, as a view at an odd address would compile a kernel that had no trial.
        weight.row_scales.clone(memory_format=torch.contiguous_format),
        weight.input_scale.clone(),
        inputs=weight.shape[1],
    )


def _is_trusted(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> bool:
    """Each shape has one trial. After a failure, no further layer takes this path."""
    key = (shape, dtype, device)
    if key not in _verdicts and all(_verdicts.values()):
        try:
            _run_trial(shape, dtype, device)
            _verdicts[key] = True
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler and launcher raise errors of many types
            _verdicts[key] = False
            logger.warning(
                "The FP4 tensor core kernel failed its check on a %d x %d layer (%s: %s). "
                "From this layer on, NVFP4 weights are decoded and activations left unquantized.",
                *shape,
                type(error).__name__,
                str(error).strip().rpartition("\n")[2],
            )
    return all(_verdicts.values())


def _run_trial(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
    """Raise unless every variant of the kernels matches the reference on a random weight."""
    outputs, inputs = shape
    generator = torch.Generator(device).manual_seed(0)

    def random_bytes(stop: int, *size: int) -> Tensor:
        return torch.randint(stop, size, dtype=torch.uint8, device=device, generator=generator)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, device=device, generator=generator)

    # Block scales range from subnormal to 448, and the row scales even the rows out again.
    lowest = random_bytes(112, outputs, 1)
    block_scales = (lowest + random_bytes(16, outputs, inputs // BLOCK)).view(FP8)
    row_scales = inputs**-0.5 / (lowest[:, 0] + 15).view(FP8).float()
    codes = random_bytes(256, outputs, inputs // 2)
    input_scale = torch.tensor([1.3e-3], device=device)  # the largest inputs saturate
    weight = NativeNvfp4Weight(*tile_weight(codes, block_scales), row_scales, input_scale, inputs)
    parts = [each.split(_DECODED_ROWS) for each in (codes, block_scales, row_scales)]
    bias = normal(outputs).to(dtype)

    for tokens in _TRIAL_TOKENS:
        x = normal(tokens, inputs).to(dtype)
        want = torch.cat(
            [fp4_linear_reference(x.float(), input_scale, *p) for p in zip(*parts, strict=True)], 1
        )
        _compare(weight.multiply(x, None), want)
        _compare(weight.multiply(x, bias), want + bias)


def _compare(got: Tensor, want: Tensor) -> None:
    allowed = torch.finfo(got.dtype).eps * want.abs() + _SUM_TOLERANCE * want.square().mean().sqrt()
    is_close = (got - want).abs() <= allowed  # false for NaN
    if wrong := int((~is_close).sum()):
        raise ArithmeticError(f"{wrong} of {got.numel()} outputs differ from the decoded weight's")
