"""Ruling tokens out of some rows of logits, by one bit for each token."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.kernels.launch import (
    Pointer,
    await_inputs,
    cdiv,
    kernel,
    launch,
    release_next,
    tl,
    uses_triton,
)

BLOCK = 4096


def mask_logits(logits: Tensor, indices: Tensor, bits: Tensor) -> None:
    """In place, give minus infinity to each token of `logits[indices[i]]` that `bits[i]` lacks.

    `logits` is [n, width], `indices` int32 [m] and distinct, and `bits` int32 [m, words].
    Token t is bit t % 32 of word t // 32. Tokens beyond the last word are ruled out.
    """
    if not uses_triton(logits):
        mask_logits_reference(logits, indices, bits)
        return
    assert logits.stride(1) == 1 and bits.is_contiguous()
    (count, words), width = bits.shape, logits.shape[1]
    launch(
        _mask_kernel,
        (count, cdiv(width, BLOCK)),
        logits,
        logits.stride(0),
        indices,
        bits,
        WIDTH=width,
        WORDS=words,
        BLOCK=BLOCK,
    )


def mask_logits_reference(logits: Tensor, indices: Tensor, bits: Tensor) -> None:
    places = torch.arange(32, dtype=torch.int32, device=bits.device)
    for index, words in zip(indices.tolist(), bits, strict=True):
        scores = logits[index]
        ruled_out = ((words[:, None] >> places) & 1 == 0).flatten()[: len(scores)]
        scores[: len(ruled_out)].masked_fill_(ruled_out, -torch.inf)
        scores[len(ruled_out) :] = -torch.inf


@kernel("indices_ptr", "bits_ptr")
def _mask_kernel(
    logits_ptr: Pointer,
    row_stride: int,
    indices_ptr: Pointer,
    bits_ptr: Pointer,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    release_next(CHAINED)
    mask = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + tl.load(indices_ptr + mask).to(tl.int64) * row_stride
    words = tl.program_id(1) * (BLOCK // 32) + tl.arange(0, BLOCK // 32)[:, None]
    places = tl.arange(0, 32)[None, :]
    bits = tl.load(bits_ptr + mask * WORDS + words, mask=words < WORDS, other=0)
    ids = words * 32 + places
    # Storing only to the tokens ruled out would spare the load, but take one store for each.
    logits = tl.load(row_ptr + ids, mask=ids < WIDTH)
    logits = tl.where((bits >> places) & 1 != 0, logits, float("-inf"))
    tl.store(row_ptr + ids, logits, mask=ids < WIDTH)
