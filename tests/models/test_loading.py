import json
import shutil

import pytest
import torch

from tests.support.checkpoints import change_config, change_tensors
from tests.support.engines import (
    assert_greedy_by_reference,
    generate,
    load_reference,
    logits_by_position,
    random_prompts,
    start_engine,
)
from tests.support.tiny_models import TINY, write_tiny_model
from tokenmill.errors import ModelError

(PROMPT,) = random_prompts([30])
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model")


def check(folder, reference):
    with start_engine(folder) as engine:
        assert_greedy_by_reference(reference, PROMPT, *generate(engine, [PROMPT], 4))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({UP: None}, f"no tensor {UP}"),
        ({UP: torch.zeros(112, 32)}, rf"{UP} has the shape \[112, 32\]"),
        ({UP: torch.zeros(112, 64).to(torch.float8_e4m3fn)}, f"{UP} is stored as torch.float8"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "account for: .*q_proj.bias"),
        ({"lm_head.weight": None}, "no tensor lm_head.weight"),
    ],
)
def test_faulty_tensor_is_named(folder, changes, message):
    """S9"""
    change_tensors(folder, changes)
    with pytest.raises(ModelError, match=message):
        start_engine(folder)


def test_stored_rope_frequencies_are_passed_over(folder):
    reference = load_reference(folder)
    change_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    check(folder, reference)


def test_shards(folder, tmp_path):
    reference = load_reference(folder)
    reference.save_pretrained(tmp_path / "shards", max_shard_size="60KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 3
    check(tmp_path / "shards", reference)


def test_stored_head_wins_over_a_config_that_calls_it_tied(folder):
    reference = load_reference(folder)
    change_config(folder, tie_word_embeddings=True)
    check(folder, reference)


def test_tied_weight_stored_as_the_head(tmp_path):
    folder = write_tiny_model(tmp_path, tie_word_embeddings=True)
    reference = load_reference(folder)
    weight = reference.lm_head.weight.data
    change_tensors(folder, {"model.embed_tokens.weight": None, "lm_head.weight": weight})
    check(folder, reference)


@pytest.mark.parametrize(
    "rope, context",
    [
        ({"rope_type": "linear", "factor": 4.0}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}, 1024),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
    ],
)
def test_context_of_a_stretched_rope(folder, rope, context):
    change_config(folder, rope_parameters=rope, model_type="ministral", head_dim=None)
    with start_engine(folder) as engine:
        assert engine.info.max_model_len == context


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}])
def test_old_and_new_rope_spellings_agree(tmp_path, scaling):
    """S10"""
    new = {"rope_theta": 77.0} | ({"rope_type": "linear", "factor": 2.0} if scaling else {})
    folder = write_tiny_model(tmp_path, rope_parameters=new)
    reference = load_reference(folder)
    change_config(folder, rope_parameters=None, rope_theta=77.0, rope_scaling=scaling)
    check(folder, reference)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"num_key_value_heads": 3}, "4 query heads on 3"),
        ({"rope_parameters": {"rope_theta": "1e6"}}, "rope_theta is '1e6'"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
    ],
)
def test_what_would_run_wrongly_is_refused(folder, changes, message):
    change_config(folder, **changes)
    with pytest.raises(ModelError, match=message):
        start_engine(folder, model_impl="native")


@pytest.mark.parametrize("quantized", [False, True])
def test_dummy_weights_need_a_config_alone(tmp_path, quantized, device):
    shape = TINY | {"model_type": "llama", "num_hidden_layers": 12}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    if quantized:
        section = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))

    def logits(seed):
        with start_engine(tmp_path, device, load_format="dummy", seed=seed) as engine:
            formats = {engine.info.weight_format, engine.info.kv_cache_format}
            assert formats == {"fp8" if quantized else "float32"}
            return logits_by_position(engine, PROMPT[:8])

    first = logits(seed=1)
    assert 0.5 < first.std() < 2
    assert len(first.argmax(dim=1).unique()) > 4
    assert torch.equal(first, logits(seed=1))
    assert not torch.equal(first, logits(seed=2))


def test_weights_outlive_their_files(folder):
    reference = load_reference(shutil.copytree(folder, folder.parent / "copy"))
    with start_engine(folder) as engine:
        path = folder / "model.safetensors"
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
        assert_greedy_by_reference(reference, PROMPT, *generate(engine, [PROMPT], 4))
