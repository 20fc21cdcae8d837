"""A small random model of each family, in each format. All have the same shapes, to share kernels.

Two things are not left to chance. A few tokens are far likelier than the rest, so that drafts often
stand. And a token's experts win by a wide margin, as one other choice would outweigh all rounding.
"""

import json
import re
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.combinations.draws import MIXTURES
from tests.support.checkpoints import change_config, change_tensors, tensors_of
from tests.support.drafts import head_tensors, layer_config, save_head
from tests.support.latent import TINY_DEEPSEEK
from tests.support.stored_modules import packed
from tests.support.tiny_models import write_random_weights, write_tiny_model
from tests.support.tiny_tokenizers import write_byte_level
from tests.support.vision import (
    VOCAB_SIZE,
    write_tiny_idefics3,
    write_tiny_llama4,
    write_tiny_qwen_vl,
)
from tokenmill.kernels.fp8 import FP8

HIDDEN, EXPERTS, WINDOW, CONTEXT = 128, 8, 20, 96
LIKELY = "abc012"
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
}
_HALF_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}  # where head_dim is no choice
_TEXT_MODELS = {
    "llama": {},
    "ministral": _HALF_SLIDING,
    "mixtral": {"num_local_experts": EXPERTS, "sliding_window": WINDOW},
    "qwen2_moe": _ROUTED | {"num_experts": EXPERTS, "shared_expert_intermediate_size": 128},
    "deepseek_v3": TINY_DEEPSEEK
    | _ROUTED
    | dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 128)
    | dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "head_dim"], 64)
    | {"n_routed_experts": EXPERTS, "routed_scaling_factor": 1.5},
    "gemma2": _HALF_SLIDING | {"query_pre_attn_scalar": 200},
    "olmoe": _TWO_HEADS | {"num_experts": EXPERTS, "num_experts_per_tok": 2},
}
_LLAMA4 = {"num_local_experts": EXPERTS, "intermediate_size_mlp": 128, "attention_chunk_size": 24}
_M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 12, 12]}
# Each with the changes to its language model, and to its tower.
_VISION_MODELS = {
    "llama4": (write_tiny_llama4, _LLAMA4, {}),
    "qwen2_5_vl": (
        write_tiny_qwen_vl,
        _TWO_HEADS | {"rope_parameters": _M_ROPE},
        {"out_hidden_size": HIDDEN},
    ),
    "idefics3": (write_tiny_idefics3, {}, {}),
}
_TOWER = re.compile("vision|visual|connector|projector")
_QUERIES = re.compile(r"\.q(_b)?_proj\.")
_LINEAR = re.compile(r"(.*layers\..*(_proj|_proj_with_mqa|\.w[123]))\.weight")


def write_model(folder, family, format):
    _write_random(folder, family)
    stored = tensors_of(folder)
    tower = {name: each for name, each in stored.items() if _TOWER.search(name)}
    text = _with_single_experts({name: stored[name] for name in stored if name not in tower})
    _favour(text, ids_of(folder, LIKELY))
    for name in filter(_QUERIES.search, text):
        text[name] *= 0.6  # sharper attention would magnify rounding, and so widen the tolerances
    if family in MIXTURES:
        _route_by_token(text)
    # Every dtype then starts from the same weights, and quantizes them to the same codes.
    tensors = {name: each.bfloat16().float() for name, each in (text | tower).items()}
    if format in _STORED_FORMATS:
        quantize, config = _STORED_FORMATS[format]
        for module in [found[1] for name in text if (found := _LINEAR.fullmatch(name))]:
            roles = quantize(tensors.pop(f"{module}.weight"))
            tensors |= {f"{module}.{role}": each for role, each in roles.items()}
            if format == "fp8_static" and module.endswith(("k_proj", "v_proj")):
                tensors[module.replace("_proj", "_scale")] = torch.tensor(0.03)
        change_config(folder, quantization_config=config)
    change_tensors(folder, dict.fromkeys(stored) | tensors)
    _write_head(folder / "head", ids_of(folder, LIKELY))
    return folder


def ids_of(folder, characters):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    return [vocabulary[each] for each in characters]


def _write_random(folder, family):
    if family in _TEXT_MODELS:
        write_byte_level(write_tiny_model(folder, family, **_SIZES | _TEXT_MODELS[family]))
        return
    write, text, tower = _VISION_MODELS[family]
    config = AutoConfig.from_pretrained(write(folder))
    config.text_config.update(_SIZES | text)
    config.vision_config.update(tower)
    write_random_weights(folder, config, AutoModelForImageTextToText)


def _with_single_experts(tensors):
    """Llama 4's are stacked, and transposed."""
    for name in [name for name in tensors if re.search(r"experts\.(gate_up|down)_proj$", name)]:
        block, _, kind = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, weight in zip(parts, matrix.T.chunk(len(parts)), strict=True):
                tensors[f"{block}.{expert}.{part}.weight"] = weight.contiguous()
    return tensors


def _favour(tensors, ids):
    [output] = [each for name, each in tensors.items() if name.endswith("lm_head.weight")]
    output /= 4
    output[ids] *= 4


def _route_by_token(tensors):
    """The first channels of the stream rank the experts. Only the embedding writes them."""
    generator = torch.Generator().manual_seed(0)
    shuffled = partial(torch.randperm, EXPERTS, generator=generator)
    ranking = torch.tensor([1.5, 0.7] + [-0.5] * (EXPERTS - 2))
    for name, tensor in sorted(tensors.items()):
        if name.endswith("embed_tokens.weight"):
            tensor[:, :EXPERTS] = torch.stack([ranking[shuffled()] for _ in tensor])
        elif name.endswith(("o_proj.weight", "down_proj.weight", "w2.weight")):
            tensor[:EXPERTS] = 0
        elif name.endswith("post_attention_layernorm.weight"):
            tensor[:EXPERTS] = 1
        elif name.endswith((".gate.weight", "router.weight")):
            tensor.copy_(torch.eye(EXPERTS, HIDDEN)[shuffled()])


def _fp8_static(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(FP8)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.05)}


def _fp8_blocks(weight):
    rows, columns = weight.shape
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    codes = weight / torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
    return {"weight": codes.to(FP8), "weight_scale_inv": scales}


def _int4(weight):
    groups = weight.unflatten(1, (-1, 64))
    scales = (groups.abs().amax(dim=2).clamp_min(1e-3) / 7).bfloat16()
    codes = (groups / scales[..., None]).round().long().flatten(1) + 8
    return {"weight_packed": packed(codes), "weight_scale": scales}


_INT4_WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
# The other formats are made while loading.
_STORED_FORMATS = {
    "fp8_static": (
        _fp8_static,
        {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"},
    ),
    "fp8_blocks": (_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "int4": (
        _int4,
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": _INT4_WEIGHTS}},
            "ignore": ["lm_head"],
        },
    ),
}


def _write_head(folder, likely):
    """It drafts nothing but likely tokens."""
    size = 16
    tensors = head_tensors(VOCAB_SIZE, size, HIDDEN, HIDDEN)
    tensors["d2t"] = torch.tensor(likely * size)[:size] - torch.arange(size)
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 0]}
    config = layer_config(VOCAB_SIZE, HIDDEN, draft_vocab_size=size, eagle_config=taps)
    save_head(folder, config, tensors)
