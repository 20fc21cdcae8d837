"""Counter-based randomness: every value is a pure function of (seed, position, draw, index).

The generator is SplitMix64, which is cheap enough to give the same bits on a CPU.

The index with the largest `weight / noise` is a fair draw in proportion to the weights. An unlikely
index wins only on noise close to zero, so that end keeps all 63 bits: 24-bit uniforms would hand
one draw in a hundred over a 128k vocabulary to an arbitrary token.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.launch import Block, kernel, tl


def exponential_noise_reference(seed: int, position: int, draw: int, indices: range) -> Tensor:
    """One Exp(1) value for each index. A position has 256 independent draws."""
    stream = _split_mix_reference(np.zeros(1, np.uint64), np.array([seed]))
    stream = _split_mix_reference(stream, np.array([position * 256 + draw]))
    bits = _split_mix_reference(stream, np.arange(indices.start, indices.stop))
    uniform = ((bits >> 1).astype(np.float32) + 0.5) * 2.0**-63
    return torch.from_numpy(-np.log1p(-np.minimum(uniform, 1 - 2.0**-24)))


def _split_mix_reference(state: np.ndarray, counter: np.ndarray) -> np.ndarray:
    bits: np.ndarray = state + (counter.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return np.asarray(bits ^ (bits >> 31))


@kernel()
def exponential_noise(seed: Block, position: Block, draw: Block, indices: Block) -> Block:
    stream = _split_mix(_split_mix(0, seed), position.to(tl.int64) * 256 + draw)
    bits = _split_mix(stream, indices)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-63, 1 - 2.0**-24)
    # 1 - uniform would round the small values away, so they take the series of -log(1 - u).
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))


@kernel()
def _split_mix(state: Block, counter: Block) -> Block:
    bits = (counter.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15 + state
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
