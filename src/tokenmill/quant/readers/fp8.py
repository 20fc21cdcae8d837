"""`quant_method: "fp8"`: by blocks from DeepSeek and transformers, by tensors from AutoFP8."""

import re

from tokenmill.quant.description import Quantization
from tokenmill.quant.modules import EVERY_MODULE, OUTPUT_LAYER
from tokenmill.quant.readers.section import Section
from tokenmill.quant.schemes.fp8 import PER_TENSOR, Fp8Scheme

_SCALE_ROLES = ("weight_scale_inv", "weight_scale")


def read_fp8(config: Section) -> Quantization:
    config.choice("fmt", ["e4m3"], "e4m3")
    config.choice("scale_fmt", ["float", "ue8m0"], "float")
    config.choice("expert_dtype", ["fp8"], "fp8")
    is_static = config.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    if "weight_block_size" in config:
        block = config.block("weight_block_size")
        scheme = Fp8Scheme(block, "static" if is_static else block[1], _SCALE_ROLES)
    else:
        scheme = Fp8Scheme(PER_TENSOR, "static" if is_static else "token", _SCALE_ROLES[::-1])
    excluded = (
        OUTPUT_LAYER
        | config.modules("modules_to_not_convert", _prefix_or_suffix)
        | config.modules("ignored_layers", _prefix_or_suffix)
    )
    rules = ((EVERY_MODULE, scheme),)
    if "kv_cache_scheme" not in config:
        return Quantization(rules, excluded)
    config.choice("kv_cache_scheme", ["static"])
    return Quantization(rules, excluded, kv_cache="fp8", stored_kv_scales=True)


def _prefix_or_suffix(entry: str) -> str:
    """A regex that matches from the start up to a dot, or else the literal end of a name."""
    regex = f".{entry}" if entry.startswith("*") else entry  # some configs hold globs
    return rf"(?:{regex})(?:$|(?=\.)|(?<=\.))|.*{re.escape(entry)}$"
