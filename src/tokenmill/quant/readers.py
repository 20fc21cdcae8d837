"""From a producer's config, and the user's settings, to a `Quantization`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenmill.checkpoint.json_files import read_json
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError
from tokenmill.quant.description import Quantization

logger = logging.getLogger(__name__)


def read_quantization(
    folder: Path, embedded: Mapping[str, Any] | None, settings: Settings
) -> Quantization:
    """`embedded` is the `quantization_config` of config.json."""
    found = _read_checkpoint(folder, embedded)
    if settings.quantization == "fp8":
        if found.stored:
            logger.info("quantization='fp8' has no effect: the checkpoint is already FP8")
        else:
            found = replace(found, on_load="fp8")
    if settings.kv_cache_dtype != "auto":
        found = replace(found, kv_cache="fp8" if settings.kv_cache_dtype == "fp8" else None)
    return replace(found, activations=settings.quantize_activations)


def _read_checkpoint(folder: Path, embedded: Mapping[str, Any] | None) -> Quantization:
    # Older ModelOpt releases write only this file, or leave `quant_method` out of config.json.
    if (path := folder / "hf_quant_config.json").is_file():
        section = read_json(path).get("quantization")
        if not isinstance(section, dict):
            raise ModelError(f"{path} has no 'quantization' section")
        return _read_modelopt(
            section.get("quant_algo"),
            section.get("kv_cache_quant_algo"),
            section.get("exclude_modules"),
        )
    if not embedded:
        return Quantization()
    if (method := embedded.get("quant_method")) != "modelopt":
        raise _unsupported(f"the method {method!r}")
    kv_cache = embedded.get("kv_cache_scheme")
    if isinstance(kv_cache, dict) and (kv_cache.get("type"), kv_cache.get("num_bits")) == (
        "float",
        8,
    ):
        kv_cache = "FP8"
    return _read_modelopt(embedded.get("quant_algo"), kv_cache, embedded.get("ignore"))


def _read_modelopt(weights: Any, kv_cache: Any, excluded: Any) -> Quantization:
    for algorithm in (weights, kv_cache):
        if algorithm not in (None, "FP8"):
            raise _unsupported(f"ModelOpt's {algorithm!r}")
    return Quantization(
        stored="fp8" if weights else None,
        kv_cache="fp8" if kv_cache else None,
        stored_kv_scales=bool(kv_cache),
        excluded=tuple(map(str, excluded or ())),
    )


def _unsupported(scheme: str) -> ModelError:
    return ModelError(
        f"the checkpoint is quantized with {scheme}, which is not supported; use a ModelOpt FP8 "
        "checkpoint, or the unquantized model with quantization='fp8'"
    )
