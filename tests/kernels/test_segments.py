"""The vision tower's kernels."""

import numpy as np
import pytest
import torch

from tests.support.numerics import ROUNDING, relative_error
from tokenmill.kernels.attention.segments import (
    Segments,
    choose_tiles,
    segment_attention,
    segment_attention_reference,
)
from tokenmill.kernels.rope import rotate, rotated_reference


def check_attention(lengths, heads, size, dtype, device, *, long):
    qkv = torch.randn(sum(lengths), 3, heads, size, device=device).to(dtype)
    segments = Segments.of(np.array(lengths), choose_tiles(size, dtype, long=long), qkv.device)
    got = segment_attention(qkv, segments).split(lengths)
    want = segment_attention_reference(qkv, segments).split(lengths)
    assert max(map(relative_error, got, want)) < ROUNDING[dtype]


def test_reference_is_attention_under_a_block_mask():
    lengths = torch.tensor([3, 1, 3, 7])
    qkv = torch.randn(14, 3, 2, 8, generator=torch.Generator().manual_seed(0))
    segment, (query, key, value) = torch.repeat_interleave(lengths), qkv.permute(1, 2, 0, 3)
    scores = (query @ key.mT / 8**0.5).masked_fill(segment[:, None] != segment, -torch.inf)
    want = (scores.softmax(dim=-1) @ value).transpose(0, 1).flatten(1)
    segments = Segments.of(lengths.numpy(), choose_tiles(8, qkv.dtype, long=False), qkv.device)
    assert relative_error(segment_attention_reference(qkv, segments), want) < 1e-6


@pytest.mark.parametrize("long", [False, True])
def test_segments_of_any_length(kernel_device, kernel_dtype, long):
    check_attention([64, 4, 131, 1, 48], 2, 80, kernel_dtype, kernel_device, long=long)


@pytest.mark.parametrize("size", [8, 24, 64, 72, 112, 256])
def test_head_sizes(kernel_device, size):
    check_attention([70, 5], 1, size, torch.float16, kernel_device, long=True)


@pytest.mark.gpu
def test_a_large_image():
    torch.manual_seed(0)
    check_attention([16_384, 4784], 16, 80, torch.bfloat16, "cuda", long=True)


def test_rotating_leaves_the_values_alone(kernel_device, kernel_dtype):
    qkv = torch.randn(5, 9, 80, device=kernel_device).to(kernel_dtype)
    rotation = torch.randn(5, 80, device=kernel_device)
    before = qkv.clone()
    rotate(qkv[:, :6], rotation)
    want = rotated_reference(before[:, :6], rotation)
    assert relative_error(qkv[:, :6], want) < ROUNDING[kernel_dtype]
    assert qkv[:, 6:].equal(before[:, 6:])
