import math

import pytest
import torch

from tokenmill.kernels.logprobs import top_logprobs, top_logprobs_reference


def assert_matches_a_full_sort(function, logits, count):
    tokens = torch.randint(logits.shape[1], (len(logits) + 1,), device=logits.device).int()[1:]
    ids, logprobs, ranks = function(logits, tokens, count)

    order = logits.float().argsort(dim=1, descending=True, stable=True)
    expected_ids = torch.cat([tokens[:, None], order[:, :count]], dim=1)
    expected = logits.double().log_softmax(dim=1).gather(1, expected_ids).float()
    torch.testing.assert_close(ids, expected_ids.int())
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(ranks, (order == tokens[:, None]).nonzero()[:, 1].int() + 1)


@pytest.mark.parametrize("function", [top_logprobs, top_logprobs_reference])
@pytest.mark.parametrize("width, count", [(7, 7), (300, 0), (4097, 1), (9001, 20)])
@pytest.mark.parametrize("ties", [False, True])
def test_logprobs_match_a_full_sort(function, width, count, ties, kernel_device):
    logits = torch.randn(3, width + 5, device=kernel_device) * 3
    if ties:
        logits = logits.round().half()
    assert_matches_a_full_sort(function, logits[:, :width], count)


@pytest.mark.parametrize("function", [top_logprobs, top_logprobs_reference])
def test_impossible_tokens_come_last_with_finite_values(function, kernel_device):
    logits = torch.full((2, 5000), -math.inf, device=kernel_device)
    logits[0, 4500] = 2
    logits[1] = math.nan
    ids, logprobs, ranks = function(logits, torch.tensor([1, 1], device=kernel_device), 3)
    assert ids.tolist() == [[1, 4500, 0, 1], [1, 0, 1, 2]]
    assert ranks.tolist() == [3, 2]
    assert logprobs.isfinite().all()
    assert logprobs[0, 1] == 0
    assert logprobs[0, 0] < -9999


@pytest.mark.gpu
@pytest.mark.parametrize("rows, width", [(1, 128_256), (257, 151_936), (17, 49_155)])
def test_real_sizes_in_bfloat16(rows, width):
    torch.manual_seed(0)
    logits = (torch.randn(rows, width, device="cuda") * 3).bfloat16()
    assert_matches_a_full_sort(top_logprobs, logits, 20)
