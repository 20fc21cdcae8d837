"""NVFP4 numbers in PyTorch, for weights and activations alike."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.fp8 import FP8, FP8_MAX, SMALLEST_SCALE

BLOCK = 16  # values that share an E4M3 scale
FP4_MAX = 6.0
SMALLEST_BLOCK_SCALE = 2.0**-9
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of codes 0 to 7; bit 3 is the sign


def pack_nibbles(codes: Tensor) -> Tensor:
    """[..., n] from 0 to 15 -> uint8 [..., n / 2], the even one in the low nibble."""
    codes = codes.to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def without_negative_scales(codes: Tensor, block_scales: Tensor) -> tuple[Tensor, Tensor]:
    """The same numbers: a negative block scale gives its sign to its codes."""
    bits = block_scales.view(torch.uint8)
    blocks = codes.unflatten(1, (-1, BLOCK // 2)) ^ (bits >> 7).mul_(0x88)[..., None]
    return blocks.flatten(1), (bits & 0x7F).view(FP8)


def pad_to_tiles(matrix: Tensor, tile_rows: int, tile_columns: int) -> Tensor:
    """With zeros, and contiguous."""
    padding = (0, -matrix.shape[1] % tile_columns, 0, -len(matrix) % tile_rows)
    return (F.pad(matrix, padding) if any(padding) else matrix).contiguous()


def global_scale(x: Tensor) -> Tensor:
    """Float32 [1], under which the largest block scale just fits FP8."""
    return (x.abs().amax().float() / (FP4_MAX * FP8_MAX)).clamp_min(SMALLEST_SCALE).view(1)


def quantize_fp4_reference(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, width] under a global scale -> uint8 [rows, width / 2], E4M3 [rows, width / 16]."""
    blocks = x.float().unflatten(1, (-1, BLOCK))
    fitting = blocks.abs().amax(dim=2) / (FP4_MAX * scale)
    block_scales = fitting.clamp(SMALLEST_BLOCK_SCALE, FP8_MAX).to(FP8)
    scaled = (blocks / (block_scales.float() * scale)[..., None]).flatten(1)
    size = scaled.abs()
    codes = (scaled < 0).to(torch.uint8) << 3
    for code in range(1, len(MAGNITUDES)):
        middle = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += size > middle if code % 2 else size >= middle  # a tie goes to the even code
    return pack_nibbles(codes), block_scales


def decode_fp4(codes: Tensor, block_scales: Tensor, scale: Tensor) -> Tensor:
    """Float32 [rows, width]. `scale` is the global one: [1], or [rows, 1]."""
    blocks = F.embedding(codes.int(), _pairs(codes.device)).view(len(codes), -1, BLOCK)
    return blocks.mul_((block_scales.float() * scale)[..., None]).flatten(1)


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    """[256, 2]: the values of each byte."""
    values = [*MAGNITUDES, *(-each for each in MAGNITUDES)]
    return torch.tensor([(low, high) for high in values for low in values], device=device)
