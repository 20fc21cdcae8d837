"""What each producer's config says about each module."""

import json
import re

import pytest

from tokenmill.config.settings import Settings, resolve_settings
from tokenmill.errors import ModelError, SettingsError
from tokenmill.quant.readers import read_quantization
from tokenmill.quant.schemes.fp8 import PER_ROW, PER_TENSOR, Fp8Scheme

MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FLOAT8, FLOAT4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
INT4 = {"type": "int", "num_bits": 4, "group_size": 128}

MODULES = {
    "q": "model.layers.1.self_attn.q_proj",
    "k": "model.layers.1.self_attn.k_proj",
    "v": "model.layers.1.self_attn.v_proj",
    "gate": "model.layers.1.mlp.gate_proj",
    "up": "model.layers.1.mlp.up_proj",
    "router": "model.layers.1.mlp.gate",
    "expert": "model.layers.1.mlp.experts.1.down_proj",
    "other_expert": "model.layers.1.mlp.experts.11.down_proj",
    "later": "model.layers.11.self_attn.o_proj",
    "vision": "visual.blocks.0.attn.proj",
}
LAYER_1 = "q k v gate up router expert other_expert"


def compressed(*groups, **keys):
    groups = {f"group_{n}": {"targets": ["Linear"]} | group for n, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | keys


def ct_ignoring(*entries):
    return compressed({"weights": FLOAT8}, ignore=list(entries))


@pytest.fixture
def read(tmp_path):
    return lambda config, **settings: read_quantization(tmp_path, config, Settings(**settings))


@pytest.mark.parametrize(
    "config, excluded",
    [
        (MODELOPT | {"ignore": ["model.layers.1.mlp.gate"]}, "router"),
        (MODELOPT | {"ignore": ["model.layers.1.*"]}, LAYER_1),
        (MODELOPT | {"ignore": ["model.layers.1*"]}, f"{LAYER_1} later"),
        (MODELOPT | {"ignore": ["*.[qk]_proj", "*experts.?.*"]}, "q k expert"),
        (MODELOPT | {"ignore": ["*v_proj", "*up_proj"]}, "v up"),
        (MODELOPT | {"ignore": ["*.qkv_proj", "model.layers.1.mlp.gate_up_proj"]}, "q k v gate up"),
        (MODELOPT | {"ignore": ["model.visual*"]}, "vision"),
        (MODELOPT | {"ignore": ["language_model.model.layers.11.*"]}, "later"),
        (ct_ignoring("model.layers.1.mlp.experts.1.down_proj"), "expert"),
        (ct_ignoring("model.layers.1.mlp", "q_proj", "*"), ""),
        (ct_ignoring("re:.*mlp.gate"), "gate router"),
        (ct_ignoring("re:.*mlp.gate$", "re:self_attn"), "router"),
        (ct_ignoring("re:.*qkv_proj"), "q k v"),
        (ct_ignoring("model.language_model.layers.1.self_attn.k_proj"), "k"),
        (FP8 | {"modules_to_not_convert": ["model.layers.1"]}, LAYER_1),
        (FP8 | {"modules_to_not_convert": [".*mlp.gate", "o_proj"]}, "router later"),
        (FP8 | {"modules_to_not_convert": ["*.self_attn", "model.visual"]}, "q k v later vision"),
        (FP8 | {"ignored_layers": ["model.layers.1.self_attn.qkv_proj"]}, "q k v"),
        (AWQ | {"modules_to_not_convert": ["visual", "experts.1."]}, "expert vision"),
        (AWQ | {"modules_to_not_convert": ["gate"]}, "router"),
        (MODELOPT | {"ignore": ["model.layers.1.mlp.experts"]}, "expert other_expert"),
        (MODELOPT | {"ignore": ["*.experts.down_proj"]}, "expert other_expert"),
        (MODELOPT | {"ignore": ["*.experts.gate_up_proj", "*.input_linear"]}, ""),
        (MODELOPT | {"ignore": ["*block_sparse_moe.gate*"]}, ""),
        (ct_ignoring("model.layers.1.mlp.experts.1"), "expert"),
        (ct_ignoring("model.layers.1.block_sparse_moe.experts.11.w2"), "other_expert"),
        (ct_ignoring("re:.*block_sparse_moe.output_linear"), "expert other_expert"),
        (FP8 | {"modules_to_not_convert": [MODULES["expert"]]}, "expert"),
        (GPTQ | {"dynamic": {"+:.*": {}, r"-:.*\.[kv]_proj": {}, "-:mlp": {}}}, "k v"),
    ],
    ids=lambda each: each if isinstance(each, str) else each["quant_method"],
)
def test_exclusions_in_each_syntax(read, config, excluded):
    """Q8"""
    quantization = read(config)
    found = [short for short, name in MODULES.items() if quantization.scheme_of(name) is None]
    assert found == excluded.split()


@pytest.mark.parametrize(
    "config, is_quantized",
    [
        (MODELOPT, False),
        (FP8, False),
        (AWQ, False),
        (GPTQ, False),
        (GPTQ | {"lm_head": True}, True),
        (ct_ignoring(), True),
        (ct_ignoring("re:.*lm_head"), False),
        (ct_ignoring("language_model.lm_head"), False),
    ],
)
def test_output_layer(read, config, is_quantized):
    assert bool(read(config).scheme_of("lm_head")) == is_quantized


def test_modelopt_mixes_formats(read):
    """Q8"""
    layers = {
        "model.layers.1.self_attn.qkv_proj": {"quant_algo": "FP8"},
        "model.layers.1.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
        "model.layers.11.self_attn.o_proj": {"quant_algo": "W4A16_AWQ", "group_size": 64},
    }
    quantization = read({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    found = {k: each.format for k, v in MODULES.items() if (each := quantization.scheme_of(v))}
    assert found == dict.fromkeys("qkv", "fp8") | {
        "expert": "nvfp4",
        "other_expert": "nvfp4",
        "later": "int4",
    }


def test_older_modelopt_lists_mixed_layers_in_a_file_of_their_own(read, tmp_path):
    mixed = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8"}
    layers = {"quantized_layers": {MODULES["up"]: {"quant_algo": "FP8"}}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed}))
    (tmp_path / "quant_cfg.json").write_text(json.dumps(mixed | layers))
    assert [k for k, name in MODULES.items() if read(None).scheme_of(name)] == ["up"]


def test_a_name_beats_a_regex_which_beats_a_class(read):
    quantization = read(
        compressed(
            {"weights": INT4 | {"group_size": 32}},
            {"weights": INT4 | {"group_size": 64}, "targets": ["re:.*self_attn"]},
            {"weights": INT4 | {"group_size": 96}, "targets": ["re:.*k_proj", "re:.*v_proj"]},
            {"weights": INT4 | {"group_size": 128}, "targets": [MODULES["q"]]},
        )
    )
    groups = [quantization.scheme_of(MODULES[short]).group for short in ("q", "k", "v", "up")]
    assert groups == [128, 96, 64, 32]  # regexes go by the alphabet


@pytest.mark.parametrize(
    "weights, inputs, scheme",
    [
        ({}, {}, Fp8Scheme(PER_TENSOR, "static")),
        ({"group_size": -1}, {"dynamic": True}, Fp8Scheme(PER_ROW, "token")),
        ({"group_size": 64}, None, Fp8Scheme((1, 64), None)),
        (
            {"strategy": "block", "block_structure": "64x128"},
            {"dynamic": True, "group_size": 128},
            Fp8Scheme((64, 128), 128),
        ),
    ],
)
def test_older_compressed_tensors_configs_leave_keys_out(read, weights, inputs, scheme):
    inputs = None if inputs is None else FLOAT8 | inputs
    config = compressed({"weights": FLOAT8 | weights, "input_activations": inputs})
    nested = {"quantization_config": config, "sparsity_config": {"format": "dense"}}
    assert read(config).scheme_of(MODULES["q"]) == read(nested).scheme_of(MODULES["q"]) == scheme


def test_gptq_overrides_apply_in_order(read):
    dynamic = {".*q_proj": {"group_size": -1}, "+:.*self_attn": {"group_size": 32, "sym": False}}
    schemes = [read(GPTQ | {"dynamic": dynamic}).scheme_of(MODULES[k]) for k in ("q", "k", "up")]
    assert [(s.group, s.symmetric) for s in schemes] == [(None, True), (32, False), (128, True)]


def test_first_releases_of_awq_have_their_own_file_and_keys(read, tmp_path):
    old = {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(old))
    assert read(None) == read(AWQ | {"group_size": 64})


@pytest.mark.parametrize(
    "config",
    [
        {"quant_algo": None, "kv_cache_scheme": "FP8"},
        {"quant_method": "modelopt", "kv_cache_scheme": FLOAT8},
        compressed(kv_cache_scheme=FLOAT8),
        *(
            compressed({"targets": [target], "input_activations": FLOAT8}, kv_cache_scheme=FLOAT8)
            for target in ("LlamaAttention", "re:.*self_attn$")
        ),
    ],
)
def test_a_quantized_cache_alone_leaves_the_weights_to_the_settings(read, config):
    found = read(config, quantization="nvfp4")
    assert (found.stored_formats, found.on_load, found.kv_cache) == ([], "nvfp4", "fp8")


@pytest.mark.parametrize(
    "config, message",
    [
        ({"quant_method": "bitsandbytes"}, "quant_method in config.json is 'bitsandbytes'"),
        ({"load_in_4bit": True}, "quant_method in config.json must be"),
        ("fp8", "quantization_config in config.json must be a mapping"),
        ({"quant_method": "modelopt"}, "quant_algo in config.json must be"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, "quant_algo in config.json is 'W4A8_AWQ'"),
        (MODELOPT | {"quant_algo": ["FP8"]}, "quant_algo in config.json is ['FP8']"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "group_size in config.json is 32"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers in config.json must"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "quantized_layers.a.quant_algo in config.json is 'MXFP8'",
        ),
        (MODELOPT | {"kv_cache_scheme": "NVFP4"}, "kv_cache_scheme in config.json is 'NVFP4'"),
        (MODELOPT | {"kv_cache_scheme": FLOAT4}, "kv_cache_scheme.num_bits in config.json is 4"),
        (MODELOPT | {"ignore": "lm_head"}, "ignore in config.json must be a list"),
        (compressed({"weights": {"num_bits": 8}}), "group_0.weights.num_bits in config.json is 8"),
        (compressed({"weights": INT4 | {"group_size": 16}}), "weights.group_size in config.json"),
        (compressed({"weights": INT4 | {"group_size": "128"}}), "must be a positive integer"),
        (compressed({"weights": INT4, "input_activations": FLOAT8}), "group_0.input_activations"),
        (compressed({"weights": FLOAT8, "input_activations": INT4}), "input_activations.type"),
        (compressed({"weights": FLOAT8, "output_activations": FLOAT8}), "output_activations"),
        (compressed({"weights": FLOAT8 | {"symmetric": False}}), "weights.symmetric"),
        (compressed({"weights": FLOAT8 | {"strategy": "block"}}), "weights.block_structure"),
        (compressed({"weights": FLOAT4 | {"group_size": 64}}), "weights.group_size"),
        (compressed({"weights": FLOAT8, "format": "mxfp8-quantized"}), "group_0.format"),
        (compressed({"weights": INT4}, format="marlin-24"), "format in config.json is 'marlin-24'"),
        (compressed({"weights": FLOAT8, "targets": ["re:("]}), "group_0.targets in config.json"),
        (compressed({"weights": FLOAT8, "targets": None}), "group_0.targets in config.json"),
        (compressed({}), "group_0.weights in config.json must be a mapping"),
        (compressed(config_groups=[1]), "config_groups in config.json must be a mapping"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(kv_cache_scheme={"type": "int", "num_bits": 8}), "kv_cache_scheme.type"),
        (ct_ignoring("re:*gate"), "ignore in config.json has the entry 're:*gate'"),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size in config.json must be two"),
        (FP8 | {"fmt": "e5m2"}, "fmt in config.json is 'e5m2'"),
        (FP8 | {"activation_scheme": "hybrid"}, "activation_scheme in config.json is 'hybrid'"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype in config.json is 'fp4'"),
        (FP8 | {"modules_to_not_convert": ["["]}, "modules_to_not_convert in config.json has"),
        (AWQ | {"version": "gemv"}, "version in config.json is 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "backend in config.json is 'llm-awq'"),
        (AWQ | {"zero_point": "yes"}, "zero_point in config.json must be true or false"),
        (GPTQ | {"bits": 8}, "bits in config.json is 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format in config.json is 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation in config.json is 'hadamard'"),
        (GPTQ | {"meta": {"rotation": "random"}}, "meta.rotation in config.json is 'random'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format in config.json is True"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic.+:.*.bits in config.json is 8"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "dynamic in config.json has the entry '-:('"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_config_that_cannot_be_followed_is_refused_by_key(read, config, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        read(config)


@pytest.mark.parametrize(
    "keys", [{"kv_cache_quant_algo": "none"}, {"quant_method": "modelopt_fp8"}]
)
def test_other_spellings_of_modelopt(read, keys):
    assert read(MODELOPT | keys) == read(MODELOPT)


def test_quantizing_what_is_already_quantized(read):
    assert read(FP8, quantization="fp8") == read(FP8)
    with pytest.raises(SettingsError, match=r"'nvfp4', but .* already quantized to fp8"):
        read(FP8, quantization="nvfp4")


@pytest.mark.parametrize("name", ["awq_marlin", "gptq", "compressed-tensors", "modelopt_fp4"])
def test_naming_the_checkpoints_method_is_needless_but_allowed(name):
    assert resolve_settings({"quantization": name}) == Settings()
