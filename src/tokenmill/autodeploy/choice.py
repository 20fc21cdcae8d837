"""Which factory builds a model."""

import logging
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedConfig

from tokenmill.checkpoint.layout import MODELOPT_STATE
from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.models.factory import NativeFactory, has_native_file
from tokenmill.models.loading import ModelFactory, has_saved_quantizers

if TYPE_CHECKING:  # takes seconds to import
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)


def settle_model_impl(
    source: "Path | PreTrainedModel", config: PreTrainedConfig, settings: Settings
) -> Settings:
    """A model in memory and saved quantizers go by the names of transformers' modules."""
    if isinstance(source, Path) and not has_saved_quantizers(source, config):
        return settings
    if settings.model_impl == "native":
        what = f"saved with {MODELOPT_STATE}" if isinstance(source, Path) else "in memory"
        raise SettingsError(f"model_impl is 'native', but a model {what} needs AutoDeploy")
    return replace(settings, model_impl="autodeploy")


def without_origin(config: PreTrainedConfig) -> PreTrainedConfig:
    """Once asked to, ModelOpt restores a folder's state into any model whose config names it."""
    origin, has_own_code = config.name_or_path, getattr(config, "auto_map", None)
    if "modelopt" not in sys.modules or not origin or (has_own_code and "--" in origin):
        return config
    config = deepcopy(config)
    classes = getattr(config, "auto_map", None) or {}
    for key, code in classes.items():
        if isinstance(code, str) and "--" not in code:
            classes[key] = f"{origin}--{code}"  # transformers' way to say where the code is
    config.name_or_path = config.get_text_config().name_or_path = ""
    return config


def uses_autodeploy(config: PreTrainedConfig, settings: Settings) -> bool:
    if settings.model_impl == "auto":
        return not has_native_file(config)
    return settings.model_impl == "autodeploy"


def check_text_suffices(config: PreTrainedConfig, settings: Settings) -> None:
    """AutoDeploy loads no vision tower. Otherwise only a request with an image would show that."""
    if getattr(config, "vision_config", None) is None or not settings.media_limits["image"]:
        return
    fault = f"AutoDeploy serves only the text of this {config.model_type}, without its vision tower"
    if any((settings.limit_mm_per_prompt or {}).values()) or settings.mm_processor_kwargs:
        raise SettingsError(f"{fault}: leave out limit_mm_per_prompt and mm_processor_kwargs")
    logger.warning("%s; language_model_only turns this warning off", fault)


def choose_factory(
    source: "Path | PreTrainedModel", config: PreTrainedConfig, settings: Settings
) -> ModelFactory:
    settings = settle_model_impl(source, config, settings)
    if isinstance(source, Path) and not uses_autodeploy(config, settings):
        return NativeFactory(source, config, settings)
    from tokenmill.autodeploy.factory import AutoFactory  # takes seconds to import

    return AutoFactory(source, without_origin(config), settings)
