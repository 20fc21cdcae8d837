"""Which formats and kernels a model's layers got."""

import logging
import re
from collections import Counter, defaultdict

from tokenmill.layers.linear import Linear
from tokenmill.models.base import CausalLM
from tokenmill.models.cost import format_name
from tokenmill.quant.formats.separate import parts_of

logger = logging.getLogger(__name__)


def log_layers(model: CausalLM) -> None:
    """A line for each kind of linear layer; a warning if one is not in the format expected."""
    kinds: dict[str, list[Linear]] = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            kinds[re.sub(r"^layers\.|\d+\.", "", name)].append(module)
    for kind, layers in kinds.items():
        level = logging.WARNING if any(layer.remark for layer in layers) else logging.INFO
        logger.log(level, "%s: %s", kind, _tally(Counter(layer.describe() for layer in layers)))


def weight_format(model: CausalLM) -> str:
    """The quantized formats of the linear layers, as in "fp8+nvfp4"; if none, their dtype."""
    linears = [module for module in model.modules() if isinstance(module, Linear)]
    formats = {part.format for linear in linears for part in parts_of(linear.weight)}
    plain = format_name(model.embed_tokens.weight.dtype)
    return "+".join(sorted(formats - {plain})) or plain


def _tally(found: Counter[str]) -> str:
    if len(found) == 1:
        return next(iter(found))
    return "; ".join(f"{count} of {found.total()} {text}" for text, count in found.most_common())
