"""AutoGPTQ, GPTQModel and optimum: config.json, or quantize_config.json."""

from dataclasses import replace

from tokenmill.quant.description import Quantization, Rule
from tokenmill.quant.modules import EVERY_MODULE, OUTPUT_LAYER, Modules
from tokenmill.quant.readers.section import Section
from tokenmill.quant.schemes.int4 import GptqScheme

_SKIP, _OVERRIDE = "-:", "+:"  # how the regexes under `dynamic` begin; the second is optional
_VERSION_KEYS = ("checkpoint_format", "format")


def read_gptq(config: Section) -> Quantization:
    config.choice("bits", [4])
    config.refuse("is_marlin_format", "it packs weights in another order")
    meta = config.section("meta")
    for part in (config, meta):
        part.refuse("rotation", "activations are not rotated")
    scheme = _overridden(GptqScheme(group=None, symmetric=True), config)
    if config.choice(config.first_of(*_VERSION_KEYS), ["gptq", "gptq_v2"], "gptq") == "gptq":
        by_gptqmodel = "gptqmodel" in str(meta.get("quantizer"))
        scheme = replace(scheme, zeros_lowered="by word" if by_gptqmodel else "by nibble")

    excluded = Modules() if config.switch("lm_head", default=False) else OUTPUT_LAYER
    rules: list[Rule] = []
    for entry in (dynamic := config.section("dynamic")):
        modules = config.modules("dynamic", _regex, [entry])
        if entry.startswith(_SKIP):
            excluded |= modules
        else:
            rules.append((modules, _overridden(scheme, dynamic.section(entry))))
    return Quantization((*rules, (EVERY_MODULE, scheme)), excluded)


def states_gptq_version(config: Section) -> bool:
    return any(key in config for key in _VERSION_KEYS)


def _overridden(scheme: GptqScheme, config: Section) -> GptqScheme:
    config.choice("bits", [4], 4)
    # With static groups, the order in which columns were quantized leaves no trace.
    is_static = config.switch("static_groups", default=False)
    return replace(
        scheme,
        group=config.int4_group("group_size", scheme.group),
        symmetric=config.switch("sym", default=scheme.symmetric),
        reordered=config.switch("desc_act", default=scheme.reordered) and not is_static,
    )


def _regex(entry: str) -> str:
    return entry.removeprefix(_SKIP).removeprefix(_OVERRIDE)
