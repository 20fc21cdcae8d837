"""NVFP4 on Blackwell's tensor cores, which must first agree with the decoded weights."""

import logging
from collections.abc import Callable, Hashable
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

Trial = Callable[[tuple[int, ...], torch.dtype, torch.device], None]  # raises if kernels are wrong
_verdicts: dict[Hashable, bool] = {}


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
    dtype: torch.dtype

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

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.codes, self.block_scales, self.row_scales, self.input_scale

    def passes(self, trial: Trial) -> bool:
        """For other kernels on this layout. The shape of a stack begins with its slots."""
        shape = (*self.row_scales.shape, self.inputs)
        return _is_trusted(trial, shape, self.dtype, self.codes.device)


def native_nvfp4(weight: RowMajorNvfp4, dtype: torch.dtype) -> LinearWeight | None:
    """The weight for FP4 tensor cores; None if the device has none or they fail their trial."""
    device = weight.codes.device
    if not uses_triton(weight.codes) or hardware(device).capability < BLACKWELL:
        return None
    if weight.input_scale is None or not _is_trusted(_run_trial, weight.shape, dtype, device):
        return None
    return NativeNvfp4Weight(
        *tile_weight(weight.codes, weight.block_scales),
        # Copies, as a view at an odd address would compile a kernel that had no trial.
        weight.row_scales.clone(memory_format=torch.contiguous_format),
        weight.input_scale.clone(),
        inputs=weight.shape[1],
        dtype=dtype,
    )


def _is_trusted(
    trial: Trial, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> bool:
    """Each shape has one trial. After a failure, no further layer takes this path."""
    key = (trial, shape, dtype, device)
    if key not in _verdicts and all(_verdicts.values()):
        try:
            trial(shape, dtype, device)
            _verdicts[key] = True
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler and launcher raise errors of many types
            _verdicts[key] = False
            logger.warning(
                "The FP4 tensor core kernel failed its check on a %s layer (%s: %s). "
                "From this layer on, NVFP4 weights are decoded and activations left unquantized.",
                " x ".join(map(str, shape)),
                type(error).__name__,
                str(error).strip().rpartition("\n")[2],
            )
    return all(_verdicts.values())


class TrialWeight:
    """A random weight, as the kernels take it and as the reference does."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: int
    ) -> None:
        outputs, inputs = shape
        self._generator = torch.Generator(device).manual_seed(seed)
        # Block scales range from subnormal to 448, and the row scales even the rows out again.
        lowest = self._random_bytes(112, outputs, 1)
        block_scales = (lowest + self._random_bytes(16, outputs, inputs // BLOCK)).view(FP8)
        row_scales = inputs**-0.5 / (lowest[:, 0] + 15).view(FP8).float()
        codes = self._random_bytes(256, outputs, inputs // 2)
        scale = torch.tensor([1.3e-3 / (1 + seed)], device=device)  # the largest inputs saturate
        tiled = tile_weight(codes, block_scales)
        self.native = NativeNvfp4Weight(*tiled, row_scales, scale, inputs, dtype)
        self._row_major = codes, block_scales, row_scales

    def _random_bytes(self, stop: int, *size: int) -> Tensor:
        source = self._generator
        return torch.randint(stop, size, dtype=torch.uint8, device=source.device, generator=source)

    def normal(self, *size: int) -> Tensor:
        source = self._generator
        return torch.randn(size, device=source.device, generator=source).to(self.native.dtype)

    def reference(self, x: Tensor) -> Tensor:
        """Float32 [tokens, outputs]."""
        bands = zip(*(each.split(_DECODED_ROWS) for each in self._row_major), strict=True)
        scale = self.native.input_scale
        return torch.cat([fp4_linear_reference(x.float(), scale, *band) for band in bands], dim=1)


def _run_trial(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """Raise unless every variant of the kernels matches the reference on a random weight."""
    weight = TrialWeight(shape, dtype, device, seed=0)
    bias = weight.normal(shape[0])
    for tokens in _TRIAL_TOKENS:
        x = weight.normal(tokens, shape[1])
        want = weight.reference(x)
        check_outputs(weight.native.multiply(x, None), want)
        check_outputs(weight.native.multiply(x, bias), want + bias)


def check_outputs(got: Tensor, want: Tensor) -> None:
    allowed = torch.finfo(got.dtype).eps * want.abs() + _SUM_TOLERANCE * want.square().mean().sqrt()
    is_close = (got - want).abs() <= allowed  # false for NaN
    if wrong := int((~is_close).sum()):
        raise ArithmeticError(f"{wrong} of {got.numel()} outputs differ from the decoded weight's")
