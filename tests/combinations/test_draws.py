"""Features together give what the plain run of that model and format gives.

`TOKENMILL_TEST_SEED` makes the slow tests and those on a GPU draw other combinations.
"""

import os
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import pytest

from tests.combinations.checks import Comparison, broken_rules, idle_features
from tests.combinations.draws import (
    EXACT,
    FP8_FORMATS,
    NEEDS,
    VALUES,
    Draw,
    can_meet,
    covering,
    pairs_in,
)
from tests.combinations.models import write_model
from tests.combinations.runs import run, settings_of
from tests.combinations.traffic import waves_of

SEED = int(os.environ.get("TOKENMILL_TEST_SEED", "0"))
# Rounding can hide a small fault, so every pair also meets where nothing is rounded.
EXACT_DRAWS = covering(VALUES | EXACT, SEED)
DRAWS = covering(VALUES, SEED)

_busy = partial(
    Draw, chunk=24, reuse=True, preemption=True, grammar=True, graphs=True, overlap=True
)
_FP8 = {"dtype": "bfloat16", "fp8_activations": True, "fp8_kv": True}
QUICK_DRAWS = [
    _busy("ministral", "int4", drafts="eagle3", chunk=7, page=4),
    _busy("qwen2_5_vl", "fp8_static", drafts="ngram", images=True, **_FP8),
    _busy("deepseek_v3", "fp8_blocks", drafts="ngram", expanded=True, ranks="tensor"),
    _busy("llama4", drafts="eagle3", images=True, ranks="attention_dp", balancing=True),
    _busy("olmoe", "nvfp4", drafts="ngram"),
]

# To compile few kernels, a family keeps one format. Two ranks on one card have no graphs.
_GPU_FORMATS = {
    "llama": "fp8_static",
    "ministral": "int4",
    "qwen2_5_vl": "fp8",
    "mixtral": "fp8_static",
    "qwen2_moe": "nvfp4",
    "deepseek_v3": "fp8_blocks",
}
_FIXED_ON_GPU = {"format": ("plain",), "dtype": ("bfloat16",), "page": (16,), "ranks": (None,)}
_FIXED_ON_GPU |= {"balancing": (False,), "fp8_activations": (False,), "graphs": (True,)}


def _in_gpu_format(draw):
    format = _GPU_FORMATS.get(draw.family, "plain")
    return replace(draw, format=format, dtype="bfloat16", fp8_activations=format in FP8_FORMATS)


GPU_DRAWS = [
    _busy("ministral", drafts="eagle3"),
    _busy("llama4", drafts="ngram", images=True),
    *map(
        _in_gpu_format,
        [
            _busy("llama", drafts="eagle3", ranks="tensor"),
            _busy("llama4", drafts="ngram", images=True, ranks="expert", balancing=True),
            _busy("deepseek_v3", drafts="eagle3", ranks="attention_dp", balancing=True),
            *covering(VALUES | _FIXED_ON_GPU, SEED),
        ],
    ),
]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda *kind: write_model(tmp_path_factory.mktemp("-".join(kind)), *kind))


@pytest.fixture
def check(model_of, record_property):
    def check(draw, device):
        print(repr(draw), settings_of(draw, Path(), device), sep="\n")  # shown if it raises
        folder = model_of(draw.family, draw.format)
        waves = waves_of(draw, folder)
        outcome = run(draw, folder, waves, device)
        comparison = Comparison(draw, folder, waves, outcome.answers)
        record_property("error and gap", (comparison.error, comparison.gap))
        faults = [
            *idle_features(draw, outcome, device),
            *broken_rules(folder, [each for wave in waves for each in wave], outcome.answers),
            *comparison.differences(),
        ]
        if faults:
            facts = repr(draw), outcome.info, outcome.stats
            lines = [*faults, "", *facts, *outcome.seen, *comparison.describe()]
            pytest.fail("\n".join(map(str, lines)), pytrace=False)

    return check


@pytest.mark.parametrize("draw", QUICK_DRAWS, ids=str)
def test_many_features_at_once(check, draw):
    check(draw, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("draw", EXACT_DRAWS + DRAWS, ids=str)
def test_every_pair_of_features(check, draw):
    check(draw, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("draw", GPU_DRAWS, ids=str)
def test_on_a_gpu(check, draw):
    check(draw, "cuda")


@pytest.mark.parametrize("values, draws", [(VALUES, DRAWS), (VALUES | EXACT, EXACT_DRAWS)])
def test_the_draws_hold_every_pair_that_can_meet(values, draws):
    bound = sorted({name for (one, _), other, _ in NEEDS for name in (one, other)})
    every = (dict(zip(bound, each, strict=True)) for each in product(*map(values.get, bound)))
    possible = set().union(*map(pairs_in, filter(can_meet, every)))
    for free in values.keys() - bound:
        for other in values.keys() - {free}:
            pairs = product(values[free], values[other])
            possible |= {frozenset([(free, a), (other, b)]) for a, b in pairs}
    assert set().union(*(pairs_in(asdict(draw)) for draw in draws)) == possible
