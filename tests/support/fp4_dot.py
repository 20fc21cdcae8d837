"""Running the FP4 matmul without Blackwell, by standing in for its one special operation."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from tokenmill.kernels import fp4_matmul
from tokenmill.kernels.launch import INTERPRETER, hardware
from tokenmill.quant.formats import nvfp4_native


def _unsigned_e4m3(bits):
    return torch.from_numpy(bits & 0x7F).view(torch.float8_e4m3fn).float().numpy()


@triton.jit
def _widen(codes, scales):
    """Exact in float16. E2M1 is a float16 with its low bits cut off, times 2**14."""
    bits = (codes.to(tl.int32) & 7) << 9 | (codes.to(tl.int32) & 8) << 12
    values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    blocks = values.reshape(scales.shape[0], scales.shape[1], 8) * scales.to(tl.float32)[:, :, None]
    return blocks.reshape(codes.shape[0], codes.shape[1]).to(tl.float16)


@triton.jit
def dot_in_float16(a, a_scales, b, b_scales, total):
    total = tl.dot(_widen(a & 15, a_scales), tl.trans(_widen(b & 15, b_scales)), total)
    return tl.dot(_widen(a >> 4, a_scales), tl.trans(_widen(b >> 4, b_scales)), total)


def provide_block_scaled_dot(monkeypatch, device):
    if device == "cpu":  # the interpreter has the operation, but reads every scale as E8M0
        monkeypatch.setattr(interpreter, "_e8m0_to_f32", _unsigned_e4m3)
    elif hardware(torch.device(device)).capability < 100:  # Triton 3.6 cannot emulate E4M3 scales
        monkeypatch.setattr(fp4_matmul, "_block_scaled_dot", dot_in_float16)


def pose_as(capability, monkeypatch):
    """To the choice of a path alone: kernels still compile for the real device."""
    card = replace(INTERPRETER, capability=capability)
    monkeypatch.setattr(nvfp4_native, "hardware", lambda device: card)
    monkeypatch.setattr(nvfp4_native, "_verdicts", {})
