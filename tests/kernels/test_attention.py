import numpy as np
import pytest
import torch

from tests.support.numerics import (
    OUTPUT_FORMATS,
    ROUNDING,
    assert_same_activation,
    relative_error,
    wanted_input,
)
from tests.support.paged import CACHE_FORMATS, fill, plan_step, poisoned_cache
from tests.support.windows import attended, chunks_of
from tokenmill.config.window import Window
from tokenmill.kernels.attention import paged_attention
from tokenmill.kernels.attention.reference import paged_attention_reference
from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.attention.work import AttentionPlanner
from tokenmill.kernels.fp8 import quantize_reference
from tokenmill.kernels.launch import posing_as

PADDING = 3


class Step:
    """Every slot that the step must not read holds NaN, and so do the padding queries (K5)."""

    def __init__(self, decodes, chunks, dtype, device, cache="plain", heads=(4, 2, 32), **options):
        query_heads, kv_heads, size = heads
        self.spans = [(length - 1, length) for length in decodes] + chunks
        pages = max(stop for _, stop in self.spans) // options.get("page_size", 16) + 1
        shape = {"rows": len(self.spans), "pages_per_row": pages, "heads": kv_heads, "size": size}
        self.kv = kv = poisoned_cache(cache, dtype, device, **shape, **options)
        self.firsts = [attended(start, kv.window).start for start, _ in self.spans]
        self.truth = [fill(kv, row, self.firsts[row], s[1]) for row, s in enumerate(self.spans)]
        self.places, self.work = plan_step(kv, query_heads, dtype, decodes, chunks, PADDING)
        self.query = torch.randn(len(self.places.rows), query_heads, size, device=device).to(dtype)
        self.query[-PADDING:] = torch.nan
        self.scoring = Scoring(2 * size**-0.5)

    def run(self, wanted=None):
        return paged_attention(self.query, self.kv, self.places, self.work, self.scoring, wanted)

    def reference(self):
        return paged_attention_reference(self.query, self.kv, self.places, self.scoring)

    def by_the_definition(self):
        queries, out = iter(self.query.double()), []
        for span, first, truth in zip(self.spans, self.firsts, self.truth, strict=True):
            truth = truth.double().repeat_interleave(self.query.shape[1] // self.kv.kv_heads, dim=1)
            for position in range(*span):
                start = attended(position, self.kv.window).start
                keys, values = truth[:, :, start - first : position + 1 - first]
                scores = torch.einsum("hd,hnd->hn", next(queries), keys) * self.scoring.scale
                out.append(torch.einsum("hn,hnd->hd", scores.softmax(-1), values).flatten())
        return torch.stack(out)

    def check_kernels(self):
        got, want = self.run()[:-PADDING].double(), self.reference()[:-PADDING].double()
        worst_token = ((got - want).norm(dim=1) / want.norm(dim=1)).max()
        assert worst_token < ROUNDING[self.query.dtype]


@pytest.mark.parametrize("cache", CACHE_FORMATS)
@pytest.mark.parametrize("window", [None, Window(20), chunks_of(20)])
def test_reference_matches_the_definition(cache, window):
    step = Step([1, 70, 33, 2500], [(0, 9), (30, 61)], torch.float32, "cpu", cache, window=window)
    assert relative_error(step.reference()[:-PADDING], step.by_the_definition()) < 1e-5


@pytest.mark.parametrize("cache", CACHE_FORMATS)
def test_mixed_step(cache, kernel_device, kernel_dtype):
    """Q1: the fixed scales are 0.05 and 3."""
    chunks = [(0, 70), (125, 140), (5, 6)]
    Step([1, 64, 65], chunks, kernel_dtype, kernel_device, cache).check_kernels()


@pytest.mark.parametrize("cache", CACHE_FORMATS[1:])
def test_fp8_cache_before_ada(cache, kernel_device, kernel_dtype):
    """Q4"""
    with posing_as(80):
        Step([1, 65], [(20, 60)], kernel_dtype, kernel_device, cache).check_kernels()


@pytest.mark.parametrize("cache", ["plain", "token scales"])
@pytest.mark.parametrize("window", [None, Window(40), chunks_of(1000)])
def test_split_decodes_twice_over(cache, window, kernel_device):
    step = Step([7, 1700, 300], [], torch.float16, kernel_device, cache, window=window)
    assert step.work.decode_items[:, 2].max() > 4
    step.check_kernels()
    step.query[:-PADDING].normal_()  # the counters must be ready for the next launch
    step.check_kernels()


@pytest.mark.parametrize("window", [*map(Window, [1, 24, 100]), *map(chunks_of, [1, 24, 192])])
def test_a_window_reads_no_freed_page(window, kernel_device):
    """L1"""
    chunks = [(0, 50), (350, 400)]
    Step([3, 192, 193, 200], chunks, torch.float16, kernel_device, window=window).check_kernels()


@pytest.mark.parametrize(
    "heads, page_size",
    [((9, 3, 64), 32), ((7, 1, 80), 1), ((2, 2, 256), 128), ((24, 1, 16), 4), ((2, 1, 8), 16)],
)
def test_awkward_heads_and_pages(heads, page_size, kernel_device):
    step = Step([300], [(60, 85)], torch.float16, kernel_device, heads=heads, page_size=page_size)
    step.check_kernels()


@pytest.mark.parametrize(
    "cache, window, heads, page_size",
    [
        ("fixed scales", None, (4, 1, 128), 32),
        ("fixed scales", Window(45), (9, 1, 34), 64),
        ("token scales", chunks_of(40), (6, 2, 80), 32),
        ("token scales", None, (2, 2, 16), 8),
    ],
    ids=str,
)
@pytest.mark.parametrize("more", [0, 60])
def test_many_decodes_from_fp8(cache, window, heads, page_size, more, kernel_device):
    """Values of 32 channels or more travel in pairs, and a tile may lie within one page."""
    options = {"window": window, "page_size": page_size}
    Step(
        [1, 32, 33, 97, 300, *[2] * more], [], torch.float16, kernel_device, cache, heads, **options
    ).check_kernels()


@pytest.mark.parametrize("output", OUTPUT_FORMATS[1:])
def test_quantized_output(output, kernel_device):
    step = Step([5, 600], [(0, 20)], torch.float16, kernel_device, heads=(6, 2, 32))
    wanted = wanted_input(output, kernel_device)
    want = quantize_reference(step.reference(), wanted, torch.float16)
    assert_same_activation(step.run(wanted), want, rows=slice(-PADDING))


def test_more_tiles_than_programs(kernel_device):
    Step([], [(i, i + 2) for i in range(20)], torch.float16, kernel_device).check_kernels()


def test_plans_stay_within_their_capacity():
    random = np.random.default_rng(0)
    planner = AttentionPlanner(8, 2, 16, torch.float16, torch.float16, torch.device("cpu"))
    scratch = planner.work(*[None] * 3).partials
    for _ in range(300):
        lengths = np.exp(random.uniform(0, 13, random.integers(1, 30))).astype(np.int32)
        items = planner.decode_items(lengths)
        assert len(items) <= planner.decode_capacity(len(lengths))
        assert (items[len(scratch) :, 2] == 1).all()
        chunks = [(start, start + random.integers(1, 200)) for start in lengths]
        tokens = sum(stop - start for start, stop in chunks)
        assert len(planner.prefill_tiles(0, chunks)) <= planner.prefill_capacity(
            tokens, len(chunks)
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "cache, window, heads, page_size, dtype",
    [
        ("plain", None, (4, 4), 1, torch.float16),
        ("plain", Window(1), (8, 2), 16, torch.bfloat16),
        ("fixed scales", Window(200), (7, 1), 256, torch.bfloat16),
        ("fixed scales", chunks_of(256), (10, 2), 32, torch.float16),
        ("token scales", chunks_of(24), (24, 1), 4, torch.bfloat16),
        ("token scales", None, (16, 8), 32, torch.float16),
    ],
    ids=str,
)
def test_prefill_with_heads_of_128(cache, window, heads, page_size, dtype):
    """Hopper has a kernel of its own for these, whose tiles have 128 keys."""
    edges = [(start, start + 3) for start in (0, 125, 126, 127, 128, 254, 255)]
    chunks = [(0, 700), (1000, 1301), (511, 512), *edges]
    options = {"window": window, "page_size": page_size}
    Step([9], chunks, dtype, "cuda", cache, (*heads, 128), **options).check_kernels()


@pytest.mark.gpu
@pytest.mark.parametrize("output", OUTPUT_FORMATS[1:3])
def test_quantized_output_with_heads_of_128(output):
    step = Step([5, 600], [(0, 200)], torch.bfloat16, "cuda", "fixed scales", (8, 2, 128))
    wanted = wanted_input(output, "cuda")
    want = quantize_reference(step.reference(), wanted, torch.bfloat16)
    assert_same_activation(step.run(wanted), want, rows=slice(-PADDING))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", CACHE_FORMATS)
@pytest.mark.parametrize(
    "decodes, chunks",
    [([100_000], []), ([*range(1, 1500, 5), 9000], [(0, 1000), (5000, 5300)])],
    ids=["one long", "many"],
)
def test_llama_8b_heads_repeatably(decodes, chunks, cache):
    step = Step(decodes, chunks, torch.bfloat16, "cuda", cache, (32, 8, 128), page_size=32)
    step.check_kernels()
    first = step.run()[:-PADDING]
    assert all(torch.equal(step.run()[:-PADDING], first) for _ in range(200))
