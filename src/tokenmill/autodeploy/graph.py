"""The exported graph: making it, and binding its sites to their layers."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, export
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tokenmill.autodeploy.dense import Entered, Norm
from tokenmill.autodeploy.sites import SITE, Site

aten = torch.ops.aten

TRACED_TOKENS = 7
_MOST_TOKENS = 1 << 20
_CHECKS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default)
_WAITING = (aten.bincount.default, aten.one_hot.default)


def at_site(*inputs: Node) -> Tensor:
    """The target of a node whose site is in its `meta`."""
    raise AssertionError("a site was left unbound")


def site_of(node: object) -> Site | None:
    return node.meta.get("site") if isinstance(node, Node) else None


def add_site(before: Node, site: Site, inputs: Sequence[Node]) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(at_site, tuple(inputs))
    node.meta = {"site": site, "val": before.meta.get("val")}
    return node


def take_over(old: Node, new: Node, index: int | None = None) -> None:
    """Give the old node's users the new one's result, or one of its results."""
    if index is not None:
        with new.graph.inserting_after(new):
            new = new.graph.call_function(operator.getitem, (new, index))
        new.meta["val"] = old.meta["val"]
    old.replace_all_uses_with(new)


def export_body(body: nn.Module, inputs: tuple[Tensor, Tensor], sites: list[Site]) -> GraphModule:
    """A branch on the data or on the number of tokens is an error, so none is ever frozen."""
    tokens = {0: Dim("tokens", min=1, max=_MOST_TOKENS)}
    program = export(body, inputs, dynamic_shapes=(tokens, tokens), strict=False)
    root, stored = program.graph_module, program.state_dict | program.constants
    held = {each.arg.name: each.target for each in program.graph_signature.input_specs}
    graph, copies = Graph(), dict[Node, Node]()
    for node in root.graph.nodes:
        if target := held.get(node.name):
            tensor = stored[target].detach()
            setattr(root, node.name, tensor if tensor.is_meta else tensor.to(inputs[0].device))
            copy = graph.get_attr(node.name)
        elif node.target is SITE:
            copy = graph.call_function(at_site, tuple(map(copies.get, node.args[0])))
            copy.meta["site"] = sites[node.args[1]]
        elif node.target in _CHECKS:
            continue
        else:
            copy = graph.node_copy(node, copies.__getitem__)
        if node.target is aten.view.default:  # fused layers yield slices of their results
            copy.target = aten.reshape.default
        copy.meta["val"], copies[node] = node.meta.get("val"), copy
    graph.eliminate_dead_code()
    return GraphModule(root, graph)


def waits_for_device(module: GraphModule) -> bool:
    """Whether some shape or number depends on the data, which rules out CUDA graphs."""
    return any(
        node.target in _WAITING or free_unbacked_symbols(_as_values(node.meta.get("val")))
        for node in module.graph.nodes
    )


def bind(module: GraphModule, load: Callable[[Site], nn.Module]) -> None:
    """From now on it takes the embeddings, the positions and the batch."""
    graph, layers = module.graph, dict[Node, nn.Module]()
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        batch = graph.placeholder("batch")
    for node in list(graph.nodes):
        if site := site_of(node):
            module.add_module(node.name, layer := load(site))
            with graph.inserting_before(node):
                bound = graph.call_module(node.name, (batch, *node.args))
            bound.meta, layers[bound] = {"val": node.meta["val"]}, layer
            take_over(node, bound)
            graph.erase_node(node)
    for node, layer in layers.items():
        if isinstance(layer, Norm):
            _feed_next(node, layer, layers)
    module.recompile()


def _feed_next(node: Node, norm: Norm, layers: dict[Node, nn.Module]) -> None:
    if len(node.args) > 2:  # it yields the stream too
        node = next(user for user in node.users if user.args[1] == 0)
    shape, users = node.meta["val"].shape, list(node.users)
    if len(users) == 1 and len(shape) == 3 and isinstance(shape[0], int) and shape[0] == 1:
        following = layers.get(users[0])
        if isinstance(following, Entered):
            norm.wanted = following.entry.wanted_input


def _as_values(value: Any) -> list[Any]:
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, Tensor | torch.SymInt)]
