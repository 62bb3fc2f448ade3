"""Edits the values that a loop only reads.

XLA may widen a weight ahead of the loop that uses it. The loop then needs the weight itself.
"""

from jaxcoll._src.rewrite import schema
from jaxcoll._src.rewrite.graph import Computation, Node

_BODY, _CONDITION = 0, 1  # among a loop's called computations


def is_body(computation: Computation) -> bool:
    loop = computation.caller
    return loop is not None and loop.opcode == "while" and loop.called(_BODY) is computation


def is_invariant(loop: Node, index: int) -> bool:
    root = loop.called(_BODY).root
    if root.opcode != "tuple":
        return False
    return _index_of(root.operands[index]) == index


def _index_of(node: Node) -> int | None:
    """Which element of its computation's parameter it is."""
    is_element = node.opcode == "get-tuple-element" and node.operands[0].opcode == "parameter"
    return node.proto.tuple_index if is_element else None


def _states(loop: Node) -> list[Node]:
    """The tuples that are taken apart: the loop's result, and its two parameters."""
    return [loop, loop.called(_BODY).parameters[0], loop.called(_CONDITION).parameters[0]]


def outside(node: Node) -> Node | None:
    """What the loop around `node` was given for it, if the loop could be given another."""
    loop, index = node.home.caller, _index_of(node)
    if loop is None or index is None or not is_body(node.home) or not is_invariant(loop, index):
        return None
    given = loop.operands[0]
    is_plain = given.opcode == "tuple" and given.sole_user is loop and not node.home.root.users
    is_plain &= loop.called(_CONDITION).caller is loop and all(
        state is not state.home.root and all(u.opcode == "get-tuple-element" for u in state.users)
        for state in _states(loop)
    )
    return given.operands[index] if is_plain else None


def pass_in(loop: Node, value: Node) -> Node:
    """Makes `value` known in the body, at the end of the loop's state."""
    body, given = loop.called(_BODY), loop.operands[0]
    for index, operand in enumerate(given.operands):
        if operand is value and is_invariant(loop, index):
            return body.root.operands[index]
    for node in _retyped(loop):
        node.proto.shape.tuple_shapes.append(value.proto.shape)
    given.append_operand(value)
    body.root.append_operand(body.element(body.parameters[0], len(given.operands) - 1))
    return body.root.operands[-1]


def drop_if_unused(loop: Node, index: int) -> None:
    """Leaves a zero in the place of an invariant, since XLA's notes on the loop count places."""
    body, given = loop.called(_BODY), loop.operands[0]
    passed_on = body.root.operands[index]
    reads = [u for state in _states(loop) for u in state.users if u.proto.tuple_index == index]
    if reads == [passed_on] and passed_on.sole_user is body.root:
        zero = loop.home.integer(0, loop)
        given.set_operand(index, zero)
        passed_on.proto.shape.CopyFrom(zero.proto.shape)
        for node in _retyped(loop):
            shape: schema.Shape = node.proto.shape.tuple_shapes[index]
            shape.CopyFrom(zero.proto.shape)


def _retyped(loop: Node) -> list[Node]:
    """All that have the type of the loop's state, which is about to change."""
    nodes = [*_states(loop), loop.operands[0], loop.called(_BODY).root]
    for node in nodes:
        node.proto.ClearField("original_value")
        node.home.is_edited = True
    return nodes
