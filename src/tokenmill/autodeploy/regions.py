"""Parts of the graph, recognized by what they compute and not by how they spell it.

A part is run on random numbers and compared with the layer that might replace it. That is proof
enough only for smooth operations, so a part may hold no others: a clamp could go unnoticed.
"""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from tokenmill.autodeploy.dense import Columns, LinearSite
from tokenmill.autodeploy.graph import site_of

aten = torch.ops.aten

COPIES = {aten.to, aten._to_copy, aten.contiguous, aten.clone, aten.alias, aten.type_as}
LAYOUT = COPIES | {
    *(aten.reshape, aten.transpose, aten.permute, aten.flatten, aten.unflatten),
    *(aten.squeeze, aten.unsqueeze, aten.slice, aten.select, aten.narrow),
    *(aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, operator.getitem),
}
Values = Mapping[Node, Tensor | Callable[[Tensor], Tensor]]


def operation(node: Node) -> object:
    """Whichever overload it is. Dropout does nothing outside training."""
    found = getattr(node.target, "overloadpacket", node.target)
    return aten.alias if found is aten.dropout and not node.args[2] else found


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def shape_of(node: Node) -> tuple[int, ...]:
    """With as many tokens as were traced."""
    return tuple(map(_traced, node.meta["val"].shape))


def source_of(node: Node, through: Collection[object] = LAYOUT) -> Node:
    while operation(node) in through:
        node = node.all_input_nodes[0]
    return node


@dataclass(frozen=True)
class Region:
    inner: list[Node]  # each after its inputs
    leaves: list[Node]
    result: Node

    @classmethod
    def behind(cls, result: Node, is_inner: Callable[[Node], bool]) -> "Region":
        inner, leaves = dict[Node, None](), dict[Node, None]()

        def visit(node: Node) -> None:
            if node in inner or is_size(node):
                return
            if is_inner(node):
                for each in node.all_input_nodes:
                    visit(each)
                inner[node] = None
            else:
                leaves[node] = None

        visit(result)
        return cls(list(inner), list(leaves), result)

    def run(self, given: Values) -> Tensor:
        """On the CPU in float32. Leaves are given as tensors, and inner sites as functions."""
        values: dict[Node, Any] = {leaf: given[leaf] for leaf in self.leaves}

        def value_of(argument: Any) -> Any:
            if isinstance(argument, Node):
                return _traced(argument.meta["val"]) if is_size(argument) else values[argument]
            if isinstance(argument, torch.dtype) and argument.is_floating_point:
                return torch.float32
            return torch.device("cpu") if isinstance(argument, torch.device) else argument

        for node in self.inner:
            function: Any = given.get(node, node.target)
            arguments, options = map_aggregate((node.args, node.kwargs), value_of)
            values[node] = function(*arguments, **options)
        result: Tensor = values[self.result]
        return result

    def columns(self, linear: Node, others: Values) -> Columns | None:
        """If, given the others, each token's result is some of that token's outputs of `linear`."""
        site, shape = site_of(linear), shape_of(linear)
        assert isinstance(site, LinearSite)
        cells = torch.arange(float(torch.Size(shape).numel())).view(shape)
        found = self.run({**others, linear: cells}).flatten(0, -2)
        rows = cells.flatten(0, -2)
        numbers = found[0].long()
        if not 0 <= numbers.min() <= numbers.max() < site.outputs:
            return None
        return Columns(site, numbers) if found.equal(rows[:, numbers]) else None


def noise(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def agree(got: Tensor, want: Tensor) -> bool:
    return got.numel() == want.numel() and got.flatten().allclose(want.flatten(), 1e-4, 1e-5)


def is_private(nodes: Collection[Node], last: Node) -> bool:
    """Whether nothing but `last` needs their results."""
    return all(user is last or user in nodes or is_size(user) for n in nodes for user in n.users)


def one_input(linears: Collection[Node]) -> Node | None:
    inputs = {each.all_input_nodes[0] for each in linears}
    return inputs.pop() if len(inputs) == 1 else None


def _traced(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)
