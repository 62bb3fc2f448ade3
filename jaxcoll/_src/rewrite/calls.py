"""Writes the custom calls that take the place of XLA's instructions."""

from collections.abc import Sequence

from jaxcoll._src.core.groups import Placement
from jaxcoll._src.hlo import schema, sharing
from jaxcoll._src.hlo.arrays import Array
from jaxcoll._src.hlo.attributes import Attributes
from jaxcoll._src.hlo.graph import Node
from jaxcoll._src.rewrite import fusions, sources

ALONE = Placement((), (), ())  # that of a call that talks to no peer


def emit(
    old: Node,
    target: str,
    operands: Sequence[Node],
    result: Array | schema.Shape,
    placement: Placement,
    attributes: Attributes,
) -> Node:
    """A call in the place of `old`. Its attributes include `name` and `why`."""
    home = old.home
    position = home.integer(-1, old) if placement == ALONE else home.partition(old)
    given = {"detail": "", "params": (), **vars(placement), **attributes}
    name = "jaxcoll_" + str(attributes["name"]).replace(" + ", "_").replace("-", "_")
    return home.call(target, [position, *operands], old, given, result, name)


def sole_consumer(node: Node) -> Node | None:
    """The one instruction that reads the array, in whatever shape."""
    user = node.sole_user
    while user is not None and user.opcode == "bitcast":
        user = user.sole_user
    return user


def conversion_after(call: Node) -> tuple[Node, frozenset[str]] | None:
    """A fusion that only converts the call's result, if the call could write in its stead.

    With it come the types that the elements pass through.
    """
    fusion = sole_consumer(call)
    if fusion is None or not fusions.is_loop(fusion) or not sharing.has_own_buffer(fusion):
        return None
    found = next((source for source in sources.trace(fusion) if source.node is call), None)
    return None if found is None else (fusion, found.types)
