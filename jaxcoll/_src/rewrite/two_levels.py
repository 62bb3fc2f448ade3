"""Splits a collective whose groups span hosts: calls within each host, and XLA's between them."""

from dataclasses import replace

from jaxcoll._src.core.levels import Levels
from jaxcoll._src.hlo import arrays, groups
from jaxcoll._src.hlo.arrays import Array
from jaxcoll._src.hlo.graph import Node
from jaxcoll._src.rewrite import collectives
from jaxcoll._src.rewrite.collectives import Plan

_BETWEEN = "between_hosts"  # by this name `explain` knows what the pass has left to XLA


def reason(node: Node) -> str | None:
    """Why XLA runs it, if it is a part of a split collective."""
    return "the part between the hosts" if node.proto.name.startswith(_BETWEEN) else None


def rewrite(node: Node, how: Plan, split: Levels) -> None:
    home, hosts, per_host = node.home, split.hosts, split.per_host
    is_tuple = node.is_tuple
    results = home.split(node) if is_tuple else [node]
    # A host's devices divide each of these rows among them.
    rows = hosts if node.opcode != "all-reduce" and split.is_host_by_host else 1

    def within(opcode: str, x: Node, size: int) -> Node:
        step = replace(how, opcode=opcode, kind=None if opcode == "all-gather" else how.kind)
        params = collectives.params_of(step, -1 if opcode == "all-reduce" else 1)
        inputs = [home.view(x, _in_rows(x, rows, x.array.size))]
        why = f"the part of {node.opcode} within each host"
        return collectives.emit(node, step, inputs, _in_rows(x, rows, size), params, why)

    def before(x: Node) -> Node:
        size = x.array.size
        if node.opcode != "all-gather":
            # Without equal shares, every device takes the host's whole result across.
            share = size if size % per_host else size // per_host
            x = within("all-reduce" if size % per_host else "reduce-scatter", x, share)
        pieces = hosts if node.opcode == "reduce-scatter" else 1
        return home.view(x, _in_rows(x, pieces, x.array.size))

    operands = [before(x) for x in node.operands]
    between = _between(node, operands, split)
    for index, result in enumerate(results):
        y = home.element(between, index) if is_tuple else between
        if y.array.size < result.array.size:
            y = within("all-gather", y, result.array.size)
        if not result.is_dead:
            home.replace(result, home.view(y, result.array))
    home.remove(node)


def _in_rows(like: Node, rows: int, size: int) -> Array:
    return Array.dense(like.array.type, [rows, size // rows])


def _between(node: Node, operands: list[Node], split: Levels) -> Node:
    """The same collective among one device of each host, along the first of two dimensions."""
    pieces = split.hosts if node.opcode == "all-gather" else 1
    shapes = [Array.dense(x.array.type, [pieces, x.array.dims[1]]).shape() for x in operands]
    between = node.home.adopt(node.proto, operands, node.position, _BETWEEN)
    between.set_shape(arrays.tuple_shape(shapes) if node.is_tuple else shapes[0])
    proto = between.proto
    proto.dimensions[:] = [0] * len(proto.dimensions)
    proto.ClearField("original_value")
    groups.set_groups(proto, split.between)
    return between
