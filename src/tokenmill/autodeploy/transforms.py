"""The rewrites of the exported graph, in order. Each returns how many places it changed."""

from collections import defaultdict
from collections.abc import Callable

from torch import Tensor
from torch.fx import Graph, Node

from tokenmill.autodeploy.dense import LinearSite, NormSite, SiblingsSite
from tokenmill.autodeploy.fuse_attention import fuse_attention
from tokenmill.autodeploy.fuse_mlp import fuse_mlps
from tokenmill.autodeploy.graph import add_site, site_of, take_over
from tokenmill.autodeploy.regions import aten, operation, shape_of


def use_positions(graph: Graph) -> int:
    """A model that counts its tokens takes them for one whole sequence, which a step is not."""
    positions = graph.find_nodes(op="placeholder")[-1]
    tokens = str(positions.meta["val"].shape[0])
    counters = [
        node
        for node in graph.find_nodes(op="call_function", target=aten.arange.default)
        if str(node.meta["val"].shape[0]) == tokens
    ]
    for node in counters:
        with graph.inserting_before(node):
            cast = graph.call_function(aten.to.dtype, (positions, node.meta["val"].dtype))
        cast.meta = node.meta
        take_over(node, cast)
    return len(counters)


def fuse_siblings(graph: Graph) -> int:
    """Linear layers with one input become one matmul."""
    families: dict[tuple[Node, bool], dict[Node, LinearSite]] = defaultdict(dict)
    for node in graph.nodes:
        if isinstance(site := site_of(node), LinearSite):
            families[node.args[0], site.has_bias][node] = site
    large = [each for each in families.values() if 1 < len(each) == len({*each.values()})]
    for family in large:
        first, parts = next(iter(family)), list(family.values())
        site = SiblingsSite(parts[0].name.rpartition(".")[0], parts)
        fused = add_site(first, site, first.all_input_nodes)
        for index, node in enumerate(family):
            take_over(node, fused, index)
    return len(large)


def fuse_residuals(graph: Graph) -> int:
    """A norm takes over the addition before it."""
    count = 0
    for norm in [node for node in graph.nodes if isinstance(site_of(node), NormSite)]:
        total, site = norm.all_input_nodes[0], site_of(norm)
        if site and _is_plain_sum(total):
            fused = add_site(total, site, total.all_input_nodes)
            take_over(norm, fused, 0)
            take_over(total, fused, 1)
            count += 1
    return count


def _is_plain_sum(node: Node) -> bool:
    terms = node.all_input_nodes
    if operation(node) is not aten.add or len(terms) != 2 or node.kwargs:
        return False
    if not all(isinstance(each.meta.get("val"), Tensor) for each in terms):
        return False
    return len({(shape_of(each), each.meta["val"].dtype) for each in terms}) == 1


TRANSFORMS: dict[str, Callable[[Graph], int]] = {
    "positions": use_positions,
    "attention blocks": fuse_attention,
    "MLP blocks": fuse_mlps,
    "sibling matmuls": fuse_siblings,
    "residual norms": fuse_residuals,
}


def transform(graph: Graph) -> dict[str, int]:
    counts = {}
    for name, rewrite in TRANSFORMS.items():
        counts[name] = rewrite(graph)
        graph.eliminate_dead_code()
    return counts
