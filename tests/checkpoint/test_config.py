import json
import math

import pytest
import torch
from transformers import LlamaConfig

from tokenmill.checkpoint.config import load_config
from tokenmill.checkpoint.generation import load_generation_config
from tokenmill.errors import ModelError

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4}
LINEAR = {"rope_type": "linear", "factor": 2.0}
OLD_SPELLING = {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}}
NEW_SPELLING = {"rope_parameters": {"rope_theta": 5e5, **LINEAR}}
BOTH_SPELLINGS = {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": LINEAR}


def load(folder, fields, overrides=None, *, encoding="utf-8", trust_remote_code=False):
    (folder / "config.json").write_text(json.dumps(fields), encoding=encoding)
    return load_config(folder, overrides=overrides, trust_remote_code=trust_remote_code)


@pytest.mark.parametrize("stored", [OLD_SPELLING, NEW_SPELLING, BOTH_SPELLINGS])
@pytest.mark.parametrize(
    "overrides, expected",
    [
        (None, (5e5, "linear", 2.0)),
        ({"rope_theta": 7e4}, (7e4, "linear", 2.0)),
        ({"rope_parameters": {"rope_theta": 7e4}}, (7e4, "linear", 2.0)),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, (5e5, "yarn", 4.0)),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, (5e5, "yarn", 4.0)),
        ({"rope_scaling": None}, (5e5, "default", None)),
    ],
)
def test_rope_means_the_same_in_every_spelling(tmp_path, stored, overrides, expected):
    """S10"""
    rope = load(tmp_path, LLAMA | stored, overrides).rope_parameters
    assert (rope["rope_theta"], rope["rope_type"], rope.get("factor")) == expected


def test_derived_values_follow_overrides(tmp_path):
    assert load(tmp_path, LLAMA, {"hidden_size": 128}).head_dim == 32
    stored = LLAMA | {"dtype": "bfloat16"}
    assert load(tmp_path, stored, {"torch_dtype": "float16"}).dtype == torch.float16

    qwen = {"model_type": "qwen2", "num_hidden_layers": 3, "layer_types": ["full_attention"] * 3}
    for layers in (2, 5):
        assert len(load(tmp_path, qwen, {"num_hidden_layers": layers}).layer_types) == layers
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}
    assert load(tmp_path, qwen, window).layer_types[1:] == ["full_attention", "sliding_attention"]


def test_overriding_part_of_a_sub_config_keeps_the_rest(tmp_path):
    stored = {"model_type": "llava", "text_config": LLAMA}
    text = load(tmp_path, stored, {"text_config": {"num_hidden_layers": 1}}).text_config
    assert (text.num_hidden_layers, text.hidden_size) == (1, 64)


def test_infinity_reads_as_transformers_saves_it(tmp_path):
    LlamaConfig(limits=[0.0, math.inf]).save_pretrained(tmp_path)
    config = load_config(tmp_path, overrides=None, trust_remote_code=False)
    assert config.limits == [0.0, math.inf]


def test_a_misspelt_override_is_reported(tmp_path, caplog):
    load(tmp_path, LLAMA, {"num_hiden_layers": 1, "num_hidden_layers": 1, "rope_theta": 1e4})
    assert len(caplog.messages) == 1 and "num_hiden_layers" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_loads(tmp_path, encoding):
    assert load(tmp_path, LLAMA, encoding=encoding).hidden_size == 64


@pytest.mark.parametrize(
    "content, message",
    [
        (None, r"no config\.json"),
        ('{"model_type": ', "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "no model_type"),
        ('{"model_type": "martian"}', "'martian' is not supported"),
        ('{"model_type": "llama", "hidden_size": "big"}', "hidden_size"),
    ],
)
def test_a_bad_config_says_why(tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(ModelError, match=message):
        load_config(tmp_path, overrides=None, trust_remote_code=False)


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    (tmp_path / "own.py").write_text(
        "from transformers import PreTrainedConfig\n"
        "class OwnConfig(PreTrainedConfig):\n    model_type = 'own'\n"
    )
    fields = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    with pytest.raises(ModelError, match="trust_remote_code"):
        load(tmp_path, fields)
    assert type(load(tmp_path, fields, trust_remote_code=True)).__name__ == "OwnConfig"


def test_generation_config_adds_its_eos_ids_and_sampling_defaults(tmp_path):
    """T4, T5"""
    config = load(tmp_path, LLAMA | {"eos_token_id": 5})
    assert load_generation_config(tmp_path, config).eos_ids == {5}

    stored = {"eos_token_id": [6, 7], "top_k": 1, "top_p": None, "num_beams": 4}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    generation = load_generation_config(tmp_path, config)
    assert (generation.eos_ids, generation.sampling) == ({5, 6, 7}, {"top_k": 1})
