"""Each row of the table in docs/combinations.md is refused at start-up, in the words it quotes."""

import logging
import re
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import change_tensors, tensors_of
from tests.support.drafts import layer_config, save_head
from tests.support.tiny_models import OF_FAMILY, TINY
from tests.support.vision import write_tiny_llama4, write_tiny_qwen_vl
from tokenmill import LLM
from tokenmill.checkpoint.layout import MODELOPT_STATE
from tokenmill.config.settings import resolve_settings
from tokenmill.engine import trial
from tokenmill.engine.startup import Startup
from tokenmill.errors import ModelError, SettingsError
from tokenmill.runner.timing import PhaseTimer

PAGE = Path(__file__).parents[2] / "docs" / "combinations.md"
FP8 = {"quantization_config": {"quant_method": "fp8"}}
TWO = {"tensor_parallel_size": 2}
DEPLOYED = {"model_impl": "autodeploy"}


def tiny_config(family="llama", **changes):
    return AutoConfig.for_model(family, **TINY | OF_FAMILY.get(family, {}) | changes)


def config_alone(family="llama", beside=None, **changes):
    """With no weights to read, a refusal must come before them."""

    def write(folder):
        tiny_config(family, **changes).save_pretrained(folder)
        if beside:
            (folder / beside).touch()
        return folder

    return write


def in_memory(**changes):
    return lambda _: AutoModelForCausalLM.from_config(tiny_config(**changes))


def gemma3_config(folder):
    AutoConfig.for_model("gemma3", text_config=TINY).save_pretrained(folder)
    return folder


def llama4_config(folder):
    (write_tiny_llama4(folder) / "model.safetensors").unlink()
    return folder


def without_tower(folder):
    names = [name for name in tensors_of(write_tiny_qwen_vl(folder)) if "visual" in name]
    change_tensors(folder, dict.fromkeys(names))
    return folder


def head(method="eagle3", **fields):
    """Its config's fields; `refusal_of` writes it."""
    return {"speculative_config": {"method": method, "model": fields}}


LLAMA, MIXTRAL = config_alone(), config_alone("mixtral")
# By the table's first column: models, each with its settings.
CASES = {
    "AutoDeploy and an EAGLE-3 head": [
        (config_alone("gemma2"), head()),
        (LLAMA, DEPLOYED | head()),
    ],
    "AutoDeploy and settings that ask for images": [
        (gemma3_config, {"limit_mm_per_prompt": {"image": 2}}),
        (llama4_config, DEPLOYED | {"mm_processor_kwargs": {"max_patches": 2}}),
    ],
    '`model_impl="native"` and an architecture with no native file': [
        (config_alone("gemma2"), {"model_impl": "native"})
    ],
    '`model_impl="native"` and a model saved with ModelOpt\'s quantizers': [
        (config_alone(beside=MODELOPT_STATE), {"model_impl": "native"})
    ],
    "`quantization` and a checkpoint in another format": [
        (config_alone(**FP8), {"quantization": "nvfp4"}),
        (config_alone(**FP8), DEPLOYED | {"quantization": "nvfp4"}),
    ],
    "`ngram` drafts and a head": [(LLAMA, head("ngram"))],
    "A head and a model of another hidden size or vocabulary": [
        (LLAMA, head(hidden_size=32)),
        (LLAMA, head(vocab_size=300)),
    ],
    "Ranks that do not divide a native model's heads or widths": [
        (LLAMA, {"tensor_parallel_size": 3}),
        (config_alone(intermediate_size=111), TWO),
    ],
    "Ranks that would cut a block of 4-bit weights": [
        (LLAMA, TWO | {"quantization": "nvfp4"}),
        (MIXTRAL, TWO | {"quantization": "nvfp4"}),
    ],
    "Ranks that do not divide a head": [(LLAMA, TWO | head(intermediate_size=95))],
    "Whole experts, and ranks that do not divide their slots": [
        (MIXTRAL, {"tensor_parallel_size": 4, "enable_expert_parallel": True}),
        (MIXTRAL, DEPLOYED | {"tensor_parallel_size": 4, "enable_attention_dp": True}),
        (MIXTRAL, TWO | {"eplb_config": {"num_redundant_experts": 1}}),
    ],
    "`data_parallel_size` and `tensor_parallel_size`, both above 1": [
        (LLAMA, TWO | {"data_parallel_size": 2})
    ],
    "Experts that are both dealt out and split": [
        (MIXTRAL, {"tensor_parallel_size": 4, "moe_expert_parallel_size": 2})
    ],
    "Split experts, and attention DP or balancing": [
        (MIXTRAL, TWO | {"moe_tensor_parallel_size": 2, name: True})
        for name in ("enable_attention_dp", "enable_eplb")
    ],
    "A model in memory and several ranks": [(in_memory(), TWO)],
    'A model in memory and `model_impl="native"`': [(in_memory(), {"model_impl": "native"})],
    "A model in memory, and `revision` or `hf_overrides`": [
        (in_memory(), {"revision": "main"}),
        (in_memory(), {"hf_overrides": {"rms_norm_eps": 0.1}}),
    ],
    "A model in memory that was loaded from a quantized checkpoint": [(in_memory(**FP8), {})],
    "Images and a checkpoint without its vision tower": [(without_tower, {})],
    "Drafts and a KV cache that only just holds `max_model_len`": [
        (
            LLAMA,
            {"load_format": "dummy", "max_model_len": 64, "kv_cache_max_tokens": 64}
            | {"speculative_config": {"method": "ngram"}},
        )
    ],
}


def quoted_errors():
    section = PAGE.read_text().partition("## What is refused")[2].partition("\n## ")[0]
    _, *rows = re.findall(r"^\| (.+?) \| (.+?) \|", section, re.MULTILINE)
    return {combination: words.strip("`") for combination, words in rows}


def refusal_of(folder, make_model, settings):
    model = make_model(folder / "model")
    settings = {"device": "cpu", "skip_tokenizer_init": True} | settings
    if (drafts := settings.get("speculative_config", {})).get("model") is not None:
        taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 0]}
        written = save_head(folder / "head", layer_config(eagle_config=taps) | drafts["model"], {})
        settings["speculative_config"] = drafts | {"model": written}
    with pytest.raises((SettingsError, ModelError)) as refusal:
        if isinstance(model, Path) and "tensor_parallel_size" in settings:
            # What rank 0 does first, without the seconds that its process takes to start.
            Startup(str(model), resolve_settings(settings), PhaseTimer())
        else:
            LLM(model, **settings).shutdown()
    return str(refusal.value)


def test_the_table_has_these_rows():
    assert list(quoted_errors()) == list(CASES)


@pytest.mark.parametrize("combination", CASES)
def test_it_is_refused_in_the_tables_words(tmp_path, combination):
    for number, case in enumerate(CASES[combination]):
        assert quoted_errors()[combination] in refusal_of(tmp_path / str(number), *case)


@pytest.mark.parametrize(
    "settings, warns",
    [
        ({}, True),
        ({"language_model_only": True, "mm_processor_kwargs": {"max_pixels": 3136}}, False),
        ({"limit_mm_per_prompt": {"image": 0}}, False),
    ],
)
def test_autodeploy_warns_of_a_tower_that_it_leaves_out(
    tmp_path, monkeypatch, caplog, settings, warns
):
    monkeypatch.setattr(trial, "ensure_tried", lambda *_: None)  # takes seconds
    settings = resolve_settings({"device": "cpu", "skip_tokenizer_init": True} | settings)
    with caplog.at_level(logging.WARNING, "tokenmill"):
        Startup(str(gemma3_config(tmp_path)), settings, PhaseTimer())
    assert ("without its vision tower" in caplog.text) == warns
