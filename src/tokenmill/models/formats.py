"""Which formats and kernels a model's layers got."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from tokenmill.layers.experts import Experts
from tokenmill.layers.linear import Linear
from tokenmill.models.base import CausalLM
from tokenmill.models.cost import format_name
from tokenmill.quant.experts.base import ExpertWeights
from tokenmill.quant.formats.base import LinearWeight

logger = logging.getLogger(__name__)


def log_layers(model: CausalLM) -> None:
    """A line for each kind of linear layer; a warning if one is not in the format expected."""
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    unexpected = set()
    for name, weight, remark in _weights(model):
        kind = re.sub(r"^layers\.|\d+\.", "", name)
        kinds[kind][weight.describe() + (f" ({remark})" if remark else "")] += 1
        if remark:
            unexpected.add(kind)
    for kind, found in kinds.items():
        level = logging.WARNING if kind in unexpected else logging.INFO
        logger.log(level, "%s: %s", kind, _tally(found))


def weight_format(model: CausalLM) -> str:
    """The quantized formats of the linear layers, as in "fp8+nvfp4"; if none, their dtype."""
    formats = {each for _, weight, _ in _weights(model) for each in weight.format.split("+")}
    plain = format_name(model.embed_tokens.weight.dtype)
    return "+".join(sorted(formats - {plain})) or plain


def _weights(model: CausalLM) -> Iterator[tuple[str, LinearWeight | ExpertWeights, str | None]]:
    """Each with its name, and why it is not in the format that one would expect."""
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            yield name, module.weight, module.remark
        elif isinstance(module, Experts):
            yield f"{name}.gate_up_proj", module.gate_up, module.gate_up_remark
            yield f"{name}.down_proj", module.down, module.down_remark


def _tally(found: Counter[str]) -> str:
    if len(found) == 1:
        return next(iter(found))
    return "; ".join(f"{count} of {found.total()} {text}" for text, count in found.most_common())
