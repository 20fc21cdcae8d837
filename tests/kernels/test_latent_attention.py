"""Both forms of latent attention, against plain attention in float64 on projected latents."""

import pytest
import torch

from tests.support.latent import fill_latents, plan_latent_step, poisoned_latents
from tests.support.numerics import ROUNDING, relative_error
from tokenmill.kernels.fp8 import FP8
from tokenmill.kernels.latent import latent_attention, parts, shares, slices
from tokenmill.kernels.latent.absorbed import absorbed_attention
from tokenmill.kernels.latent.parts import Part, attend_part
from tokenmill.kernels.latent.widths import Queries, Widths
from tokenmill.kernels.launch import forcing_triton, posing_as

AWKWARD = Widths(heads=3, rank=40, plain=24, rope=12, value=20)
SCALE = 0.11


def real_widths(heads):
    return Widths(heads, rank=512, plain=128, rope=64, value=128)


def plain_attention(queries, up, latents, keys, start):
    """For one sequence, whose queries are at positions from `start` on; a head at a time."""
    plain, rotated = (each.double() for each in queries)
    positions = torch.arange(len(latents), device=up.device)
    is_later = positions > positions[start:, None]
    heads = []
    for head, weight in enumerate(up.double()):
        own, values = (latents @ weight.T).tensor_split([plain.shape[2]], dim=1)
        scores = SCALE * (plain[:, head] @ own.T + rotated[:, head] @ keys.T)
        heads.append(scores.masked_fill(is_later, -torch.inf).softmax(dim=1) @ values)
    return torch.cat(heads, dim=1)


def check_step(widths, dtype, is_fp8, device, lengths, absorbed=(), expanded=(), page_size=16):
    spans = [(length - 1, length) for length in lengths] + [*absorbed, *expanded]
    size = {"rows": len(spans), "length": max(stop for _, stop in spans), "page_size": page_size}
    kv = poisoned_latents(widths, FP8 if is_fp8 else dtype, device, **size)
    padding = 0 if expanded else 3
    places, *work = plan_latent_step(kv, widths, dtype, lengths, absorbed, expanded, padding)
    query = torch.randn(len(places.rows), widths.heads, widths.plain + widths.rope, device=device)
    query[places.rows < 0] = torch.nan
    query = query.to(dtype)
    queries = Queries(query[..., : widths.plain], query[..., widths.plain :].contiguous())
    up = torch.randn(widths.heads, widths.plain + widths.value, widths.rank, device=device)
    up = (up * widths.rank**-0.5).to(dtype)
    contexts = [fill_latents(kv, row, stop) for row, (_, stop) in enumerate(spans)]

    got = latent_attention(queries, up, kv, places, *work, SCALE)

    for row, (start, _) in enumerate(spans):
        own = places.rows == row
        want = plain_attention([each[own] for each in queries], up, *contexts[row], start)
        # The projections round too, and the softmax magnifies the error of a score.
        assert relative_error(got[own], want) < 2 * ROUNDING[dtype], spans[row]
    return got[places.rows >= 0]


MIXED = {
    "lengths": [1, 330, 17],
    "absorbed": [(0, 7), (250, 263)],
    "expanded": [(0, 5), (70, 205), (0, 40)],
}


@pytest.fixture
def small_slices(monkeypatch):
    """M2: slices end inside tiles of queries, so that some queries see no key of the next."""
    monkeypatch.setattr(slices, "SLICE_KEYS", 96)


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("is_fp8", [False, True])
def test_kernels_in_a_mixed_step(is_fp8, kernel_dtype, kernel_device):
    """M1"""
    if (kernel_dtype, kernel_device) == (torch.float32, "cpu"):
        pytest.skip("its small tiles take the interpreter long; the tests below use them")
    check_step(AWKWARD, kernel_dtype, is_fp8, kernel_device, **MIXED)


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("is_fp8", [False, True])
def test_references_in_a_mixed_step(is_fp8, device, monkeypatch):
    for module in ("absorbed", "expanded"):
        monkeypatch.setattr(f"tokenmill.kernels.latent.{module}.PART_KEYS", 50)
    monkeypatch.setattr("tokenmill.kernels.latent.absorbed.PART_TOKENS", 8)
    torch.manual_seed(0)
    with forcing_triton(False):
        check_step(AWKWARD, torch.float32, is_fp8, device, **MIXED)


def test_heads_beyond_one_tile(kernel_device):
    widths = Widths(heads=17, rank=16, plain=8, rope=4, value=8)
    check_step(widths, torch.float32, False, kernel_device, [150], [(3, 5)], [(2, 9)], page_size=4)


def test_chunk_that_is_split_between_its_own_tokens(kernel_device, monkeypatch):
    """M2: the last part holds no key that the chunk's first tokens may see."""
    monkeypatch.setattr(shares, "MIN_SHARE_KEYS", 16)
    monkeypatch.setattr(shares, "ITEM_KEYS", 1)
    check_step(AWKWARD, torch.float32, False, kernel_device, [], [(30, 35)])


def test_lengths_may_be_upper_bounds(kernel_device):
    """M2: all parts but the first turn out to be empty."""
    kv = poisoned_latents(AWKWARD, torch.float32, kernel_device, rows=1, length=16)
    fill_latents(kv, 0, 9)
    places, exact, _ = plan_latent_step(kv, AWKWARD, torch.float32, [9])
    _, generous, _ = plan_latent_step(kv, AWKWARD, torch.float32, [600])
    query, rotated = (torch.randn(1, 3, size, device=kernel_device) for size in (40, 12))

    got, want = (absorbed_attention(query, rotated, kv, places, w, 0.1) for w in (generous, exact))
    assert generous.counts[2] == 1
    torch.testing.assert_close(got, want)


def test_merging_empty_parts_gives_them_no_weight():
    """M2"""
    scores, values = torch.randn(2, 3, 4), torch.randn(4, 5)
    empty, full = (attend_part(scores, values, distance, 1.0) for distance in (-9, 9))
    assert (empty.log == parts.NO_KEYS).all()
    merged = empty.merge(empty).merge(full)
    torch.testing.assert_close(merged, Part(scores.softmax(dim=2) @ values, full.log))


@pytest.mark.gpu
@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(
    "step",
    [
        {"lengths": [40_000]},
        {"lengths": [1, 9000, *range(30, 3000, 97)]},
        {"lengths": [5000, 3], "absorbed": [(20_000, 20_019), (0, 33)]},
        {"lengths": [700], "absorbed": [(9, 12)], "expanded": [(0, 300), (16_000, 16_700)]},
    ],
    ids=["one long", "decodes", "short chunks", "long chunks"],
)
def test_real_widths(step, heads, is_fp8):
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(check_step(real_widths(heads), torch.bfloat16, is_fp8, "cuda", **step))
    assert torch.equal(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("heads, page_size", [(5, 256), (20, 1), (96, 64)])
def test_heads_that_do_not_fill_their_tiles(heads, page_size, is_fp8):
    torch.manual_seed(0)
    for chunks in ([], [(700, 730)]):
        step = {"lengths": [1, 64, 65, 3000], "absorbed": chunks, "page_size": page_size}
        check_step(real_widths(heads), torch.float16, is_fp8, "cuda", **step)


@pytest.mark.gpu
@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("capability, heads", [(80, 16), (89, 16), (89, 128)])
def test_real_widths_with_the_kernels_of_other_cards(capability, heads, is_fp8):
    torch.manual_seed(0)
    with posing_as(capability):
        check_step(real_widths(heads), torch.bfloat16, is_fp8, "cuda", [1, 700, 3000], page_size=32)


@pytest.mark.gpu
@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("form", ["absorbed", "expanded"])
def test_sums_do_not_drift_over_a_long_context(form, is_fp8):
    """Equal scores and positive values: any truncation shows as a mean that is too low."""
    torch.manual_seed(0)
    widths, dtype, length, tokens = real_widths(16), torch.float16, 131_072, 600
    kv = poisoned_latents(widths, FP8 if is_fp8 else dtype, "cuda", rows=1, length=length)
    latents, _ = fill_latents(kv, 0, length, mean=3.0)
    # So many tiles of queries that no context is cut short by sharing it out.
    step = plan_latent_step(kv, widths, dtype, [], **{form: [(length - tokens, length)]})
    queries = Queries(*(torch.zeros(tokens, 16, n, dtype=dtype, device="cuda") for n in (128, 64)))
    up = torch.eye(256, 512, dtype=dtype, device="cuda").repeat(16, 1, 1)

    got = latent_attention(queries, up, kv, *step, SCALE).view(tokens, 16, 128)

    counts = torch.arange(1, length + 1, device="cuda")[:, None]
    want = (latents[:, 128:256].cumsum(dim=0) / counts)[-tokens:, None].to(dtype)
    assert abs((got.double() / want).mean().item() - 1) < 2e-4
