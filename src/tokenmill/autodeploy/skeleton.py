"""A transformers model without its weights, and what rules one out."""

import re
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from tokenmill.autodeploy.interface import IMPLEMENTATION
from tokenmill.errors import ModelError

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def build_skeleton(config: PreTrainedConfig, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Its parameters are on the meta device. Buffers that no checkpoint has are computed."""
    _check_config(config, trust_remote_code)
    with torch.device("meta"):
        model = stock_model(config, dtype, trust_remote_code)
    if not decoder_of(model)._can_set_attn_implementation():
        raise ModelError("it does not attend through transformers' attention interface")
    if any(isinstance(each, nn.Conv1d) for each in decoder_of(model).modules()):
        raise ModelError("it convolves over tokens, and the cache holds only keys and values")
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta and name in module._non_persistent_buffers_set:
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        vars(module).pop("_is_hf_initialized", None)
        if isinstance(own := getattr(module, "config", None), PreTrainedConfig):
            own._attn_implementation = IMPLEMENTATION
    model.initialize_weights()
    return model


def stock_model(config: PreTrainedConfig, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """As transformers builds it, with its plainest attention and experts."""
    config = deepcopy(config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(
        config, dtype=dtype, trust_remote_code=trust_remote_code, **plain
    )
    return model.eval().requires_grad_(False)


def name_of(model: nn.Module, module: nn.Module) -> str:
    return next(str(name) for name, each in model.named_modules() if each is module)


def decoder_of(model: Any) -> Any:
    """The layers between the embedding and the output layer."""
    decoder = model.get_decoder()
    if isinstance(decoder, PreTrainedModel) and decoder.get_output_embeddings() is not None:
        decoder = decoder.get_decoder()  # a whole language model inside a multimodal one
    if decoder is model or not isinstance(decoder, PreTrainedModel):
        inner = (each for each in model.children() if isinstance(each, PreTrainedModel))
        decoder = next(inner, None)
    if decoder is None or not isinstance(model.get_output_embeddings(), nn.Linear):
        raise ModelError("it does not consist of a decoder and a linear output layer")
    return decoder


def towers_of(model: Any) -> tuple[str, ...]:
    """The prefixes of the parts that only images or sound pass through."""
    inside = f"{name_of(model, decoder_of(model))}."
    if model.config.get_text_config() is model.config or inside.count(".") < 2:
        return ()
    parent = inside.rsplit(".", 2)[0]
    beside = (f"{parent}.{name}." for name, _ in model.get_submodule(parent).named_children())
    output = f"{name_of(model, model.get_output_embeddings())}."
    return tuple(prefix for prefix in beside if prefix not in (inside, output))


def stays_in_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether `from_pretrained` spares a tensor the model's dtype, as it does a router's bias."""
    return any(re.search(glob.replace("*", ".*"), name) for glob in model._get_dtype_plan(dtype))


def _check_config(config: PreTrainedConfig, trust_remote_code: bool) -> None:
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (
        has_own_code and trust_remote_code
    ):
        hint = "; set trust_remote_code to run its own code" if has_own_code else ""
        raise ModelError(f"transformers has no causal language model of that type{hint}")
    if config.is_encoder_decoder:
        raise ModelError("it has an encoder")
    tasks = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Decoder"
    if (names := config.architectures) and not any(name.endswith(tasks) for name in names):
        raise ModelError(f"{names[0]} does not generate text")
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    if unknown := set(kinds) - _ATTENTION_LAYERS:
        raise ModelError(f"it has layers of type {min(unknown)}")
    if getattr(config.get_text_config(), "hidden_size_per_layer_input", None):
        raise ModelError("it has embeddings for each layer")
