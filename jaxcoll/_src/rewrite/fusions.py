"""Makes and edits XLA's loop fusions. The pass comes too late for XLA to fuse what it adds."""

from collections.abc import Mapping
from typing import Any

from jaxcoll._src.hlo import graph, sharing
from jaxcoll._src.hlo.arrays import Array
from jaxcoll._src.hlo.graph import Computation, Node


def is_loop(node: Node) -> bool:
    """Whether it is a fusion that computes one new array, an element at a time."""
    is_fusion = node.opcode == "fusion" and node.proto.fusion_kind == "kLoop" and node.is_array
    return is_fusion and not sharing.updates_in_place(node) and node.called().caller is node


def around(node: Node) -> Node | None:
    """The fusion that `node` is part of."""
    return node.home.caller if node.home.proto.is_fusion_computation else None


def inputs_of(node: Node) -> list[Node] | None:
    """What `extract` would read. None if it would repeat heavy work, or work in place."""
    if (fusion := around(node)) is None:
        return [node]
    parts = graph.in_order([node])
    if any(p.opcode in ("dot", "fusion", *sharing.IN_PLACE) for p in parts if not p.is_dead):
        return None
    return [fusion.operands[p.proto.parameter_number] for p in parts if p.opcode == "parameter"]


def extract(root: Node, given: Mapping[Node, Node] | None = None, type: str | None = None) -> Node:
    """Computes a part of a fusion beside it, perhaps converted to `type`.

    `given` has parts that are computed there already.
    """
    fusion = around(root)
    assert fusion is not None
    home = fusion.home
    outer = dict(zip(root.home.parameters, fusion.operands, strict=True)) | dict(given or {})
    if root in outer:
        return outer[root]
    if root.opcode == "constant":
        return home.adopt(root.proto, [], fusion.position)
    body, operands = home.program.new_computation(is_fusion=True), []
    copies: dict[Node, Node] = {}
    needed, pending = {root}, [root]
    while pending:
        new = set() if (node := pending.pop()) in outer else set(node.operands) - needed
        needed |= new
        pending += new
    for node in graph.in_order([root]):
        if node in needed and node in outer:
            copies[node] = body.parameter(outer[node])
            operands.append(outer[node])
        elif node in needed:
            copies[node] = body.adopt(node.proto, [copies[x] for x in node.operands], 0)
    body.root = copies[root]
    if type is not None:
        body.root = body.add("convert", root.array.astype(type), [body.root], root)
    made = _call(body, operands, fusion)
    if fusion.proto.fusion_kind == "kLoop" and _dims(root) == _dims(fusion):
        # It says among how many threads XLA divides the result.
        made.proto.backend_config = fusion.proto.backend_config
        if fusion.proto.HasField("backend_config_payload"):
            made.proto.backend_config_payload.CopyFrom(fusion.proto.backend_config_payload)
    return made


def apply(opcode: str, operand: Node, result: Array, **fields: Any) -> Node:
    """A fusion of one instruction."""
    body = operand.home.program.new_computation(is_fusion=True)
    body.root = body.add(opcode, result, [body.parameter(operand)], operand, **fields)
    return _call(body, [operand], operand)


def widen_inside(fusion: Node, wide: Node, narrow: Node) -> None:
    """Has the fusion read `narrow` instead of `wide`, and convert it itself."""
    body = fusion.called()
    for index in list(wide.uses[fusion]):
        parameter = body.parameters[index]
        body.divert(parameter, body.add("convert", parameter.proto.shape, [parameter], parameter))
        parameter.set_type_like(narrow)
        fusion.set_operand(index, narrow)


def _dims(node: Node) -> list[Any]:
    return [list(node.proto.shape.dimensions), list(node.proto.shape.layout.minor_to_major)]


def _call(body: Computation, operands: list[Node], like: Node) -> Node:
    body.caller = like.home.add(
        "fusion",
        body.root.proto.shape,
        operands,
        like,
        name=f"{body.root.opcode}_fusion",
        fusion_kind="kLoop",
        called_computation_ids=[body.proto.id],
    )
    return body.caller
