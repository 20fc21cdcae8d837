"""A transformers model that the user holds in memory. It is only ever read."""

import json
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tokenmill.checkpoint.generation import GenerationConfig, load_generation_config
from tokenmill.checkpoint.hub import locate
from tokenmill.checkpoint.tensors import HeldTensors
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError, SettingsError
from tokenmill.quant.readers import embedded_quantization

_ADVICE = "set tokenizer to a folder or a repository, or set skip_tokenizer_init"


def config_of(model: PreTrainedModel, settings: Settings) -> PreTrainedConfig:
    for name in ("revision", "hf_overrides"):
        if getattr(settings, name):
            raise SettingsError(f"{name} cannot apply to a model that is already in memory")
    if embedded_quantization(model.config):
        raise ModelError(
            "the model in memory was loaded from a quantized checkpoint: pass its name or folder"
        )
    config = deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [_stock_class(model).__name__]
    return config


def generation_config_of(model: PreTrainedModel, config: PreTrainedConfig) -> GenerationConfig:
    """Through a file, so that it means what it would in the model's folder."""
    own = getattr(model, "generation_config", None)
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
        fields = json.dumps(own.to_diff_dict() if own else {}, default=str)
        (Path(folder) / "generation_config.json").write_text(fields)
        return load_generation_config(Path(folder), config)


def tokenizer_folder_of(model: PreTrainedModel) -> Path:
    """Where the model was loaded from."""
    if not (name := model.config.name_or_path):
        raise SettingsError(f"the model in memory was not loaded from anywhere: {_ADVICE}")
    try:
        return locate(name, revision=getattr(model.config, "_commit_hash", None), weights=False)
    except ModelError as error:
        raise SettingsError(f"{error}; for the tokenizer, {_ADVICE}") from error


def check_runs_as(model: PreTrainedModel, stock: Any) -> None:
    """Only its config and its tensors are used, so code of the user's own would be lost."""
    own = _stock_class(model)
    if not isinstance(stock, own) and not own.__module__.startswith("transformers"):
        raise ModelError(
            f"the model in memory is a {own.__name__}, but only the code of "
            f"{type(stock).__name__} would run"
        )


def _stock_class(model: PreTrainedModel) -> type:
    """ModelOpt may have put a class of its own in its place."""
    unwrap = getattr(model, "get_original_cls_by_level", None)
    return unwrap(level=0) if unwrap else type(model)


class ModelTensors(HeldTensors):
    """They stay on whichever device the model has them."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(Path("memory"), dict(model.state_dict()))
        for name, tensor in self._tensors.items():
            if type(tensor) is not Tensor or tensor.is_meta:
                raise ModelError(
                    f"the model in memory does not hold {name} as a plain tensor: it is "
                    "offloaded, sharded or on the meta device"
                )
