"""From a producer's config, and the user's settings, to a `Quantization`."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tokenmill.checkpoint.json_files import read_json
from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.quant.description import Quantization
from tokenmill.quant.readers.awq import read_awq
from tokenmill.quant.readers.compressed_tensors import read_compressed_tensors
from tokenmill.quant.readers.fp8 import read_fp8
from tokenmill.quant.readers.gptq import read_gptq, states_gptq_version
from tokenmill.quant.readers.modelopt import LAYERS_FILE, lacks_its_layers, read_modelopt
from tokenmill.quant.readers.section import Section

logger = logging.getLogger(__name__)

# By `quant_method`.
_READERS: Mapping[str, Callable[[Section], Quantization]] = {
    "modelopt": read_modelopt,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "awq": read_awq,
    "gptq": read_gptq,
}
_OTHER_NAMES = {
    "modelopt_fp8": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
}
EMBEDDED_KEYS = ("quantization_config", "compression_config")  # in config.json
# Older releases write only a file of their own, so that config.json looks unquantized.
OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def embedded_quantization(config: PreTrainedConfig) -> Any:
    """What config.json says of quantization, wherever it says it."""
    for part in (config, config.get_text_config()):
        for key in EMBEDDED_KEYS:
            if found := getattr(part, key, None):
                return found
    return None


def read_quantization(
    folder: Path, embedded: Mapping[str, Any] | None, settings: Settings
) -> Quantization:
    """`embedded` is the `quantization_config` of config.json."""
    found = _read_checkpoint(folder, embedded)
    if (wanted := settings.quantization) in found.stored_formats:
        logger.info("quantization=%r has no effect: the checkpoint is already quantized", wanted)
    elif wanted and found.stored_formats:
        raise SettingsError(
            f"quantization is {wanted!r}, but the checkpoint is already quantized to "
            f"{' and '.join(found.stored_formats)}: leave quantization unset, or use the "
            "unquantized model"
        )
    else:
        found = replace(found, on_load=wanted)
    if settings.kv_cache_dtype != "auto":
        found = replace(found, kv_cache="fp8" if settings.kv_cache_dtype == "fp8" else None)
    return replace(found, activations=settings.quantize_activations)


def _read_checkpoint(folder: Path, embedded: Mapping[str, Any] | None) -> Quantization:
    config = Section(embedded or {}, "config.json", "quantization_config")
    method = _method_of(config) if "quant_method" in config else None
    for name, producer in OWN_FILES.items():
        if method not in (None, producer) or not (folder / name).is_file():
            continue
        own = Section(read_json(folder / name), name)
        if lacks_its_layers(own) and (folder / LAYERS_FILE).is_file():
            own = Section(read_json(folder / LAYERS_FILE), LAYERS_FILE)
        if method is None or _says_more(method, own, config):
            return _READERS[_method_of(own) if "quant_method" in own else producer](own)
    return _READERS[_method_of(config)](config) if config else Quantization()


def _says_more(method: str, own: Section, embedded: Section) -> bool:
    """ModelOpt's own file always does. GPTQ's may be alone in saying how zero points are stored."""
    if method == "gptq":
        return states_gptq_version(own) and not states_gptq_version(embedded)
    return method == "modelopt"


def _method_of(config: Section) -> str:
    if "quant_method" not in config:
        if "quant_algo" in config or config.is_null("quant_algo"):  # ModelOpt 0.31
            return "modelopt"
        if "config_groups" in config or "quantization_config" in config:
            return "compressed-tensors"
    other = _OTHER_NAMES.get(str(config.get("quant_method")))
    return other or config.choice("quant_method", _READERS)
