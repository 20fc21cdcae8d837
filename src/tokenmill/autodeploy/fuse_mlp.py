"""An MLP's projections and activation as one block, which ranks split by its inner size."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from tokenmill.autodeploy.dense import Columns, LinearSite, MlpSite, can_stack
from tokenmill.autodeploy.graph import add_site, site_of, take_over
from tokenmill.autodeploy.regions import (
    COPIES,
    LAYOUT,
    Region,
    agree,
    aten,
    is_private,
    noise,
    one_input,
    operation,
    shape_of,
    source_of,
)

_OF_SWIGLU = COPIES | {aten.mul, aten.silu, aten.sigmoid}


def fuse_mlps(graph: Graph) -> int:
    return sum(_fuse(node) for node in list(graph.nodes) if isinstance(site_of(node), LinearSite))


def _fuse(last: Node) -> bool:
    last_site = site_of(last)
    assert isinstance(last_site, LinearSite)
    activation = Region.behind(last.all_input_nodes[0], _is_pointwise)
    linears = [source_of(leaf) for leaf in activation.leaves]
    if not (activation.inner and all(isinstance(site_of(each), LinearSite) for each in linears)):
        return False
    views = [Region.behind(leaf, lambda n: operation(n) in LAYOUT) for leaf in activation.leaves]
    if any(
        len(view.leaves) > 1 or shape_of(view.result) != shape_of(activation.result)
        for view in views
    ):
        return False
    found = [view.columns(linear, {}) for view, linear in zip(views, linears, strict=True)]
    parts: list[Columns] = [each for each in found if each]
    inside = {*linears, *activation.inner, *(node for view in views for node in view.inner)}
    x = one_input(linears)
    if x is None or len(parts) < len(found) or not (can_stack(parts) and is_private(inside, last)):
        return False
    if shape_of(x)[:-1] != shape_of(last)[:-1]:
        return False

    name, order = last_site.name.rpartition(".")[0], _swiglu_order(activation)
    if order:
        site = MlpSite(name, [parts[index] for index in order], None, last_site)
    else:
        site = MlpSite(name, parts, _as_function(activation), last_site)
    take_over(last, add_site(last, site, [x]))
    return True


def _is_pointwise(node: Node) -> bool:
    if any(not isinstance(each.meta.get("val"), Tensor) for each in node.all_input_nodes):
        return False
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not node.is_impure()
    return is_pointwise or operation(node) in COPIES | {aten.gelu, aten.square}


def _swiglu_order(activation: Region) -> tuple[int, int] | None:
    """Which leaves are the gate and the up projection."""
    if len(activation.leaves) != 2 or any(operation(n) not in _OF_SWIGLU for n in activation.inner):
        return None
    values = 3 * noise(2, 64, seed=0)
    got = activation.run(dict(zip(activation.leaves, values, strict=True)))
    orders = (0, 1), (1, 0)
    return next((o for o in orders if agree(got, F.silu(values[o[0]]) * values[o[1]])), None)


def _as_function(region: Region) -> Callable[..., Tensor]:
    graph = Graph()
    copies = {leaf: graph.placeholder(leaf.name) for leaf in region.leaves}
    for node in region.inner:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[region.result])
    return GraphModule(nn.Module(), graph).forward
