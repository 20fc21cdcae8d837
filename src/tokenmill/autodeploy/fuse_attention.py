"""Projections, head norms, RoPE and attention as one block, which ranks split by heads."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tokenmill.autodeploy.attention import AttentionBlockSite, AttentionSite
from tokenmill.autodeploy.dense import Columns, LinearSite, NormSite, can_stack
from tokenmill.autodeploy.graph import add_site, site_of, take_over
from tokenmill.autodeploy.regions import (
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
from tokenmill.kernels.norm import rms_norm_reference

_OF_ROPE = LAYOUT | {aten.mul, aten.add, aten.sub, aten.neg, aten.cat}
Angles = tuple[Node, Node]  # cosines and sines


@dataclass(frozen=True)
class _Path:
    """From a linear layer to one of attention's inputs."""

    nodes: list[Node]
    linear: Node
    columns: Columns
    norm: NormSite | None
    angles: Angles | None


def fuse_attention(graph: Graph) -> int:
    rotations: dict[tuple[Angles, int], Node] = {}
    lasts = [node for node in graph.nodes if isinstance(site_of(node), LinearSite)]
    return sum(_fuse(last, rotations) for last in lasts)


def _fuse(last: Node, rotations: dict[tuple[Angles, int], Node]) -> bool:
    after = Region.behind(last.all_input_nodes[0], lambda node: operation(node) in LAYOUT)
    attending, last_site = after.leaves[0], site_of(last)
    site = site_of(attending)
    if len(after.leaves) > 1 or not isinstance(site, AttentionSite):
        return False
    assert isinstance(last_site, LinearSite)
    attended = noise(*shape_of(attending), seed=0)
    got = after.run({attending: attended})
    paths = [_follow(each, site.heads.size) for each in attending.args]
    query, key, value = paths
    if not (query and key and value and got.shape == attended.shape and got.equal(attended)):
        return False
    x, parts = one_input([query.linear, key.linear, value.linear]), [query, key, value]
    inside = {attending, *after.inner, *(node for path in parts for node in path.nodes)}
    columns = [path.columns for path in parts]
    if x is None or not (_are_usual(*parts) and can_stack(columns) and is_private(inside, last)):
        return False

    inputs, norms = [x], (query.norm, key.norm) if query.norm and key.norm else None
    if query.angles:
        if (kind := (query.angles, site.heads.size // 2)) not in rotations:
            with last.graph.inserting_before(last):
                rotations[kind] = last.graph.call_function(rotation_of, (*kind[0], kind[1]))
        inputs.append(rotations[kind])
    block = AttentionBlockSite(site.name, columns, norms, bool(query.angles), site, last_site)
    take_over(last, add_site(last, block, inputs))
    return True


def rotation_of(cosines: Tensor, sines: Tensor, pairs: int) -> Tensor:
    return torch.cat([cosines[..., :pairs], sines[..., :pairs]], dim=-1).flatten(0, -2).float()


def _are_usual(query: _Path, key: _Path, value: _Path) -> bool:
    are_normed_alike = (query.norm and query.norm.eps) == (key.norm and key.norm.eps)
    return are_normed_alike and query.angles == key.angles and not (value.norm or value.angles)


def _follow(end: object, size: int) -> _Path | None:
    assert isinstance(end, Node)

    def is_inner(node: Node) -> bool:
        if isinstance(norm := site_of(node), NormSite):
            return norm.size == size
        is_table = source_of(node) is node and _kind_of_table(node, size) is not None
        return operation(node) in _OF_ROPE and not is_table

    region = Region.behind(end, is_inner)
    linears = [node for node in region.leaves if isinstance(site_of(node), LinearSite)]
    norms = [node for node in region.inner if site_of(node)]
    tables = {_kind_of_table(node, size): node for node in region.leaves if node not in linears}
    if len(linears) != 1 or len(norms) > 1 or len(region.leaves) != 1 + len(tables):
        return None
    if tables and tables.keys() != {aten.cos, aten.sin}:
        return None
    angles = (tables[aten.cos], tables[aten.sin]) if tables else None
    still = {node: torch.full(shape_of(node), float(f is aten.cos)) for f, node in tables.items()}
    columns = region.columns(linears[0], still | dict.fromkeys(norms, torch.clone))
    if columns is None or not _computes_rope(region, linears[0], columns, norms, angles, size):
        return None
    # A table's own views may serve other layers too.
    own = [node for node in region.inner if source_of(node) not in tables.values()]
    norm = site_of(norms[0]) if norms else None
    assert norm is None or isinstance(norm, NormSite)
    return _Path([*linears, *own], linears[0], columns, norm, angles)


def _kind_of_table(node: Node, size: int) -> object:
    """`cos` or `sin`, if it holds those of each token's angles, once or twice over."""
    if operation(node) is aten.mul and not isinstance(node.args[1], Node):
        node = node.all_input_nodes[0]  # YaRN's gain
    if operation(node) not in (aten.cos, aten.sin):
        return None
    angles, width = node.all_input_nodes[0], shape_of(node)[-1]
    is_doubled = operation(angles) is aten.cat and len(angles.all_input_nodes) == 1
    return operation(node) if width == (size if is_doubled else size // 2) else None


def _computes_rope(
    region: Region,
    linear: Node,
    columns: Columns,
    norms: list[Node],
    angles: Angles | None,
    size: int,
) -> bool:
    outputs = noise(*shape_of(linear), seed=0)
    heads = outputs.flatten(0, -2)[:, columns.numbers].unflatten(1, (-1, size))
    norm = partial(rms_norm_reference, weight=noise(size, seed=1), eps=1e-6)
    given = {linear: outputs} | dict.fromkeys(norms, norm)
    want = norm(heads) if norms else heads
    if angles:
        cosines, sines = tables = noise(2, len(heads), 1, size // 2, seed=2)
        for node, table in zip(angles, tables, strict=True):
            shape = shape_of(node)
            if shape[-1] * len(heads) != torch.Size(shape).numel():
                return False
            given[node] = table.repeat(1, 1, 2)[..., : shape[-1]].reshape(shape)
        first, second = want.chunk(2, dim=2)
        want = torch.cat([first * cosines - second * sines, second * cosines + first * sines], 2)
    return agree(region.run(given), want)
