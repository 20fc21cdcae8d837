"""Finding the sites of a transformers model, and making its modules call them."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tokenmill.autodeploy.dense import LinearSite, NormSite
from tokenmill.autodeploy.mixtures import ExpertsSite, Llama4MixtureSite, MixtureSite
from tokenmill.autodeploy.sites import Site, Switchboard
from tokenmill.kernels.norm import rms_norm_reference

_ROUTERS = re.compile(r"\.(gate|router|wg|shared_expert_gate)(\.|$)")
_WIDEST_ROUTER = 1024


def find_sites(decoder: nn.Module, prefix: str) -> dict[nn.Module, Site]:
    """But for those of attention, which show only when the model runs."""
    sites: dict[nn.Module, Site] = {}
    taken: tuple[str, ...] = ()
    for name, module in decoder.named_modules(prefix=prefix):
        if not name.startswith(taken) and (site := _site_of(name, module)):
            sites[module] = site
            taken = (f"{name}.",)
    return sites


def connect(decoder: nn.Module, prefix: str, sites: dict[nn.Module, Site]) -> Switchboard:
    board = Switchboard()
    for name, module in decoder.named_modules(prefix=prefix):
        vars(module)["tokenmill_site"] = name, board
    for module, site in sites.items():
        vars(module)["forward"] = _forward_of(site, board)
    return board


def _site_of(name: str, module: Any) -> Site | None:
    kind = type(module)
    if kind.forward is nn.Linear.forward:
        # Rounding a router would change which experts a token gets.
        if _ROUTERS.search(name) and module.out_features <= _WIDEST_ROUTER:
            return None
        return LinearSite(name, module.in_features, module.out_features, module.bias is not None)
    if kind is Conv1D:
        return LinearSite(name, module.nx, module.nf, has_bias=True)
    if kind.__name__ == "Llama4TextMoe":
        return Llama4MixtureSite(
            name, _layer(name), module.num_experts, module.shared_expert.config
        )
    if ExpertsSite.suits(name, module):
        return ExpertsSite(name, _layer(name), len(module.gate_up_proj), module)
    return _as_norm(name, module) if "RMSNorm" in kind.__name__ else None


def _layer(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdigit()), 0)


def _as_norm(name: str, module: Any) -> NormSite | None:
    """By what it computes, on inputs so small that its epsilon counts, and on large ones."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {key: each.shape for key, each in module.state_dict().items()}
    arguments = inspect.signature(module.forward).parameters
    if not isinstance(eps, float) or len(arguments) > 1 or len(shapes.get("weight", ())) != 1:
        return None
    if len(shapes) > 1:
        return None
    (size,), generator = shapes["weight"], torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(4, size, generator=generator)
    x = torch.stack(rows)[None] * torch.tensor([[eps**0.5], [1], [1e3]])
    got = torch.func.functional_call(module, {"weight": weight}, x)
    for offset in (0.0, 1.0):
        if torch.allclose(got, rms_norm_reference(x, weight + offset, eps), atol=1e-5, rtol=1e-4):
            return NormSite(name, size, eps, offset)
    return None


def _forward_of(site: Site, board: Switchboard) -> Callable[..., Any]:
    if isinstance(site, ExpertsSite):
        return partial(_call_experts, site, board)
    if isinstance(site, MixtureSite):
        return lambda x: (board.call(site, [x], x.shape[-1]), None)
    width = site.outputs if isinstance(site, LinearSite) else None
    return lambda x: board.call(site, [x], width or x.shape[-1])


def _call_experts(site: ExpertsSite, board: Switchboard, *given: Tensor, **named: Tensor) -> Tensor:
    bound = inspect.signature(type(site.stock).forward).bind(None, *given, **named)
    _, x, experts, weights = bound.args
    sized = replace(site, choices=experts.shape[-1])
    routing = [each.flatten(0, -2) for each in (experts, weights)]
    return board.call(sized, [x, *routing], x.shape[-1], key=site)
