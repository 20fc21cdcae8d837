"""Which formats and kernels a model's layers got."""

import re
from collections import Counter, defaultdict

from tokenmill.layers.linear import Linear
from tokenmill.models.base import CausalLM
from tokenmill.quant.formats.separate import parts_of


def describe_layers(model: CausalLM) -> list[str]:
    """A line for each kind of linear layer, with counts where its layers differ."""
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            kinds[re.sub(r"^layers\.|\d+\.", "", name)][module.describe()] += 1
    return [f"{kind}: {_tally(found)}" for kind, found in kinds.items()]


def weight_format(model: CausalLM) -> str:
    """The quantized formats of the linear layers, as in "fp8+nvfp4"; if none, their dtype."""
    linears = [module for module in model.modules() if isinstance(module, Linear)]
    formats = {part.format for linear in linears for part in parts_of(linear.weight)}
    plain = str(model.embed_tokens.weight.dtype).removeprefix("torch.")
    return "+".join(sorted(formats - {plain})) or plain


def _tally(found: Counter[str]) -> str:
    if len(found) == 1:
        return next(iter(found))
    return "; ".join(f"{count} of {found.total()} {text}" for text, count in found.most_common())
