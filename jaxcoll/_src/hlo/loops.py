"""Edits the values that a loop only reads.

XLA may widen a weight ahead of the loop that uses it. The loop then needs the weight itself.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable

from jaxcoll._src.hlo import schema
from jaxcoll._src.hlo.graph import Computation, Node

_BODY, _CONDITION = 0, 1  # among a loop's called computations

# Finding out takes as long as the state is, and no edit changes it.
_is_plain: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()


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
    if loop not in _is_plain:
        _is_plain[loop] = _can_be_extended(loop)
    return loop.operands[0].operands[index] if _is_plain[loop] else None


def _can_be_extended(loop: Node) -> bool:
    given = loop.operands[0]
    if given.opcode != "tuple" or given.sole_user is not loop or loop.called(_BODY).root.uses:
        return False
    return loop.called(_CONDITION).caller is loop and all(
        state is not state.home.root and all(u.opcode == "get-tuple-element" for u in state.uses)
        for state in _states(loop)
    )


def pass_in(loop: Node, value: Node) -> Node:
    """Makes `value` known in the body, at the end of the loop's state."""
    body, given = loop.called(_BODY), loop.operands[0]
    for index in value.uses.get(given, ()):
        if is_invariant(loop, index):
            return body.root.operands[index]
    for node in _retyped(loop):
        node.proto.shape.tuple_shapes.append(value.proto.shape)
    given.append_operand(value)
    body.root.append_operand(body.element(body.parameters[0], len(given.operands) - 1))
    return body.root.operands[-1]


def drop_unused(loop: Node, indices: Iterable[int]) -> None:
    """Leaves a zero in the place of an invariant, since XLA's notes on the loop count places."""
    body, given = loop.called(_BODY), loop.operands[0]
    reads = defaultdict(list)
    for user in (user for state in _states(loop) for user in state.uses):
        reads[user.proto.tuple_index].append(user)
    for index in sorted(indices):
        passed_on = body.root.operands[index]
        if reads[index] == [passed_on] and passed_on.sole_user is body.root:
            zero = loop.home.integer(0, loop)
            given.set_operand(index, zero)
            passed_on.set_shape(zero.proto.shape)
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
