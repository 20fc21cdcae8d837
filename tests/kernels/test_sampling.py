import math

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.marks import slow
from tokenmill.kernels.launch import kernel, tl
from tokenmill.kernels.noise import exponential_noise, exponential_noise_reference
from tokenmill.kernels.sampling import SamplingState, sample_tokens, sample_tokens_reference
from tokenmill.kernels.top_k import kth_largest

SETTINGS = [
    {"temperature": 0.0},
    {"temperature": 1.0},
    {"temperature": 1e-5},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 1.0, "top_p": 1e-30},
    {"temperature": 1.5, "top_k": 12, "top_p": 0.7},
    {"temperature": 3.0, "top_k": 40, "top_p": 0.9, "min_p": 0.3},
]


def state_of(settings, device="cpu"):
    def column(name, default, dtype):
        return torch.tensor(
            [each.get(name, default) for each in settings], dtype=dtype, device=device
        )

    return SamplingState(
        column("temperature", 1.0, torch.float32),
        column("top_p", 1.0, torch.float32),
        column("min_p", 0.0, torch.float32),
        column("top_k", 0, torch.int64),
        2**63 - 1 - torch.arange(len(settings), device=device),
    )


def sample_both_ways(logits, settings, vocab_size, device):
    rows = (len(logits) - torch.arange(len(logits), dtype=torch.int32)) % len(settings)
    positions = torch.arange(len(logits), dtype=torch.int32) * 1009
    on_device = (logits.to(device), rows.to(device), positions.to(device))
    tokens = sample_tokens(*on_device, state_of(settings, device), vocab_size)
    expected = sample_tokens_reference(logits, rows, positions, state_of(settings), vocab_size)
    return tokens.cpu(), expected


def transformers_probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    scores = logits[None].double() / temperature
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    if min_p:
        scores = MinPLogitsWarper(min_p)(None, scores)
    return scores[0].softmax(dim=0)


def draw_many(logits, setting, draws):
    rows = torch.zeros(draws, dtype=torch.int32, device=logits.device)
    positions = torch.arange(draws, dtype=torch.int32, device=logits.device)
    state = state_of([setting], logits.device)
    tokens = sample_tokens(logits.expand(draws, -1), rows, positions, state, len(logits))
    return tokens.cpu().bincount(minlength=len(logits))


def assert_fair(observed, probabilities):
    expected = probabilities * observed.sum()
    assert not observed[expected == 0].any()
    common = expected >= 10
    assert observed[common].all()
    observed = torch.cat([observed[common], observed[~common].sum()[None]])
    expected = torch.cat([expected[common], expected[~common].sum()[None]])
    chi_square = ((observed - expected) ** 2 / expected.clamp(min=1)).sum()
    p_value = torch.special.gammaincc(common.sum() / 2, chi_square / 2)
    assert p_value > 1e-4


@pytest.mark.parametrize("setting", SETTINGS[1:], ids=str)
def test_draws_follow_transformers_distribution(setting, device):
    generator = torch.Generator().manual_seed(0)
    logits = torch.full((2500,), -math.inf)
    logits[torch.randperm(2500, generator=generator)[:60]] = torch.randn(60, generator=generator)
    observed = draw_many(logits.to(device), setting, 1500 if device == "cpu" else 100_000)
    assert_fair(observed, transformers_probabilities(logits, **setting))


@pytest.mark.parametrize("setting", [{"top_k": 2}, {"top_p": 0.5}])
def test_ties_at_a_cut_all_stay(setting, kernel_device):
    logits = torch.tensor([1.0, 0.9, 1.1, 1.0, 0.9, 1.0], device=kernel_device)
    assert draw_many(logits, setting, 24).nonzero().flatten().tolist() == [0, 2, 3, 5]


@pytest.mark.parametrize(
    "vocab_size, width, dtype",
    [
        (50, 50, torch.float32),
        (3001, 3072, torch.float16),
        slow(33_000, 33_001, torch.float32),
    ],
)
def test_kernel_draws_what_the_reference_draws(vocab_size, width, dtype, kernel_device):
    logits = (torch.randn(2 * len(SETTINGS), width + 16) * 2).to(dtype)[:, :width]
    logits[:, vocab_size:] = 100  # T8
    tokens, expected = sample_both_ways(logits, SETTINGS, vocab_size, kernel_device)
    assert tokens.tolist() == expected.tolist()
    assert tokens.max() < vocab_size


def test_greedy_takes_the_lowest_id_of_a_tie(kernel_device):
    logits = torch.zeros(1, 20_000)
    logits[0, [19_000, 1500, 1400, 5000]] = 3
    tokens, expected = sample_both_ways(logits, [{"temperature": 0.0}], 20_000, kernel_device)
    assert tokens.tolist() == expected.tolist() == [1400]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("filler", [math.nan, -math.inf, math.inf])
def test_rows_with_no_usable_logit_give_no_token(filler, kernel_device):
    logits = torch.full((len(SETTINGS), 112), filler)
    for tokens in sample_both_ways(logits, SETTINGS, 100, kernel_device):
        assert ((tokens >= 0) & (tokens < 100) if filler > 0 else tokens == -1).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("filler, winner", [(math.nan, -5.0), (-math.inf, -5.0), (1.0, math.inf)])
def test_the_only_possible_token_wins(filler, winner, kernel_device):
    logits = torch.full((len(SETTINGS), 1100), filler)
    logits[:, 1050] = winner
    for tokens in sample_both_ways(logits, SETTINGS, 1100, kernel_device):
        assert (tokens == 1050).all()


@kernel()
def kth_largest_kernel(values_ptr, k_ptr, out_ptr, WIDTH: tl.constexpr):
    k = tl.load(k_ptr + tl.program_id(0))
    tl.store(out_ptr + tl.program_id(0), kth_largest(values_ptr, k, WIDTH, WIDTH, 128))


@pytest.mark.parametrize("shape", ["spread", "ties", "one lane"])
def test_kth_largest_is_exact(shape, kernel_device):
    values = torch.randn(1000, device=kernel_device) * 3
    if shape == "ties":
        values = values.round()
    if shape == "one lane":
        values[::128] += 50
    ks = torch.tensor([1, 2, 8, 9, 128, 129, 500, 1000], device=kernel_device)
    out = torch.empty(len(ks), device=kernel_device)
    kth_largest_kernel[(len(ks),)](values, ks, out, WIDTH=1000)
    assert out.tolist() == values.sort(descending=True).values[ks - 1].tolist()


@kernel()
def noise_kernel(inputs_ptr, out_ptr):
    indices = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    seed, position = tl.load(inputs_ptr), tl.load(inputs_ptr + 1)
    tl.store(out_ptr + indices, exponential_noise(seed, position, 3, indices))


def test_noise_matches_the_reference_even_near_zero(kernel_device):
    out = torch.empty(16 * 4096, device=kernel_device)
    noise_kernel[(16,)](torch.tensor([2**63 - 1, 2**24], device=kernel_device), out)
    expected = exponential_noise_reference(2**63 - 1, 2**24, 3, range(len(out)))
    torch.testing.assert_close(out.cpu(), expected, rtol=1e-5, atol=0)


def test_noise_is_exponential_and_finer_than_24_bits():
    noise = exponential_noise_reference(0, 0, 0, range(1 << 20)).double()
    bins = ((-noise).exp() * 100).long().bincount(minlength=100)
    assert_fair(bins, torch.full((100,), 0.01))
    steps = noise.topk(20, largest=False).values * 2**24
    assert (steps > 0).all()
    assert (steps - steps.round()).abs().max() > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("vocab_size, width", [(128_256, 128_256), (151_665, 151_936)])
@pytest.mark.parametrize("spread", [1, 4])
def test_real_sizes_in_bfloat16(vocab_size, width, spread):
    torch.manual_seed(0)
    settings = [*SETTINGS, {"top_p": 0.95}, {"top_k": 1000}, {"top_k": 50_000, "top_p": 0.5}]
    logits = (torch.randn(300, width) * spread).bfloat16()
    logits[:, vocab_size:] = 100
    tokens, expected = sample_both_ways(logits, settings, vocab_size, "cuda")
    assert (tokens != expected).sum() <= 1  # a photo finish may round either way


@pytest.mark.gpu
def test_rows_beyond_two_to_the_31_elements():
    """K6"""
    storage = torch.empty(2**31 + 4096, dtype=torch.bfloat16, device="cuda")
    logits = storage.as_strided((3, 4096), (2**30, 1)).fill_(-100)
    logits[[0, 1, 2], [5, 6, 4095]] = 100
    zeros = torch.zeros(3, dtype=torch.int32, device="cuda")
    tokens = sample_tokens(logits, zeros, zeros, state_of([{"top_k": 5}], "cuda"), 4096)
    assert tokens.tolist() == [5, 6, 4095]
