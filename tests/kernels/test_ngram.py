import random

import pytest
import torch

from tokenmill.kernels.ngram import OVERWRITTEN, continue_matches, continue_matches_reference


def by_search(tokens, depth, longest):
    for length in range(min(longest, len(tokens) - 1), 0, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * depth)[:depth]
    return tokens[-1:] * depth


def ring_of(texts, width, device):
    """Beyond each text's end lies what wrong drafts have left."""
    history = torch.zeros(len(texts), width, dtype=torch.int32)
    for row, text in enumerate(texts):
        for position, token in enumerate([*text, *[1] * (OVERWRITTEN - 1)]):
            history[row, position % width] = token
    rows = torch.arange(len(texts), dtype=torch.int32).flip(0)
    positions = torch.tensor([len(texts[row]) - 1 for row in rows], dtype=torch.int32)
    return history.to(device), rows.to(device), positions.to(device)


@pytest.mark.parametrize("width, depth, longest", [(64, 3, 8), (32, 15, 2), (4096, 1, 5)])
def test_the_latest_of_the_longest_matches_is_continued(kernel_device, width, depth, longest):
    rng = random.Random(0)
    lengths = [1, 2, 3, 9, width - OVERWRITTEN, width - 1, width, 2 * width + 5]
    texts = [rng.choices(range(kinds), k=n) for n in lengths for kinds in (2, 5, 5000)]
    inputs = ring_of(texts, width, kernel_device)
    want = [by_search(text[OVERWRITTEN - width :], depth, longest) for text in reversed(texts)]
    assert continue_matches_reference(*inputs, depth, longest).tolist() == want
    assert continue_matches(*inputs, depth, longest).tolist() == want
