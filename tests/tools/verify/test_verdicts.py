"""Models that are served rightly pass, and each way of serving one wrongly fails."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import change_tensors, tensors_of
from tests.support.marks import slow
from tests.support.tiny_models import SMOLLM, SMOLVLM, write_tiny_model
from tokenmill.layers import attention
from tokenmill.tools.verify import job, serving
from tokenmill.tools.verify.report import format_verification
from tokenmill.tools.verify.serving import Phase

LENGTH = 30
SMALL = {"device": "cpu", "dtype": "float32", "block_size": 8, "kv_cache_memory_bytes": 2**22}
ROUNDED = [
    {"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": "fp8"},
    slow({"dtype": "bfloat16"}),
    slow({"dtype": "float16"}),
    slow({"quantization": "fp8"}),
    slow({"kv_cache_dtype": "fp8"}),
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(serving, "_GREEDY", replace(serving._GREEDY, max_tokens=6))


def verify(model, length=LENGTH, **settings):
    return job.verify_model(str(model), SMALL | settings, None, length)


def failing(done):
    return {phase for phase in done.verdict.phases if not done.verdict.passes(phase)}


def scale_queries(monkeypatch, factor, where=lambda places: places.rows >= 0):
    attend = attention.paged_attention

    def wrongly(query, kv, places, *rest):
        query = torch.where(where(places)[:, None, None], query * factor, query)
        return attend(query, kv, places, *rest)

    monkeypatch.setattr(attention, "paged_attention", wrongly)


def test_a_right_model_passes_with_the_engine_gone_before_transformers_loads(llama, monkeypatch):
    layers, alive, load = [], [], job.load_stock
    build = attention.PagedAttention.__init__

    def building(layer, *args, **options):
        layers.append(weakref.ref(layer))
        build(layer, *args, **options)

    def loading(*args):
        alive.extend(each() is not None for each in layers)
        return load(*args)

    monkeypatch.setattr(attention.PagedAttention, "__init__", building)
    monkeypatch.setattr(job, "load_stock", loading)
    gc.disable()
    try:
        done = verify(llama)
    finally:
        gc.enable()

    assert alive == [False, False]
    assert done.matches
    positions = {phase: each.positions for phase, each in done.verdict.phases.items()}
    assert positions == {Phase.PREFILL: 30 + 11 + 3 + 1, Phase.DECODE: 4 * 5, Phase.PREFIX: 6}
    assert {each.agreement for each in done.verdict.phases.values()} == {1.0}


def test_a_slight_fault_at_one_position_is_found_there(llama, monkeypatch):
    scale_queries(monkeypatch, 1.01, lambda places: places.positions == 17)
    done = verify(llama)
    assert not done.matches
    assert "MISMATCH: first at position 17 (ragged prefill)" in format_verification(done)


def test_a_fault_in_decoding_alone_is_told_apart(llama, monkeypatch):
    scale_queries(monkeypatch, 1.05, lambda places: places.positions >= LENGTH)
    assert failing(verify(llama)) == {Phase.DECODE, Phase.PREFIX}


def test_a_wrong_token_fails_though_its_logits_are_right(llama, monkeypatch):
    monkeypatch.setattr(serving, "_GREEDY", replace(serving._GREEDY, logit_bias={7: 100}))
    done = verify(llama)
    assert Phase.DECODE in failing(done)
    assert done.verdict.phases[Phase.DECODE].agreement < 0.5


def test_logits_that_are_not_finite_fail(llama, monkeypatch):
    scale_queries(monkeypatch, torch.nan)
    done = verify(llama)
    assert not done.matches
    assert "MISMATCH" in format_verification(done)


@pytest.mark.parametrize("settings", ROUNDED, ids=str)
def test_rounding_passes_and_a_fault_under_it_fails(llama, settings, monkeypatch):
    assert verify(llama, **settings).matches
    scale_queries(monkeypatch, 3 if "fp8" in settings.values() else 1.1)
    assert not verify(llama, **settings).matches


@pytest.mark.slow
def test_a_near_tie_between_experts_may_go_either_way(tmp_path, monkeypatch):
    folder = write_tiny_model(tmp_path, "mixtral", num_hidden_layers=1)
    [(name, router)] = [each for each in tensors_of(folder).items() if ".gate." in each[0]]
    router[1] = router[0] * (1 + 1e-5)
    change_tensors(folder, {name: router})
    load = job.load_stock

    def with_the_twins_swapped(*args):
        model, missing = load(*args)
        own = next(weight for key, weight in model.named_parameters() if ".gate." in key)
        own[[0, 1]] = own[[1, 0]]
        return model, missing

    monkeypatch.setattr(job, "load_stock", with_the_twins_swapped)
    done = verify(folder, length=8)
    assert done.matches and done.flipped_ties

    router[1] = router[0] * 1.01  # no longer a tie
    change_tensors(folder, {name: router})
    assert not verify(folder, length=8).matches


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, config, settings",
    [
        ("gemma2", {"sliding_window": 12, "attn_logit_softcapping": 2.0}, {}),
        ("gemma2", {"hidden_size": 48}, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),
        ("gpt2", {}, {"quantization": "fp8"}),
        ("llama", {}, {"model_impl": "autodeploy"}),
        ("llama", {}, {"quantization": "nvfp4"}),
        ("llama", {}, {"tensor_parallel_size": 2}),
        ("llama", {}, {"speculative_config": {"method": "ngram"}}),
        ("llama4_text", {}, {"dtype": "bfloat16"}),
        ("granitemoe", {}, {"quantization": "fp8"}),
    ],
    ids=str,
)
def test_other_models_and_settings_pass(family, config, settings, tmp_path):
    done = verify(write_tiny_model(tmp_path, family, **config), length=100, **settings)
    assert done.matches, format_verification(done)


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM, SMOLVLM])
def test_real_models_pass_and_fail_with_a_fault(model, monkeypatch):
    settings = {"length": 100, "kv_cache_memory_bytes": 2**26}
    assert verify(model, **settings).matches
    scale_queries(monkeypatch, 1.001)
    assert not verify(model, **settings).matches


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": "fp8"},
    ],
    ids=str,
)
def test_on_a_gpu(llama, settings):
    done = verify(llama, length=200, device="cuda", **settings)
    assert done.matches, format_verification(done)
