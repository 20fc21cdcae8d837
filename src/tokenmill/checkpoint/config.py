"""config.json, with the user's overrides, as a transformers config."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tokenmill.checkpoint.json_files import read_json
from tokenmill.errors import ModelError

logger = logging.getLogger(__name__)

_ROPE_KEYS = {"rope_theta", "rope_scaling", "rope_parameters"}
_UNSCALED_ROPE_KEYS = {"rope_theta", "partial_rotary_factor"}
_WINDOW_KEYS = {"sliding_window", "use_sliding_window", "max_window_layers"}
# A saved config lists these for each layer, which would overrule the values that they came from.
_LISTS_BY_LAYER = {
    "layer_types": {
        *_WINDOW_KEYS,
        "attention_chunk_size",
        "no_rope_layers",
        "no_rope_layer_interval",
    },
    "no_rope_layers": {"no_rope_layer_interval"},
    "moe_layers": {"interleave_moe_layer_step"},
}
_EXPERT_COUNT_KEYS = {"num_experts", "num_local_experts"}
_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}  # model types that only rename an architecture


def load_config(
    folder: Path, *, overrides: Mapping[str, Any] | None, trust_remote_code: bool
) -> PreTrainedConfig:
    """Overrides edit the JSON, not the finished object, so that derived values follow them."""
    stored = read_config(folder)
    overrides = deepcopy(dict(overrides or {}))
    config = config_from(folder, stored, overrides, trust_remote_code=trust_remote_code)
    config_class = type(config)
    known = {*stored, *dir(config_class), *_ROPE_KEYS, "quantization_config", "head_dim"}
    if known & _EXPERT_COUNT_KEYS:
        known |= _EXPERT_COUNT_KEYS
    for key in sorted(overrides.keys() - known):
        logger.warning("hf_overrides sets %r, which %s does not know", key, config_class.__name__)
    return config


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.is_file():
        raise ModelError(f"{folder} has no config.json, so it is not a Hugging Face model")
    return read_json(path)


def config_from(
    folder: Path,
    stored: dict[str, Any],
    overrides: dict[str, Any] | None = None,
    *,
    trust_remote_code: bool = False,
) -> PreTrainedConfig:
    try:
        fields = _apply_overrides(stored, overrides or {})
        if (model_type := str(fields.get("model_type"))) in _OTHER_NAMES:
            fields["model_type"] = _OTHER_NAMES[model_type]
        _mend_switches(fields)
        config_class = _config_class(folder, fields, trust_remote_code)
        config = config_class.from_dict(fields, name_or_path=str(folder))
        config.get_text_config()  # fails if there are several
        return config
    except ModelError:
        raise
    except Exception as error:  # config classes validate with errors of any type
        source = f"{folder / 'config.json'}{' with hf_overrides' if overrides else ''}"
        raise ModelError(f"{source} is not valid: {' '.join(str(error).split())}") from error


def _config_class(
    folder: Path, fields: dict[str, Any], trust_remote_code: bool
) -> type[PreTrainedConfig]:
    model_type = fields.get("model_type")
    own_class = (fields.get("auto_map") or {}).get("AutoConfig")
    if own_class and trust_remote_code:
        return get_class_from_dynamic_module(own_class, folder)
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    if own_class:
        raise ModelError(
            f"the config of model type {model_type!r} is Python code in {folder}; "
            "set trust_remote_code to let it run"
        )
    if model_type is None:
        raise ModelError(f"{folder / 'config.json'} has no model_type")
    raise ModelError(
        f"model type {model_type!r} is not supported: "
        f"transformers {transformers.__version__} does not know it"
    )


def _mend_switches(fields: dict[str, Any]) -> None:
    """Some of Llama 4's configs have a number for this one, which transformers now refuses."""
    for part in (fields, fields.get("text_config")):
        if isinstance(part, dict) and type(part.get("attn_temperature_tuning")) is int:
            part["attn_temperature_tuning"] = bool(part["attn_temperature_tuning"])


def _apply_overrides(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    fields = stored | overrides
    for key, value in overrides.items():
        is_sub_model = key.endswith("_config") and key != "quantization_config"
        if is_sub_model and isinstance(value, dict) and isinstance(stored.get(key), dict):
            fields[key] = _apply_overrides(stored[key], value)

    if "torch_dtype" in overrides:
        fields["dtype"] = overrides.get("dtype", overrides["torch_dtype"])

    # Some config classes know only one spelling, and would keep their default beside the other.
    for source in (stored, overrides):
        if len(given := source.keys() & _EXPERT_COUNT_KEYS) == 1:
            fields |= dict.fromkeys(_EXPERT_COUNT_KEYS, source[given.pop()])

    for key, sources in _LISTS_BY_LAYER.items():
        if stored.get(key) and key not in overrides:
            had = stored.get("num_hidden_layers", len(stored[key]))
            layers = overrides.get("num_hidden_layers", had)
            fields[key] = stored[key][:layers]
            if overrides.keys() & sources or layers > had:
                del fields[key]

    if overrides.keys() & _ROPE_KEYS or {"rope_scaling", "rope_parameters"} <= stored.keys():
        fields.pop("rope_scaling", None)
        fields["rope_parameters"] = _merge_rope(_merge_rope({}, stored), overrides)
    return fields


def _merge_rope(current: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """`current` updated by `source`, in the old spelling or the new.

    Where the two spellings meet, transformers keeps one and drops the other, which can put
    the base back to 10000 without a word.
    """
    given: dict[str, Any] = {}
    for spelling in ("rope_parameters", "rope_scaling"):
        given |= source.get(spelling) or {}
        if "type" in given:
            given["rope_type"] = given.pop("type")
    scaling_removed = not given and source.keys() & {"rope_scaling", "rope_parameters"}
    if scaling_removed or "rope_type" in given:
        current = {key: current[key] for key in current.keys() & _UNSCALED_ROPE_KEYS}
    if source.get("rope_theta") is not None:
        given.setdefault("rope_theta", source["rope_theta"])
    return current | given
