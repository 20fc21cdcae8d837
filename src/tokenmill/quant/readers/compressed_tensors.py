"""compressed-tensors, which llm-compressor writes. Older releases leave many keys out."""

import re
from collections import defaultdict

from tokenmill.kernels.fp4 import BLOCK
from tokenmill.quant.description import Quantization, Rule
from tokenmill.quant.modules import EVERY_MODULE
from tokenmill.quant.readers.section import Section
from tokenmill.quant.schemes.base import Scheme
from tokenmill.quant.schemes.fp4 import MX_BLOCK, Mxfp4Scheme, Nvfp4Scheme, Nvfp4Spelling
from tokenmill.quant.schemes.fp8 import PER_ROW, PER_TENSOR, Activations, Block, Fp8Scheme
from tokenmill.quant.schemes.int4 import PackedInt4Scheme

_NVFP4 = Nvfp4Spelling("weight_packed", "weight_global_scale", "input_global_scale", divides=True)
_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
)
_REGEX, _EVERY_LINEAR = "re:", "Linear"
_ATTENTION = re.compile(r"(Attention|self_attn\$?)$")  # by class, by name or by regex


def read_compressed_tensors(config: Section) -> Quantization:
    # llm-compressor once noted the sparsity of every model, and stored it dense all the same.
    if sparsity := config.section("sparsity_config"):
        sparsity.choice("format", ["dense"])
    config.refuse("moe_sparsity_config", "weights must be dense")
    config.refuse("transform_config", "weights and activations are not rotated")
    if "quantization_config" in config:  # the first releases nest it
        config = config.section("quantization_config")
    rules = _rules(config.section("config_groups"))
    if rules:
        config.choice("format", _FORMATS, "dense")
    excluded = config.modules("ignore", _regex)
    if "kv_cache_scheme" not in config:
        return Quantization(rules, excluded)
    cache = config.section("kv_cache_scheme")
    _check_float(cache, bits=8)
    is_calibrated = not cache.switch("dynamic", default=False)
    if is_calibrated:
        _strategy(cache, "tensor", "attn_head")
    return Quantization(rules, excluded, kv_cache="fp8", stored_kv_scales=is_calibrated)


def _rules(groups: Section) -> tuple[Rule, ...]:
    """A name comes before any regex, those go by the alphabet, and a class comes last.

    Of two groups with the same target, the later one has it.
    """
    owners: dict[str, str] = {}
    schemes: dict[str, Scheme] = {}
    for name in groups:
        group = groups.section(name)
        if not (targets := group.names("targets")):
            raise group.malformed("targets", "a list of module names")
        # Attention itself is computed on unquantized queries, whatever the checkpoint allows.
        if "weights" in group or not all(map(_ATTENTION.search, targets)):
            schemes[name] = _scheme(group)
            owners |= dict.fromkeys(targets, name)

    def rule(name: str, targets: list[str]) -> Rule:
        return groups.section(name).modules("targets", _regex, targets), schemes[name]

    catch_all = owners.pop(_EVERY_LINEAR, None)
    regexes = sorted(target for target in owners if target.startswith(_REGEX))
    exact = defaultdict(list)
    for target in owners.keys() - regexes:
        exact[owners[target]].append(target)
    return (
        *(rule(name, exact[name]) for name in schemes if name in exact),
        *(rule(owners[target], [target]) for target in regexes),
        *([] if catch_all is None else [(EVERY_MODULE, schemes[catch_all])]),
    )


def _scheme(group: Section) -> Scheme:
    if "weights" not in group:
        raise group.malformed("weights", "a mapping")
    group.refuse("output_activations", "only weights and inputs are quantized")
    weights = group.section("weights")
    inputs = group.section("input_activations") if "input_activations" in group else None
    scheme: Scheme
    if weights.choice("type", ["float", "int"], "int") == "int":
        scheme = _int4_scheme(weights)
        group.refuse("input_activations", "INT4 weights take unquantized inputs")
    elif weights.choice("num_bits", [8, 4], 8) == 8:
        _check_float(weights, bits=8)
        scheme = Fp8Scheme(_fp8_block(weights), None if inputs is None else _fp8_inputs(inputs))
    else:
        scheme = _fp4_scheme(weights, inputs)
    group.choice("format", _FORMATS, "dense")
    return scheme


def _int4_scheme(weights: Section) -> Scheme:
    weights.choice("num_bits", [4])
    by_rows = _strategy(weights, "group", "channel") == "channel"
    order = weights.get("actorder") and weights.choice(
        "actorder", ["group", "dynamic", "weight", "static", True]
    )
    return PackedInt4Scheme(
        None if by_rows else weights.int4_group("group_size", 128),
        symmetric=weights.switch("symmetric", default=True),
        reordered=order in ("group", "dynamic", True) and not by_rows,
    )


def _fp4_scheme(weights: Section, inputs: Section | None) -> Scheme:
    _check_float(weights, bits=4)
    _strategy(weights, "tensor_group", "group")
    group = weights.choice("group_size", [BLOCK, MX_BLOCK])
    if inputs is not None:
        _check_float(inputs, bits=4)
        inputs.choice("group_size", [group])
    return Mxfp4Scheme() if group == MX_BLOCK else Nvfp4Scheme(_NVFP4, inputs is not None)


def _fp8_block(weights: Section) -> Block:
    match _strategy(weights, "tensor", "channel", "group", "block"):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_ROW
        case "group":
            return 1, weights.size("group_size")
        case _:
            return weights.block("block_structure")


def _fp8_inputs(inputs: Section) -> Activations:
    _check_float(inputs, bits=8)
    if not inputs.switch("dynamic", default=False):
        _strategy(inputs, "tensor")
        return "static"
    # One scale fitted to a whole step would make each request depend on the others.
    is_grouped = _strategy(inputs, "token", "tensor", "group") == "group"
    return inputs.size("group_size") if is_grouped else "token"


def _check_float(numbers: Section, *, bits: int) -> None:
    numbers.choice("type", ["float"])
    numbers.choice("num_bits", [bits], 8)
    numbers.choice("symmetric", [True], True)


def _strategy(numbers: Section, *supported: str) -> str:
    size = numbers.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    return numbers.choice("strategy", supported, implied)


def _regex(entry: str) -> str | None:
    return entry.removeprefix(_REGEX) if entry.startswith(_REGEX) else None
