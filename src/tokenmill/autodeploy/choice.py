"""Which factory builds a model."""

from pathlib import Path

from transformers import PreTrainedConfig

from tokenmill.config.settings import Settings
from tokenmill.models.factory import NativeFactory, has_native_file
from tokenmill.models.loading import ModelFactory


def uses_autodeploy(config: PreTrainedConfig, settings: Settings) -> bool:
    if settings.model_impl == "auto":
        return not has_native_file(config)
    return settings.model_impl == "autodeploy"


def choose_factory(folder: Path, config: PreTrainedConfig, settings: Settings) -> ModelFactory:
    if not uses_autodeploy(config, settings):
        return NativeFactory(folder, config, settings)
    from tokenmill.autodeploy.factory import AutoFactory  # takes seconds to import

    return AutoFactory(folder, config, settings)
