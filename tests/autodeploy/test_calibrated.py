"""Models that still have ModelOpt's quantizers, against the checkpoints that it exports of them.

`python -m tests.autodeploy.test_calibrated` writes the stored sample again.
"""

import gc
import shutil
import weakref
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, MixtralForCausalLM

from tests.support.checkpoints import change_tensors, copy_checkpoint
from tests.support.deployed import AUTODEPLOY, answer_all, write_architecture
from tests.support.engines import (
    SMALL,
    load_reference,
    random_prompts,
    reference_logits,
    start_engine,
)
from tests.support.ranks import on_engine
from tokenmill import LLM, SamplingParams
from tokenmill.autodeploy.choice import choose_factory
from tokenmill.checkpoint.config import load_config
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError, SettingsError
from tokenmill.models.factory import NativeFactory

# A Mixtral of one layer from nvidia-modelopt 0.49: NVFP4 attention, FP8 experts, FP8 KV cache.
SAMPLE = Path(__file__).parent / "calibrated"
SAVED, EXPORTED, STATE = SAMPLE / "saved", SAMPLE / "exported", "modelopt_state.pth"
TRUSTED = {"trust_remote_code": True}
BARE = SMALL | {"device": "cpu", "max_model_len": 64, "skip_tokenizer_init": True}
LAYER = "model.layers.0"
Q_WEIGHT = f"{LAYER}.self_attn.q_proj.weight_quantizer"
Q_INPUT = f"{LAYER}.self_attn.q_proj.input_quantizer"
(TOKENS,) = random_prompts([24], 60)
FP8 = {"num_bits": (4, 3), "axis": None}


def factory_of(folder, **settings):
    config = load_config(folder, overrides=None, trust_remote_code=False)
    return choose_factory(folder, config, Settings(**settings))


def logprobs_of(model, **settings):
    """[positions, 8] of the likeliest tokens, through prefill and decoding; and the answer."""
    params = SamplingParams(
        temperature=0, max_tokens=4, ignore_eos=True, logprobs=8, prompt_logprobs=8
    )
    with LLM(model, **BARE | settings) as llm:
        (result,) = llm.generate([TOKENS], params, use_tqdm=False)
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    best = [sorted((each.logprob for each in row.values()), reverse=True)[:8] for row in rows]
    return torch.tensor(best), list(result.outputs[0].token_ids)


def assert_same(got, want):
    assert got[1] == want[1]
    torch.testing.assert_close(got[0], want[0], atol=1e-5, rtol=0)


def with_state(tmp_path, changes, mode=None):
    folder = copy_checkpoint(SAVED, tmp_path)
    state = torch.load(folder / STATE)
    modes = state["modelopt_state_dict"]
    for name, change in changes.items():
        modes[-1][1]["metadata"]["quantizer_state"][name].update(change)
    if mode:
        modes.append((mode, {"config": {}, "metadata": {}}))
    torch.save(state, folder / STATE)
    return folder


def test_a_saved_model_answers_as_its_export(device):
    answers = []
    for folder, settings in ((SAVED, TRUSTED), (EXPORTED, {"model_impl": "native"})):
        with start_engine(folder, device, max_model_len=64, **settings) as engine:
            assert "fp8" in engine.info.kv_cache_format.lower()
            answers.append(answer_all(engine))
    for graph, config in zip(*answers, strict=True):
        assert graph.tokens == config.tokens
        assert graph.logprobs == pytest.approx(config.logprobs, abs=1e-3)


def test_the_factory_says_where_quantization_comes_from(tmp_path):
    plain, exported = (copy_checkpoint(each, tmp_path) for each in (SAVED, EXPORTED))
    (plain / STATE).rename(exported / STATE)
    assert factory_of(SAVED, **TRUSTED).quantization_source == "graph"
    assert factory_of(exported).quantization_source == "config"
    assert factory_of(plain, quantization="fp8").quantization_source == "none"


def test_the_state_is_not_unpickled_without_trust(tmp_path):
    folder = copy_checkpoint(SAVED, tmp_path)
    (folder / STATE).write_bytes(b"no pickle")
    with pytest.raises(ModelError, match="set trust_remote_code"):
        LLM(folder, **BARE)
    with pytest.raises(ModelError, match=f"{STATE} is damaged"):
        LLM(folder, **BARE, **TRUSTED)


def test_a_saved_model_is_never_served_unquantized(tmp_path):
    with pytest.raises(SettingsError, match="needs AutoDeploy"):
        LLM(SAVED, model_impl="native", **BARE, **TRUSTED)
    with pytest.raises(ModelError, match="only AutoDeploy"):
        NativeFactory(SAVED, AutoConfig.from_pretrained(SAVED), Settings())
    folder = copy_checkpoint(SAVED, tmp_path)
    (folder / STATE).unlink()
    with pytest.raises(ModelError, match="enable_huggingface_checkpointing"):
        LLM(folder, **BARE)


def holding(*tensors):
    return {"_pytorch_state_metadata": {"params": {}, "buffers": dict.fromkeys(tensors, {})}}  # noqa: RUF024


@pytest.mark.parametrize(
    "name, change, cause",
    [
        (Q_WEIGHT, {"_num_bits": 8, "_block_sizes": None}, "num_bits=8"),
        (Q_WEIGHT, {"_block_sizes": {-1: 32, "type": "dynamic", "scale_bits": (8, 0)}}, "-1: 32"),
        (Q_WEIGHT, {"_disabled": True}, "is off while"),
        (Q_WEIGHT, holding("_amax", "_svdquant_lora_a"), "_svdquant_lora_a"),
        (Q_INPUT, {"_num_bits": (4, 3), "_block_sizes": None}, "is FP8 per tensor"),
        (Q_INPUT, holding(), "not calibrated"),
        (Q_INPUT, {"_disabled": True} | holding("_pre_quant_scale"), "smooths"),
        (Q_INPUT, {"_disabled": True, "_rotate": {"enable": True}}, "rotates"),
        (Q_INPUT, {"_if_calib": True}, "still calibrating"),
        (f"{LAYER}.self_attn.k_bmm_quantizer", {"_bias": {"type": "static"}}, "bias"),
        (f"{LAYER}.self_attn.v_bmm_quantizer", {"_disabled": True}, "keys and the values"),
        (f"{LAYER}.self_attn.q_bmm_quantizer", {"_disabled": False, "_num_bits": (4, 3)}, "only"),
    ],
)
def test_other_quantizers_are_refused_by_name(tmp_path, name, change, cause):
    with pytest.raises(ModelError, match=f"{name}.*{cause}"):
        factory_of(with_state(tmp_path, {name: change}), **TRUSTED)


def test_other_modes_are_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match="mode 'real_quantize'"):
        factory_of(with_state(tmp_path, {}, "real_quantize"), **TRUSTED)


@pytest.mark.parametrize("amax", [0.0, float("nan")])
def test_a_useless_range_is_refused_by_name(tmp_path, amax):
    folder = copy_checkpoint(SAVED, tmp_path)
    change_tensors(folder, {f"{Q_INPUT}._amax": torch.tensor(amax)})
    with pytest.raises(ModelError, match=Q_INPUT):
        factory_of(folder, **TRUSTED).build(torch.device("cpu"), torch.float32)


def small_mixtral(kind=MixtralForCausalLM):
    config = AutoConfig.from_pretrained(SAVED)
    config.name_or_path = ""
    return kind(config)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"tensor_parallel_size": 2}, "save the model"),
        ({"model_impl": "native"}, "needs AutoDeploy"),
        ({"hf_overrides": {"rms_norm_eps": 1.0}}, "hf_overrides"),
    ],
)
def test_settings_that_cannot_apply_to_a_model_in_memory(settings, cause):
    with pytest.raises(SettingsError, match=cause):
        LLM(small_mixtral(), **BARE | settings)


def test_a_subclass_is_refused_as_its_code_would_not_run():
    class Mine(MixtralForCausalLM):
        pass

    Mine.__name__ = "MyModelForCausalLM"
    with pytest.raises(ModelError, match="only the code of MixtralForCausalLM"):
        LLM(small_mixtral(Mine), **BARE)


@pytest.mark.slow
def test_a_plain_model_in_memory_answers_as_itself_and_is_let_go(tmp_path):
    model = load_reference(write_architecture(tmp_path, "gpt2"))
    want = reference_logits(model, TOKENS).log_softmax(dim=1).topk(8).values
    torch.testing.assert_close(logprobs_of(model)[0][: len(TOKENS)], want, atol=1e-3, rtol=0)
    model.generation_config.eos_token_id = int(reference_logits(model, TOKENS)[-1].argmax())
    with LLM(model, **BARE) as llm:
        held = weakref.ref(model)
        del model
        gc.collect()
        assert held() is None
        (result,) = llm.generate([TOKENS], SamplingParams(temperature=0), use_tqdm=False)
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (1, "stop")


@pytest.mark.slow
def test_a_model_in_memory_must_hold_its_weights_and_name_a_tokenizer():
    with pytest.raises(SettingsError, match="set tokenizer"):
        LLM(small_mixtral(), **BARE | {"skip_tokenizer_init": False})
    with pytest.raises(ModelError, match="meta device"):
        LLM(small_mixtral().to("meta"), **BARE)


def with_modelopt(test):
    missing = pytest.mark.skipif(not find_spec("modelopt"), reason="needs nvidia-modelopt")
    return pytest.mark.slow(missing(test))


def quantize(model, recipe, *entries, cache=False):
    import modelopt.torch.opt as mto
    import modelopt.torch.quantization as mtq

    mto.enable_huggingface_checkpointing()
    config = deepcopy(getattr(mtq, f"{recipe}_CFG"))
    config["quant_cfg"] += [*entries, *(mtq.FP8_KV_CFG["quant_cfg"] if cache else ())]
    data = torch.tensor(random_prompts([32] * 4, 60, seed=1))
    return mtq.quantize(model, config, lambda model: model(data, use_cache=False))


def export(model, folder):
    """It packs the model in place."""
    from modelopt.torch.export import export_hf_checkpoint

    export_hf_checkpoint(model, model.dtype, folder)
    return folder


def snapshot(model):
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    modules = [(n, type(m), sorted(vars(m)), m.training) for n, m in model.named_modules()]
    return tensors, modules, model.config.to_json_string(use_diff=False)


HEAD_IN_FP8 = [
    {"quantizer_name": f"lm_head.{n}_quantizer", "cfg": FP8} for n in ("weight", "input")
]


@with_modelopt
@pytest.mark.parametrize(
    "model_type, recipe, cache",
    [
        *(
            (model_type, recipe, cache)
            for model_type in ("llama", "mixtral", "llama4_text")
            for recipe, cache in (("FP8_DEFAULT", True), ("NVFP4_DEFAULT", False))
        ),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN", False),
        ("mixtral", "FP8_PER_CHANNEL_PER_TOKEN", False),
        ("mixtral", "NVFP4_EXPERTS_ONLY", True),
        ("cohere", "W4A16_NVFP4", False),  # attention and the MLP share an input
        ("gpt2", "FP8_DEFAULT", True),
        ("gpt_oss", "FP8_DEFAULT", False),
    ],
)
def test_graph_and_config_give_the_same_output(tmp_path, model_type, recipe, cache):
    stock = write_architecture(tmp_path / "stock", model_type)
    model = load_reference(stock, dtype=torch.bfloat16)
    quantize(model, recipe, cache=cache)
    tensors, *rest = snapshot(model)
    in_memory = logprobs_of(model)
    after, *rest_after = snapshot(model)
    torch.testing.assert_close(after, tensors, atol=0, rtol=0)
    assert rest_after == rest
    model.save_pretrained(tmp_path / "saved")
    exported = logprobs_of(export(model, tmp_path / "exported"), **AUTODEPLOY)

    assert_same(in_memory, exported)
    assert_same(logprobs_of(tmp_path / "saved", **TRUSTED), exported)
    plain = logprobs_of(stock, **AUTODEPLOY)
    assert (plain[0] - exported[0]).abs().max() > 0.02  # so quantizing shows


@with_modelopt
@pytest.mark.parametrize("model_type", ["llama", "mixtral", "llama4_text", "gemma2"])
def test_fp8_follows_modelopts_own_simulation(tmp_path, model_type):
    """By position, as one value that rounds the other way disturbs all later ones."""
    model = load_reference(write_architecture(tmp_path, model_type))
    constant = {"quantizer_name": "*v_bmm_quantizer", "cfg": FP8 | {"use_constant_amax": True}}
    keys = {"quantizer_name": "*k_bmm_quantizer", "cfg": FP8}
    quantize(model, "FP8_DEFAULT", keys, constant, *HEAD_IN_FP8)
    want = reference_logits(model, TOKENS).log_softmax(dim=1).topk(8).values
    errors = (logprobs_of(model)[0][: len(TOKENS)] - want).abs().amax(dim=1)
    assert (errors < 1e-4).sum() >= 3
    model.save_pretrained(tmp_path / "saved")
    assert_same(logprobs_of(tmp_path / "saved", **TRUSTED), logprobs_of(model))


@with_modelopt
def test_an_expert_without_a_range_takes_its_weights_own(tmp_path):
    model = quantize(load_reference(write_architecture(tmp_path, "mixtral")), "FP8_DEFAULT")
    for quantizer in model.model.layers[0].mlp.experts.gate_up_proj_weight_quantizers:
        quantizer.reset_amax()
    assert_same(logprobs_of(model), logprobs_of(export(model, tmp_path / "out"), **AUTODEPLOY))
    with pytest.raises(ModelError, match="load the folder that it wrote"):
        LLM(model, **BARE)


@with_modelopt
@pytest.mark.parametrize(
    "recipe, entries, cause",
    [
        ("INT8_DEFAULT", [], "num_bits=8"),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY", [], "-2: 128"),
        ("FP8_DEFAULT", [{"quantizer_name": "*expert_gate.weight*", "cfg": FP8}], "expert_gate"),
        ("FP8_DEFAULT", [{"quantizer_name": "*o_proj.output_quantizer", "cfg": FP8}], "output_q"),
    ],
)
def test_real_set_ups_that_are_refused(tmp_path, recipe, entries, cause):
    model = load_reference(write_architecture(tmp_path, "qwen2_moe" if entries else "llama"))
    with pytest.raises(ModelError, match=f"the quantizer .*{cause}"):
        LLM(quantize(model, recipe, *entries), **BARE)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"enable_expert_parallel": True}])
def test_a_saved_model_on_two_ranks_answers_as_its_export(settings):
    settings = {"max_model_len": 64} | AUTODEPLOY | TRUSTED | settings
    graph, config = (on_engine(2, each, answer_all, **settings) for each in (SAVED, EXPORTED))
    assert graph == config


def write_sample():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 256, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    torch.manual_seed(0)
    config = AutoConfig.for_model("mixtral", **sizes, **heads, initializer_range=0.15)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    quantize(model, "NVFP4_DEFAULT", {"quantizer_name": "*experts*", "cfg": FP8}, cache=True)
    shutil.rmtree(SAMPLE, ignore_errors=True)
    model.save_pretrained(SAVED)
    export(model, EXPORTED)


if __name__ == "__main__":
    write_sample()
