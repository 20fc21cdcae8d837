"""NVIDIA's ModelOpt: hf_quant_config.json, or the same facts under other keys in config.json."""

import fnmatch
import re
from collections import defaultdict
from dataclasses import replace

from tokenmill.kernels.fp4 import BLOCK
from tokenmill.quant.description import Quantization, Rule
from tokenmill.quant.modules import EVERY_MODULE, OUTPUT_LAYER
from tokenmill.quant.readers.section import Section
from tokenmill.quant.schemes.base import Scheme
from tokenmill.quant.schemes.fp4 import Nvfp4Scheme, Nvfp4Spelling
from tokenmill.quant.schemes.fp8 import PER_ROW, PER_TENSOR, Fp8Scheme
from tokenmill.quant.schemes.int4 import SignedInt4Scheme

_NVFP4 = Nvfp4Spelling("weight", "weight_scale_2", "input_scale", divides=False)
# Layers taken over from a model that was published in block FP8 keep the second name.
_BLOCK_SCALE_ROLES = ("weight_scale", "weight_scale_inv")
_SCHEMES: dict[str, Scheme] = {
    "FP8": Fp8Scheme(PER_TENSOR, "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Scheme(PER_ROW, "token"),
    "FP8_PB_WO": Fp8Scheme((128, 128), None, _BLOCK_SCALE_ROLES),
    "FP8_BLOCK_SCALES": Fp8Scheme((128, 128), 128, _BLOCK_SCALE_ROLES),
    "NVFP4": Nvfp4Scheme(_NVFP4, activations=True),
    "NVFP4_AWQ": Nvfp4Scheme(_NVFP4, activations=True),
    "W4A16_NVFP4": Nvfp4Scheme(_NVFP4, activations=False),
    "W4A16_AWQ": SignedInt4Scheme(128, symmetric=True),
}
_MIXED = "MIXED_PRECISION"
LAYERS_FILE = "quant_cfg.json"


def read_modelopt(config: Section) -> Quantization:
    if "quantization" in config:
        config = config.section("quantization")
    has_fp8_cache = _has_fp8_cache(config)
    excluded = config.modules(config.first_of("exclude_modules", "ignore"), _glob)
    rules: tuple[Rule, ...]
    if config.is_null("quant_algo") or (has_fp8_cache and "quant_algo" not in config):
        rules = ()
    elif config.choice("quant_algo", [*_SCHEMES, _MIXED]) == _MIXED:
        rules = _mixed_rules(config)
    else:
        rules = ((EVERY_MODULE, _scheme(config)),)
        excluded |= OUTPUT_LAYER  # which not every release lists
    return Quantization(
        rules, excluded, kv_cache="fp8" if has_fp8_cache else None, stored_kv_scales=has_fp8_cache
    )


def lacks_its_layers(config: Section) -> bool:
    """Older releases list the layers of a mixed model in a further file, `LAYERS_FILE`."""
    section = config.section("quantization")
    return section.get("quant_algo") == _MIXED and "quantized_layers" not in section


def _scheme(config: Section) -> Scheme:
    scheme = _SCHEMES[config.choice("quant_algo", _SCHEMES)]
    if isinstance(scheme, Nvfp4Scheme):
        config.choice("group_size", [BLOCK], BLOCK)
    if isinstance(scheme, SignedInt4Scheme):
        config.choice("has_zero_point", [False], False)
        return replace(scheme, group=config.int4_group("group_size", scheme.group))
    return scheme


def _mixed_rules(config: Section) -> tuple[Rule, ...]:
    if not (layers := config.section("quantized_layers")):
        raise config.malformed("quantized_layers", "a mapping from modules to their schemes")
    names_by_scheme = defaultdict(list)
    for name in layers:
        names_by_scheme[_scheme(layers.section(name))].append(name)
    return tuple(
        (config.modules("quantized_layers", _glob, names), scheme)
        for scheme, names in names_by_scheme.items()
    )


def _has_fp8_cache(config: Section) -> bool:
    key = config.first_of("kv_cache_quant_algo", "kv_cache_scheme")
    if isinstance(config.get(key), dict):
        config.section(key).choice("type", ["float"])
        config.section(key).choice("num_bits", [8])
        return True
    return config.choice(key, ["FP8", "none"], "none") == "FP8"


def _glob(entry: str) -> str | None:
    return fnmatch.translate(entry) if re.search(r"[*?\[]", entry) else None
