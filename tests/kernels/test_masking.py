import numpy as np
import pytest
import torch

from tokenmill.kernels.masking import mask_logits, mask_logits_reference


@pytest.mark.parametrize("mask", [mask_logits, mask_logits_reference])
@pytest.mark.parametrize(
    "count, width, words", [(1, 7, 1), (16, 96, 3), (17, 100, 2), (3, 4099, 129), (2, 33, 3)]
)
def test_only_the_named_rows_lose_only_the_tokens_without_a_bit(
    mask, count, width, words, kernel_device, kernel_dtype
):
    allowed = np.random.default_rng(0).random((count, 32 * words)) < 0.5
    bits = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    indices = torch.randperm(count + 3, dtype=torch.int32)[:count]
    whole = torch.randn(count + 3, width + 6).to(kernel_dtype)
    expected = whole.clone()
    for index, flags in zip(indices, allowed, strict=True):
        ruled_out = [t for t in range(width) if t >= len(flags) or not flags[t]]
        expected[index, 1:][ruled_out] = -torch.inf

    whole = whole.to(kernel_device)
    mask(whole[:, 1 : 1 + width], indices.to(whole.device), torch.tensor(bits, device=whole.device))
    assert torch.equal(whole.cpu(), expected)
