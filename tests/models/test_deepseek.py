"""Tiny DeepSeek models against transformers, on both forms of latent attention."""

import logging

import pytest
import torch
from transformers import AutoConfig

from tests.support.checkpoints import (
    build_model,
    change_config,
    change_tensors,
    copy_checkpoint,
    tensors_of,
)
from tests.support.engines import (
    assert_greedy_by_reference,
    generate,
    generated_logits,
    load_reference,
    random_prompts,
    reference_logits,
    start_engine,
)
from tests.support.latent import FORMS, force_form, write_tiny_deepseek
from tests.support.numerics import relative_error
from tokenmill import LLM, SamplingParams
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError
from tokenmill.kernels.experts.routing import Grouping, Routing
from tokenmill.models.cost import ModelCost
from tokenmill.models.factory import NativeFactory, check_supported

YARN = {"factor": 8.0, "original_max_position_embeddings": 32, "mscale": 0.7, "mscale_all_dim": 1.3}
STRETCHED = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0} | YARN}
LITE = {"q_lora_rank": None, "n_shared_experts": 2, "n_group": 1, "topk_group": 1}
MODELS = {
    "v2, lite, biases": ("v2", LITE | {"attention_bias": True, "mlp_bias": True}),
    "v2, groups, yarn": ("v2", STRETCHED | {"topk_method": "group_limited_greedy"}),
    "v3, yarn": ("v3", STRETCHED | {"rms_norm_eps": 0.05}),
    "v3, halves, biases": (
        "v3",
        {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
    ),
}


def assert_matches(engine, reference, prompts, new_tokens=3):
    answers, logits = generated_logits(engine, prompts, new_tokens)
    for prompt, answer, got in zip(prompts, answers, logits, strict=True):
        want = reference_logits(reference, prompt + answer.tokens[:-1])[len(prompt) - 1 :]
        assert relative_error(got, want) < 1e-4
    return answers


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    folder = write_tiny_deepseek(tmp_path_factory.mktemp("v3"), **STRETCHED)
    return folder, load_reference(folder)


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers(name, tmp_path, device, monkeypatch):
    """M4 and M5, with decodes, absorbed chunks and expanded ones in the same steps."""
    force_form(monkeypatch, "both")
    version, overrides = MODELS[name]
    folder = write_tiny_deepseek(tmp_path, version, **overrides)
    with start_engine(folder, device, max_num_batched_tokens=48) as engine:
        assert_matches(engine, load_reference(folder), random_prompts([41, 5, 70, 1, 17]), 6)


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
@pytest.mark.parametrize("chunk", [1, 7, 64, 128])
def test_in_chunks_and_on_a_cached_prefix(v3, chunk, form, device, monkeypatch):
    """M1"""
    force_form(monkeypatch, form)
    (folder, reference), (prompt, more) = v3, random_prompts([75, 9])
    with start_engine(folder, device, max_num_batched_tokens=chunk) as engine:
        assert_matches(engine, reference, [prompt])
        (answer,) = assert_matches(engine, reference, [prompt + more])
    assert answer.num_cached == 72


def test_forms_as_the_planner_chooses_them(v3, device):
    """A long chunk changes places with the short ones behind it, and each keeps its results."""
    (folder, reference), prompts = v3, random_prompts([100, 4, 9])
    with start_engine(folder, device) as engine:
        answers = generate(engine, prompts, 3, prompt_logprobs=0)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy_by_reference(reference, prompt, answer)
        scores = reference_logits(reference, prompt).log_softmax(dim=-1)
        want = {p: scores[p - 1, prompt[p]].item() for p in range(1, len(prompt))}
        assert answer.prompt_logprobs == pytest.approx(want, abs=1e-3)


@pytest.mark.parametrize("form", FORMS)
def test_forced_preemption(v3, form, device, monkeypatch):
    force_form(monkeypatch, form)
    (folder, reference), prompts = v3, random_prompts([9, 5, 9, 1])
    limits = {"kv_cache_max_tokens": 40, "max_model_len": 32, "max_num_batched_tokens": 7}
    with start_engine(folder, device, block_size=4, **limits) as engine:
        answers = generate(engine, prompts, 12)
        assert engine.stats().preemptions > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy_by_reference(reference, prompt, answer)


@pytest.mark.slow
def test_through_the_kernels(v3, kernel_device, monkeypatch):
    force_form(monkeypatch, "both", slice_keys=8)
    with start_engine(v3[0], kernel_device, max_num_batched_tokens=9) as engine:
        assert_matches(engine, v3[1], random_prompts([3, 12]), 2)


def test_correction_bias_stays_float32(v3):
    """M5"""
    config = AutoConfig.from_pretrained(v3[0])
    model = NativeFactory(v3[0], config, Settings()).build(torch.device("cpu"), torch.bfloat16)
    stored = tensors_of(v3[0])["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert not stored.bfloat16().float().equal(stored)
    assert model.layers[1].mlp.experts.routing.bias.equal(stored)


@pytest.mark.parametrize(
    "changes, routing",
    [
        ({"n_group": None, "topk_group": None}, Routing(3, "softmax", False, 2.5)),
        ({"norm_topk_prob": True}, Routing(3, "softmax", True, 1.0)),
        ({"norm_topk_prob": True, "num_experts_per_tok": 1}, Routing(1, "softmax", False, 2.5)),
        (
            {"scoring_func": "sigmoid", "topk_method": "group_limited_greedy"},
            Routing(3, "sigmoid", False, 2.5, grouping=Grouping(4, 2, ranked_by=1)),
        ),
    ],
    ids=str,
)
def test_v2_routes_as_its_publisher_does(tmp_path, changes, routing):
    folder = write_tiny_deepseek(tmp_path, "v2")
    change_config(folder, **changes)
    assert build_model(folder).layers[1].mlp.experts.routing == routing


def test_every_other_layer_is_sparse(tmp_path):
    folder = write_tiny_deepseek(tmp_path)
    change_config(folder, num_hidden_layers=5, moe_layer_freq=2)
    layers = build_model(folder, load_format="dummy").layers
    assert [hasattr(each.mlp, "experts") for each in layers] == [False, False, True, False, True]


OWN_CLASS = """
from transformers import PretrainedConfig

class OwnConfig(PretrainedConfig):
    model_type = "deepseek_v3"

    def __init__(self, max_position_embeddings=4096, rope_theta=1e4, rope_scaling=None, **others):
        self.max_position_embeddings = max_position_embeddings
        self.rope_theta = rope_theta
        self.rope_scaling = rope_scaling
        super().__init__(**others)
"""


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
@pytest.mark.parametrize("trust_remote_code", [False, True])
def test_config_as_it_is_published(tmp_path, trust_remote_code, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    folder = write_tiny_deepseek(tmp_path / "model", **STRETCHED)
    reference, (prompt,) = load_reference(folder), random_prompts([40])
    (folder / "own.py").write_text(OWN_CLASS)
    absent = ["rope_parameters", "rope_interleave", "head_dim", "qk_head_dim"]
    published = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    published |= {"rope_theta": 500, "rope_scaling": YARN | {"type": "yarn", "factor": 8}}
    change_config(
        folder, auto_map={"AutoConfig": "own.OwnConfig"}, **published | dict.fromkeys(absent)
    )

    settings = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True}
    with LLM(str(folder), trust_remote_code=trust_remote_code, **settings) as llm:
        (result,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=8))
    tokens = list(result.outputs[0].token_ids)
    assert tokens == reference_logits(reference, prompt + tokens[:-1])[39:].argmax(dim=1).tolist()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"scoring_func": "tanh"}, "scoring_func 'tanh' is not supported"),
        ({"topk_method": "gready"}, "topk_method 'gready' is not supported"),
        ({"moe_layer_freq": [0, 1]}, r"moe_layer_freq is \[0, 1\]"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank is 1024"),
        ({"qk_rope_head_dim": 7}, "qk_rope_head_dim is 7"),
        ({"kv_lora_rank": 33}, "kv_lora_rank is 33"),
        ({"intermediate_size": -8}, "intermediate_size is -8"),
        ({"q_lora_rank": 0}, "q_lora_rank is 0"),
        ({"n_group": 256, "topk_group": 16}, "two experts in each group"),
        ({"topk_group": None}, "topk_group is None"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"routed_scaling_factor": float("nan")}, "routed_scaling_factor is nan"),
    ],
)
def test_unsupported_configs_are_refused_by_name(changes, message):
    config = AutoConfig.for_model("deepseek_v3")
    config.update(changes)
    with pytest.raises(ModelError, match=message):
        check_supported(config)


def test_kimi_k2_is_v3_by_another_name(v3, tmp_path):
    folder, reference = copy_checkpoint(v3[0], tmp_path), v3[1]
    own_code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    change_config(folder, model_type="kimi_k2", auto_map=own_code)
    with start_engine(folder, "cpu") as engine:
        assert_matches(engine, reference, random_prompts([9]))


def test_a_correction_bias_with_nan_is_refused(v3, tmp_path):
    folder, name = (
        copy_checkpoint(v3[0], tmp_path),
        "model.layers.1.mlp.gate.e_score_correction_bias",
    )
    change_tensors(
        folder, {name: tensors_of(folder)[name].index_fill(0, torch.tensor(3), torch.nan)}
    )
    with pytest.raises(ModelError, match=f"{name} holds NaN"):
        build_model(folder)


def test_only_prediction_layers_are_skipped(tmp_path, caplog):
    """S9"""
    caplog.set_level(logging.INFO, "tokenmill")
    folder = write_tiny_deepseek(tmp_path)
    change_config(folder, num_nextn_predict_layers=1)
    change_tensors(folder, {"model.layers.2.eh_proj.weight": torch.ones(4, 8)})
    build_model(folder)
    assert "Skipping layer 2" in caplog.text

    for name in ("model.layers.3.eh_proj.weight", "model.layers.20.enorm.weight"):
        change_tensors(folder, {name: torch.ones(4)})
        with pytest.raises(ModelError, match=name):
            build_model(folder)
        change_tensors(folder, {name: None})
    change_config(folder, num_nextn_predict_layers=0)
    with pytest.raises(ModelError, match=r"model\.layers\.2\.eh_proj"):
        build_model(folder)


def test_costs_count_every_matrix_and_only_the_latent(v3):
    folder, _ = v3
    sizes = {name: each.numel() for name, each in tensors_of(folder).items() if each.dim() > 1}
    cost = ModelCost.of(build_model(folder))
    embedding, router = sizes["model.embed_tokens.weight"], sizes["model.layers.1.mlp.gate.weight"]
    assert cost.weight_bytes + cost.idle_expert_bytes == 4 * (sum(sizes.values()) - embedding)
    assert (cost.kv_bytes_per_token, cost.attention_flops) == (2 * (48 + 8) * 4, 2 * 2 * 4 * 48)
    factory = NativeFactory(folder, AutoConfig.from_pretrained(folder), Settings())
    least = factory.least_weight_bytes(torch.float32)
    assert least == 4 * (sum(sizes.values()) - embedding - router)
