"""X1 and X2: what cannot be served exactly is refused, or runs unexported, with the reason."""

import json
import logging

import pytest
import torch
from transformers import AutoConfig
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from benchmarks.architectures import tiny_config
from tests.support.checkpoints import change_tensors
from tests.support.deployed import (
    answer_all,
    assert_as_transformers,
    start_deployed,
    write_architecture,
)
from tokenmill import LLM
from tokenmill.engine import trial
from tokenmill.errors import ModelError, SettingsError

FEW = {"num_hidden_layers": 2}


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    return write_architecture(tmp_path_factory.mktemp("phi3"), "phi3")


@pytest.mark.parametrize(
    "model_type, reason",
    [
        ("mamba", "it convolves over tokens|it has layers of type"),
        ("bloom", "attention interface"),
        ("roberta", "differs from transformers in prefill, from position 0 on"),
        ("marian", "its output layer has 58,101 rows, but its vocab_size is 256"),
    ],
)
def test_the_trial_refuses(model_type, reason):
    with pytest.raises(ModelError, match=f"cannot serve this {model_type}: .*({reason})"):
        trial.run_trial(tiny_config(model_type, 2))


def test_a_layer_that_mixes_tokens_is_found_at_full_size(monkeypatch):
    """It exports, and a lone prompt would match."""
    forward = Phi3MLP.forward
    monkeypatch.setattr(Phi3MLP, "forward", lambda mlp, x: forward(mlp, x) + 0.01 * x.cumsum(1))
    with pytest.raises(ModelError, match="differs from transformers"):
        trial.run_trial(AutoConfig.for_model("phi3", **FEW))


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_the_trial_leaves_quantization_out(key):
    cache = {"type": "float", "num_bits": 8, "dynamic": True}
    config = tiny_config("phi3", 1)
    setattr(config, key, {"quant_method": "compressed-tensors", "kv_cache_scheme": cache})
    assert trial.run_trial(config) < trial.TOLERANCE


def test_the_trial_notices_a_better_token_that_was_left_out():
    logits = torch.tensor([[0.0, 1.0, 2.0]])
    scores = {(0, 0): ([0, 1], logits[0].log_softmax(dim=0)[:2].tolist())}
    with pytest.raises(ModelError, match=r"off by up to 1$"):
        trial._compare(scores, [logits])


MUSICGEN = {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_decoder"}


@pytest.mark.parametrize(
    "model_type, parts, reason",
    [
        ("musicgen", MUSICGEN, "is not valid: Multiple valid text configs"),
        ("gemma3n_text", {}, "it has embeddings for each layer"),
    ],
)
def test_the_config_alone_rules_it_out(tmp_path, model_type, parts, reason):
    fields = {key: {"model_type": kind} for key, kind in parts.items()}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": model_type}))
    with pytest.raises(ModelError, match=reason):
        LLM(tmp_path, skip_tokenizer_init=True, device="cpu")


def test_a_trial_is_remembered_by_config_and_versions(phi3, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    tried, config = [], AutoConfig.from_pretrained(phi3)
    monkeypatch.setattr(trial, "run_trial", lambda *given: tried.append(given) or 0.0)
    for _ in range(2):
        trial.ensure_tried(config, False)
    trial.ensure_tried(AutoConfig.from_pretrained(phi3, sliding_window=5), False)
    monkeypatch.setattr(torch, "__version__", "9.0")
    trial.ensure_tried(config, False)
    assert len(tried) == 3


def test_a_trial_of_the_models_own_code_vouches_for_nothing_later(phi3, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    tried, config = [], AutoConfig.from_pretrained(phi3)
    monkeypatch.setattr(trial, "run_trial", lambda _, trusted: tried.append(trusted) or 0.0)
    for trusted in (True, False, True, False):
        trial.ensure_tried(config, trusted)
    assert tried == [True, False, True]


def test_a_failed_trial_stops_every_start(phi3, monkeypatch, tmp_path):
    def differ(*_):
        raise ModelError("it differs")

    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    monkeypatch.setattr(trial, "run_trial", differ)
    for _ in range(2):
        with pytest.raises(ModelError, match="it differs"):
            LLM(phi3, skip_tokenizer_init=True, device="cpu")


def test_a_branch_on_the_data_is_not_frozen(phi3, monkeypatch, caplog, device):
    forward = Phi3MLP.forward

    def branching(mlp, x):
        """While sites are looked for, the input is all zeros."""
        result = forward(mlp, x)
        return result if x.any() else x

    monkeypatch.setattr(Phi3MLP, "forward", branching)
    with caplog.at_level(logging.WARNING), start_deployed(phi3, device) as engine:
        assert_as_transformers(phi3, answer_all(engine))
    assert "runs unexported" in caplog.text and "data-dependent" in caplog.text


def test_a_model_that_counts_its_tokens_never_runs_unexported(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("only at the real size")

    monkeypatch.setattr("tokenmill.autodeploy.model.export_body", fail)
    with pytest.raises(ModelError, match="numbers its tokens itself"):
        start_deployed(write_architecture(tmp_path, "bart"))


@pytest.mark.parametrize("asked, context", [(None, 48), (64, 64)])
def test_longrope_has_one_set_of_factors_for_all_sequences(tmp_path, asked, context, caplog):
    """With the long ones, the reference is told that every sequence is long."""
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 48, "long_factor": [4.0] * 48}
    sizes = {"original_max_position_embeddings": 48, "max_position_embeddings": 192}
    folder = write_architecture(tmp_path, "phi3", rope_parameters=rope, **sizes)
    with start_deployed(folder, max_model_len=asked) as engine:
        assert engine.info.max_model_len == context
        answers = answer_all(engine)
    assert ("long factors" in caplog.text) == bool(asked)
    if asked:
        config = AutoConfig.from_pretrained(folder)
        config.rope_parameters["short_factor"] = rope["long_factor"]
        config.save_pretrained(folder)
    assert_as_transformers(folder, answers)


def test_a_model_that_picks_its_own_longrope_scale_takes_the_long_one(tmp_path):
    """PhiMoE picks by the step's last position, so a long neighbour could change an answer."""
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, "rope_theta": 1e4}
    rope |= {"short_factor": [1.5] * 64, "long_factor": [4.0] * 64}
    rope |= {"short_mscale": 1.0, "long_mscale": 1.3}
    folder = write_architecture(tmp_path, "phimoe", rope_parameters=rope)
    with start_deployed(folder, max_model_len=64) as engine:
        answers = answer_all(engine)
    config = AutoConfig.from_pretrained(folder)
    config.rope_parameters |= {"short_factor": [4.0] * 64, "short_mscale": 1.3}
    config.save_pretrained(folder)
    assert_as_transformers(folder, answers)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model.norm.weight": None}, "has no tensor model.norm.weight"),
        ({"model.extra.weight": torch.ones(2)}, "does not account for: model.extra.weight"),
    ],
)
def test_every_tensor_is_accounted_for(tmp_path, changes, message):
    folder = write_architecture(tmp_path, "phi3", num_hidden_layers=1)
    change_tensors(folder, changes)
    with pytest.raises(ModelError, match=message):
        start_deployed(folder)


def test_settings_that_rule_it_out(phi3):
    with pytest.raises(ModelError, match="Phi3ForCausalLM is not supported"):
        start_deployed(phi3, model_impl="native")
    with pytest.raises(SettingsError, match="needs a native model"):
        start_deployed(phi3, speculative_config={"model": "any"})
