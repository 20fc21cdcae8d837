"""From a folder to a model with its weights in place."""

import logging
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from tokenmill.checkpoint.reader import CheckpointReader, RandomReader, WeightReader
from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError
from tokenmill.layers.attention import Heads
from tokenmill.layers.rope import check_rope, longest_context
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.deepseek import (
    attention_weights,
    build_deepseek,
    deepseek_mixture,
    latent_widths,
    prediction_layers,
)
from tokenmill.models.granite import build_granite, build_granite_moe, check_multipliers
from tokenmill.models.llama import build_llama
from tokenmill.models.llama4 import build_llama4, check_llama4, llama4_mixture
from tokenmill.models.loading import ModelFactory, reading
from tokenmill.models.mistral import build_mistral, build_mixtral, mixtral_mixture
from tokenmill.models.moe import Mixture, dense_inner
from tokenmill.models.qwen import build_qwen2, build_qwen3
from tokenmill.models.qwen_moe import build_qwen2_moe, build_qwen3_moe, qwen_mixture
from tokenmill.models.split import check_split
from tokenmill.models.vision.base import VisionFamily
from tokenmill.models.vision.idefics3 import IDEFICS3
from tokenmill.models.vision.llama4 import LLAMA4
from tokenmill.models.vision.qwen import QWEN_VL
from tokenmill.quant.description import Quantization

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Family:
    build: Callable[[PreTrainedConfig, Weights], CausalLM]
    mixture: Callable[[PreTrainedConfig], Mixture] | None = None  # describes its experts
    check: Callable[[PreTrainedConfig], None] | None = None  # its own refusals; needs no weights
    has_latent_cache: bool = False


FAMILIES: dict[str, Family] = {
    "deepseek_v2": Family(build_deepseek, deepseek_mixture, has_latent_cache=True),
    "deepseek_v3": Family(build_deepseek, deepseek_mixture, has_latent_cache=True),
    "granite": Family(build_granite, check=check_multipliers),
    "granitemoe": Family(build_granite_moe, mixtral_mixture, check=check_multipliers),
    "llama": Family(build_llama),
    "llama4_text": Family(build_llama4, llama4_mixture, check=check_llama4),
    "ministral": Family(build_mistral),  # what transformers calls a Mistral with `layer_types`
    "mistral": Family(build_mistral),
    "mixtral": Family(build_mixtral, mixtral_mixture),
    "qwen2": Family(build_qwen2),
    "qwen2_moe": Family(build_qwen2_moe, qwen_mixture),
    "qwen3": Family(build_qwen3),
    "qwen3_moe": Family(build_qwen3_moe, qwen_mixture),
}
VISION_FAMILIES: dict[str, VisionFamily] = {
    "idefics3": IDEFICS3,
    "llama4": LLAMA4,
    "qwen2_5_vl": QWEN_VL,
    "smolvlm": IDEFICS3,
}
_TEXT_FAMILIES = {"qwen2_5_vl_text": "qwen2"}  # of types that occur only inside a vision model
_TEXT_BODIES = "model", "language_model.model"  # the second if it was cut out of a vision model


def has_native_file(whole: PreTrainedConfig) -> bool:
    return _text_config(whole).model_type in FAMILIES


def check_supported(whole: PreTrainedConfig) -> None:
    """Needs no weights, so it can run before they are downloaded."""
    vision, config = VISION_FAMILIES.get(whole.model_type), _text_config(whole)
    architectures = whole.architectures or []
    tasks = ("ForCausalLM", "ForConditionalGeneration") if vision else ("ForCausalLM",)
    generates = not architectures or any(name.endswith(tasks) for name in architectures)
    if config.model_type not in FAMILIES or not generates:
        inside = f" with a language model of type {config.model_type}" if vision else ""
        raise ModelError(
            f"the architecture {', '.join(architectures) or whole.model_type}{inside} is not "
            f"supported; tokenmill runs causal language models of type {', '.join(FAMILIES)}, "
            f"and vision models of type {', '.join(VISION_FAMILIES)}"
        )
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"the activation {config.hidden_act!r} is not supported, only 'silu'")
    for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"):
        if (size := getattr(config, key)) < 1:
            raise ModelError(f"{key} is {size}, but must be 1 or more")
    _attention_weights(config)
    _mixture_of(config)
    check_rope(config)
    if check := FAMILIES[config.model_type].check:
        check(config)
    if vision:
        vision.check(whole)


def has_latent_cache(config: PreTrainedConfig) -> bool:
    family = FAMILIES.get(_text_config(config).model_type)
    return family is not None and family.has_latent_cache


def read_model(
    config: PreTrainedConfig, reader: CheckpointReader, quantization: Quantization
) -> CausalLM:
    """For one rank. Every tensor of the checkpoint must be accounted for."""
    return _read(config, reader, Weights(reader, quantization), sees=True)


def _read(
    config: PreTrainedConfig, reader: CheckpointReader, weights: Weights, *, sees: bool
) -> CausalLM:
    _skip_prediction_layers(_text_config(config), reader)
    vision = VISION_FAMILIES.get(config.model_type)
    if vision and sees and not any(map(reader.has_module, vision.towers)):
        raise ModelError(
            f"the checkpoint has no vision tower ({vision.towers[0]}); set language_model_only"
        )
    if vision and not sees:
        for name in reader.tensors.files.names:
            if name.startswith(vision.towers):
                reader.pass_over(name)
    model = _build(config, weights, sees=sees)
    reader.check_all_read()
    return model


def _build(whole: PreTrainedConfig, weights: Weights, *, sees: bool) -> CausalLM:
    vision, config = VISION_FAMILIES.get(whole.model_type), _text_config(whole)
    bodies = vision.bodies if vision else _TEXT_BODIES
    body = next((each for each in bodies if weights.reader.has_module(f"{each}.layers")), bodies[0])
    model = FAMILIES[config.model_type].build(config, replace(weights, body=body))
    if vision and sees:  # whole on every rank, and as stored: producers leave it unquantized too
        as_stored = replace(weights.quantization, on_load=None)
        model.vision = vision.build_tower(whole, Weights(weights.reader, as_stored))
    return model


def _text_config(whole: PreTrainedConfig) -> PreTrainedConfig:
    if whole.model_type not in VISION_FAMILIES:
        return whole
    config = copy(whole.get_text_config())
    vars(config)["model_type"] = _TEXT_FAMILIES.get(config.model_type, config.model_type)
    config.tie_word_embeddings = any(
        getattr(each, "tie_word_embeddings", False) for each in (whole, config)
    )
    return config


def _mixture_of(config: PreTrainedConfig) -> Mixture | None:
    describe = FAMILIES[config.model_type].mixture
    return describe(config) if describe else None


def _attention_weights(config: PreTrainedConfig) -> int:
    """Of one layer. Sizes that are not supported are an error."""
    if has_latent_cache(config):
        return attention_weights(config)
    heads = Heads.from_config(config)
    return int(2 * (heads.query + heads.kv) * heads.size * config.hidden_size)


def _skip_prediction_layers(config: PreTrainedConfig, reader: CheckpointReader) -> None:
    stored = reader.tensors.files.names
    for layer in prediction_layers(config):
        names = [name for name in stored if name.startswith(f"model.layers.{layer}.")]
        for name in names:
            reader.pass_over(name)
        if names:
            logger.info("Skipping layer %d, which is only for predicting further tokens", layer)


def _mlp_weights(config: PreTrainedConfig) -> int:
    """Of all layers, experts included."""
    mixture = _mixture_of(config)
    inners = [dense_inner(config, mixture)] * config.num_hidden_layers
    if mixture:
        for layer in mixture.layers:
            inners[layer] = mixture.experts * mixture.inner + mixture.shared_inner
    return int(3 * config.hidden_size * sum(inners))


class NativeFactory(ModelFactory):
    """Builds the families that have a file here."""

    def __init__(self, folder: Path, whole: PreTrainedConfig, settings: Settings) -> None:
        check_supported(whole)
        super().__init__(folder, whole, settings)
        self._config = config = _text_config(whole)
        mixture = _mixture_of(config)
        self.longest_context = longest_context(config)
        attention = latent_widths(config) if has_latent_cache(config) else Heads.from_config(config)
        check_split(config, attention, mixture, self.quantization, settings)
        self._place(mixture.layers if mixture else (), mixture.experts if mixture else 0)

    def least_weight_bytes(self, dtype: torch.dtype) -> int:
        """The layers' matrices and one vocabulary."""
        config = self._config
        weights = config.num_hidden_layers * _attention_weights(config) + _mlp_weights(config)
        vocabulary = config.hidden_size * config.vocab_size * dtype.itemsize
        return int(weights * self._fewest_bits(dtype) / 8 + vocabulary)

    def _load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        place: Callable[[WeightReader], Weights],
        sees: bool,
    ) -> CausalLM:
        if self._settings.load_format == "dummy":
            random = RandomReader(device, dtype, self._settings.seed or 0)
            return _build(self._whole, place(random), sees=sees)
        with reading(TensorFiles(self._folder), device, dtype) as reader:
            return _read(self._whole, reader, place(reader), sees=sees)
