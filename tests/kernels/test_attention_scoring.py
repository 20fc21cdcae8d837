"""The attention layer with a soft cap or sinks, against transformers' Gemma 2 and gpt-oss."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward as gemma2_attention
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward as oss_attention

from tests.support.numerics import ROUNDING, assert_same_activation, wanted_input
from tests.support.paged import CACHE_FORMATS, fill, plan_step, poisoned_cache
from tests.support.split import pretended
from tokenmill.checkpoint.reader import RandomReader
from tokenmill.config.settings import Settings
from tokenmill.config.window import Window
from tokenmill.errors import ModelError
from tokenmill.kernels.attention import reference
from tokenmill.kernels.fp8 import quantize_reference
from tokenmill.kernels.rope_cache import Positioning
from tokenmill.layers.attention import Heads, PagedAttention
from tokenmill.layers.batch import Batch
from tokenmill.layers.weights import Weights
from tokenmill.parallel.ranks import ALONE
from tokenmill.quant.readers import read_quantization

PADDING = 2
FEATURES = ["softcap", "sinks"]
PAGE_SIZE = 16


def make_layer(heads, device="cpu", dtype=torch.float32, ranks=ALONE, **options):
    quantization = read_quantization(Path(__file__).parent, None, Settings())
    weights = Weights(RandomReader(torch.device(device), dtype, seed=0), quantization, ranks=ranks)
    return PagedAttention(weights, 0, heads, positioning=Positioning(None), **options)


class Step:
    """Slots that it must not read hold NaN. Its scores reach well past the cap."""

    def __init__(self, feature, dtype, device, cache="plain", heads=(4, 2, 32), **options):
        torch.manual_seed(0)
        decodes, chunks = options.get("spans", ([140], [(62, 70)]))
        self.heads, self.window = Heads(*heads), options.get("window")
        self.scale, self.softcap, self.sinks = 2 * heads[2] ** -0.5, None, None
        if feature == "softcap":
            self.softcap = options.get("softcap", 3.0)
        elif feature == "sinks":  # from none at all to nearly all of the weight
            self.sinks = torch.linspace(1, 9, heads[0])[torch.randperm(heads[0])].bfloat16()
            self.sinks[0] = -torch.inf
        scoring = {"scale": self.scale, "softcap": self.softcap, "sinks": self.sinks}
        self.layer = make_layer(
            self.heads, device, dtype, options.get("ranks", ALONE), window=self.window, **scoring
        )
        own = self.layer.cache_spec.heads

        self.spans = [(length - 1, length) for length in decodes] + chunks
        pages = max(stop for _, stop in self.spans) // PAGE_SIZE + 1
        shape = {"rows": len(self.spans), "pages_per_row": pages, "heads": own.kv, "size": own.size}
        self.kv = poisoned_cache(cache, dtype, device, **shape, window=self.window)
        for row, (start, _) in enumerate(self.spans):
            fill(self.kv, row, 0, start)
        places, work = plan_step(self.kv, own.query, dtype, decodes, chunks, PADDING)
        self.batch = Batch(places, work, [self.kv])
        self.qkv = torch.randn(len(places.rows), own.query + 2 * own.kv, own.size).to(device, dtype)

    def run(self, wanted=None):
        feeds = wanted and SimpleNamespace(wanted_input=wanted)
        return self.layer(self.qkv.flatten(1), None, self.batch, feeds=feeds)

    def cached(self, row, stop):
        """Keys and values as stored, each [1, kv heads, positions, size]."""
        kv, pages = self.kv, self.kv.page_table[row].long()
        for cache, scale, token_scales in (
            (kv.keys, kv.key_scale, kv.key_token_scales),
            (kv.values, kv.value_scale, kv.value_token_scales),
        ):
            true = cache.view(torch.uint8)[pages].view(cache.dtype).double() * scale
            if token_scales is not None:
                true *= token_scales[pages, ..., None]
            yield true.transpose(0, 1).flatten(1, 2)[None, :, :stop].cpu()

    def by_transformers(self, own=slice(None)):
        """After `run`, which stores the step's own keys and values."""
        heads = self.layer.cache_spec.heads
        module = SimpleNamespace(num_key_value_groups=heads.query // heads.kv, training=False)
        queries = self.qkv[:-PADDING, : heads.query].double().cpu()
        queries, out = queries.split([stop - start for start, stop in self.spans]), []
        for row, (start, stop) in enumerate(self.spans):
            distance = torch.arange(start, stop)[:, None] - torch.arange(stop)
            hidden = (distance < 0) | (distance >= (self.window.size if self.window else stop))
            mask = torch.zeros(hidden.shape).double().masked_fill(hidden, -torch.inf)
            inputs = module, queries[row].transpose(0, 1)[None], *self.cached(row, stop), mask
            if self.sinks is None:
                attended, _ = gemma2_attention(*inputs, scaling=self.scale, softcap=self.softcap)
            else:
                module.sinks = self.sinks[own].double()
                attended, _ = oss_attention(*inputs, scaling=self.scale)
            out.append(attended[0].flatten(1))
        return torch.cat(out)

    def check(self, own=slice(None)):
        """Head by head, as those with a large sink add little to a token's norm."""
        got = self.run()[:-PADDING].double().cpu().unflatten(1, (-1, self.heads.size))
        want = self.by_transformers(own).view(got.shape)
        errors = (got - want).norm(dim=2) / want.norm(dim=2).clamp(min=1e-3)
        assert errors.max() < ROUNDING[self.qkv.dtype]


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("cache", CACHE_FORMATS)
@pytest.mark.parametrize("window", [None, Window(20)])
def test_reference(feature, cache, window, monkeypatch):
    monkeypatch.setattr(reference, "SCORES_AT_ONCE", 2000)
    spans = [1, 70, 33], [(0, 9), (60, 85)]
    Step(feature, torch.float32, "cpu", cache, (6, 2, 80), window=window, spans=spans).check()


@pytest.mark.parametrize("feature", FEATURES)
def test_kernels_on_split_decodes_and_chunks(feature, kernel_device, kernel_dtype):
    step = Step(feature, kernel_dtype, kernel_device, spans=([1, 140], [(62, 70)]))
    assert step.batch.work.decode_items[:, 2].max() > 1
    step.check()


@pytest.mark.parametrize(
    "feature, cache, heads, window",
    [
        ("softcap", "fixed scales", (2, 1, 256), None),
        ("softcap", "token scales", (3, 1, 96), Window(40)),
        ("sinks", "fixed scales", (3, 1, 80), Window(40)),  # the window leaves splits empty
        ("sinks", "token scales", (2, 1, 256), None),
        (None, "fixed scales", (1, 1, 96), None),
    ],
)
def test_kernels_on_fp8_caches_and_odd_sizes(feature, cache, heads, window, kernel_device):
    Step(feature, torch.float16, kernel_device, cache, heads, window=window).check()


def test_a_cap_far_above_the_scores_costs_no_precision(kernel_device):
    Step("softcap", torch.float32, kernel_device, heads=(2, 1, 32), softcap=50.0).check()


def test_scores_far_above_the_cap_do_not_overflow(kernel_device):
    step = Step("softcap", torch.float16, kernel_device, heads=(2, 1, 32))
    step.qkv[:, :2] *= 100
    step.check()


@pytest.mark.parametrize(
    "feature, output", [("softcap", "scale per token"), ("sinks", "fixed scale")]
)
def test_quantized_output(feature, output, kernel_device):
    step = Step(feature, torch.float16, kernel_device, heads=(3, 1, 96))
    wanted = wanted_input(output, kernel_device)
    got = step.run(wanted)
    want = step.by_transformers().float().to(kernel_device)
    want = quantize_reference(torch.cat([want, want[:PADDING]]), wanted, torch.float16)
    assert_same_activation(got, want, rows=slice(-PADDING))


def test_each_rank_keeps_its_own_sinks():
    for ranks in pretended(4):
        step = Step("sinks", torch.float32, "cpu", heads=(8, 2, 16), ranks=ranks)
        step.check(own=slice(2 * ranks.index, 2 * ranks.index + 2))


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"softcap": 0.0}, "soft cap .* not 0.0"),
        ({"softcap": float("nan")}, "soft cap .* not nan"),
        ({"sinks": torch.zeros(2)}, r"4 query heads .* \[2\]"),
    ],
)
def test_bad_values_are_refused(options, cause):
    with pytest.raises(ModelError, match=cause):
        make_layer(Heads(4, 2, 16), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", CACHE_FORMATS)
@pytest.mark.parametrize(
    "feature, heads, window",
    [
        ("softcap", (16, 8, 256), Window(4096)),
        ("softcap", (32, 16, 128), None),
        ("sinks", (64, 8, 64), Window(128)),
        ("sinks", (16, 2, 128), None),
        ("sinks", (64, 8, 64), None),
        (None, (32, 32, 80), None),
        (None, (32, 32, 96), None),
    ],
)
@pytest.mark.parametrize("spans", [([9000], []), ([*range(1, 600, 2)], [(0, 300), (500, 600)])])
def test_real_models_heads(feature, heads, window, cache, spans):
    options = {"window": window, "spans": spans, "softcap": 50.0}
    Step(feature, torch.bfloat16, "cuda", cache, heads, **options).check()
