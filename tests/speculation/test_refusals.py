"""Settings and heads that cannot work are refused at the start, with the cause."""

import json
import logging
from pathlib import Path

import pytest
import torch

from tests.support.drafts import head_tensors, layer_config, save_head, start_drafting, write_head
from tests.support.engines import generate, start_engine
from tests.support.tiny_models import write_tiny_model
from tokenmill.checkpoint.config import load_config
from tokenmill.config.settings import Settings, resolve_settings
from tokenmill.errors import ModelError, SettingsError
from tokenmill.runner.drafting.plan import DraftPlan

TAPS = "eagle_aux_hidden_state_layer_ids"
CONFIG = layer_config(draft_vocab_size=100, eagle_config={TAPS: [0, 1, 0]})


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("target"))


def refusal(target, head):
    with pytest.raises(ModelError) as raised, start_drafting(target, speculation={"model": head}):
        pass
    assert str(raised.value).startswith(f"cannot use the draft head {head!r}: ")
    return str(raised.value)


@pytest.mark.parametrize(
    "given, meant",
    [
        ({"model": "a/b"}, {"method": "eagle3", "model": "a/b"}),
        ({"model": "[ngram]", "prompt_lookup_max": 4}, {"method": "ngram", "prompt_lookup_max": 4}),
        (
            '{"method": "ngram", "num-speculative-tokens": "5"}',
            {"method": "ngram", "num_speculative_tokens": 5},
        ),
        (
            {"decoding_type": "Eagle", "max_draft_len": 3, "speculative_model_dir": Path("h")},
            {"method": "eagle3", "num_speculative_tokens": 3, "model": "h"},
        ),
        (
            {"decoding_type": "NGram", "max_matching_ngram_size": 2, "max_concurrency": 8},
            {"method": "ngram", "prompt_lookup_max": 2, "max_concurrency": 8},
        ),
    ],
    ids=str,
)
def test_each_spelling_is_understood(given, meant):
    settings = resolve_settings({"speculative_config": given})
    assert settings.speculative_config == meant
    assert Settings(speculative_config=settings.speculative_config) == settings


def test_a_key_without_effect_is_logged(caplog):
    with caplog.at_level(logging.WARNING):
        resolve_settings({"speculative_config": {"model": "h", "eagle3_one_model": False}})
    assert caplog.text.count("eagle3_one_model has no effect here") == 1


@pytest.mark.parametrize(
    "given, message",
    [
        ({}, 'give {"method": "ngram"}'),
        ("ngram", "must be a mapping"),
        ('{"method": ngram}', "speculative_config"),
        ({"method": "mtp"}, "method must be .*ngram.*eagle3"),
        ({"method": "eagle3"}, "eagle3 needs a model.*train-draft"),
        ({"method": "ngram", "model": "h"}, "ngram takes no model"),
        ({"method": "ngram", "num_speculative_token": 2}, "did you mean 'num_speculative_tokens'"),
        ({"method": "ngram", "num_speculative_tokens": 16}, "from 1 to 15"),
        ({"method": "ngram", "max_draft_len": 2, "num_speculative_tokens": 3}, "given twice"),
        ({"model": "h", "eagle_choices": [[0], [0, 0]]}, "one chain, not a tree"),
    ],
    ids=str,
)
def test_a_bad_setting(given, message):
    with pytest.raises(SettingsError, match=message):
        resolve_settings({"speculative_config": given})


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"hidden_size": 128}, "made for a hidden size of 128, but the target's is 64"),
        ({"target_hidden_size": 32}, "made for a hidden size of 32, but the target's is 64"),
        ({"vocab_size": 300}, "vocabulary of 300 tokens, but the target's has 256"),
        ({"draft_vocab_size": 999}, "draft_vocab_size is 999, but the target has only 256"),
        ({"draft_vocab_size": "all"}, "draft_vocab_size must be a positive whole number"),
        ({"eagle_config": {TAPS: [0, 1, 2]}}, "layers [0, 1, 2], but the target has 2 layers"),
        ({"eagle_config": {}}, "inputs of layers [2, 1, -1], but the target has 2 layers"),
        ({"eagle_config": {TAPS: "0,1"}}, "must be a list of whole numbers"),
        ({"eagle_config": [1]}, "eagle_config must be a JSON object"),
        ({"model_type": "deepseek_v3"}, "its layer is of type 'deepseek_v3'"),
        ({"speculators_model_type": "dflash"}, "only eagle3 is run"),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}}, "add up to 8"),
        ({"eagle_config": {TAPS: [0, 1]}}, "fc.weight"),
        ({"intermediate_size": 64}, "midlayer.mlp.gate_proj.weight"),
        ({"draft_vocab_size": 90}, "d2t"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit(target, tmp_path, fields, message):
    assert message in refusal(target, save_head(tmp_path, CONFIG | fields, head_tensors()))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"d2t": None}, "has no tensor d2t"),
        ({"d2t": torch.arange(156, 256)}, "d2t must hold offsets, not ids"),
        ({"lm_head.weight": None}, "has no tensor lm_head.weight"),
        ({"midlayer.mlp.up_proj.weight": None}, "has no tensor midlayer.mlp.up_proj.weight"),
        ({"layers.1.norm.weight": torch.ones(64)}, "several layers, but an EAGLE-3 head has one"),
        ({"extra.weight": torch.ones(64)}, "does not account for: extra.weight"),
    ],
    ids=lambda each: str(each)[:24],
)
@pytest.mark.parametrize("pickled", [False, True])
def test_tensors_that_do_not_fit(target, tmp_path, changes, message, pickled):
    tensors = {name: each for name, each in (head_tensors() | changes).items() if each is not None}
    assert message in refusal(target, save_head(tmp_path, CONFIG, tensors, pickled=pickled))


def test_a_head_of_the_first_eagle_is_told_apart(target, tmp_path):
    tensors = head_tensors(draft_vocab_size=256, taps=2)
    del tensors["midlayer.hidden_norm.weight"], tensors["lm_head.weight"], tensors["norm.weight"]
    config = layer_config(eagle_config={TAPS: [0, 1, 0]})
    assert "EAGLE-1 or EAGLE-2" in refusal(target, save_head(tmp_path, config, tensors))


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_no_code(target, tmp_path):
    tensors = head_tensors() | {"extra": Intruder(tmp_path / "ran")}
    assert "could run code" in refusal(target, save_head(tmp_path, CONFIG, tensors, pickled=True))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: data[: len(data) // 2], "truncated or damaged"),
        (lambda _: b"", "truncated or damaged"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_pickle(target, tmp_path, damage, message):
    head = save_head(tmp_path, CONFIG, head_tensors(), pickled=True)
    path = tmp_path / "pytorch_model.bin"
    path.write_bytes(damage(path.read_bytes()))
    assert message in refusal(target, head)


def test_safetensors_are_preferred_to_a_pickle(target, tmp_path):
    head = write_head(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"never opened")
    with start_drafting(target, speculation={"model": head}) as engine:
        assert len(generate(engine, [[1, 2]], 5)[0].tokens) == 5


def test_a_missing_head(target, tmp_path):
    assert "is not a folder" in refusal(target, str(tmp_path / "missing"))
    assert "has no config.json" in refusal(target, str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert "has no weights" in refusal(target, str(tmp_path))


def test_random_weights_need_only_a_config(target, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    speculation = {"model": str(tmp_path), "adaptive_depth": False}
    with start_drafting(target, speculation=speculation, load_format="dummy") as engine:
        generate(engine, [[1, 2]], 5)
        assert engine.stats().draft_tokens


def test_a_head_that_cannot_be_split(target, tmp_path):
    config = load_config(target, overrides=None, trust_remote_code=False)
    settings = Settings(tensor_parallel_size=8, speculative_config={"model": write_head(tmp_path)})
    with pytest.raises(SettingsError, match=r"is 8, but the draft head .* has 4 query heads"):
        DraftPlan(config, settings)


def test_a_cap_on_the_cache_that_leaves_no_room_for_drafts_is_named(target):
    sizes = {"max_model_len": 64, "kv_cache_max_tokens": 64}
    with pytest.raises(SettingsError, match=r"kv_cache_max_tokens, which must leave \d+ tokens"):
        start_engine(target, speculative_config={"method": "ngram"}, **sizes)
