"""Writes the custom calls that take the place of XLA's instructions."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from jaxcoll._src.core.groups import Placement
from jaxcoll._src.rewrite import fusions, schema, sharing, sources
from jaxcoll._src.rewrite.arrays import Array
from jaxcoll._src.rewrite.graph import Node

Attributes = Mapping[str, str | int | Sequence[int]]

ALONE = Placement((), (), ())  # that of a call that talks to no peer


def emit(
    old: Node,
    target: str,
    operands: Sequence[Node],
    result: Array | schema.Shape,
    placement: Placement,
    attributes: Attributes,
) -> Node:
    """A call that waits for all that `old` does. Its attributes include `name` and `why`."""
    home = old.home
    position = home.integer(-1, old) if placement == ALONE else home.partition(old)
    given = {"detail": "", "params": (), **asdict(placement), **attributes}
    config = ", ".join(f"{name} = {_spell(value)}" for name, value in sorted(given.items()))
    call = home.add(
        "custom-call",
        result,
        [position, *operands],
        old,
        name="jaxcoll_" + str(attributes["name"]).replace(" + ", "_").replace("-", "_"),
        custom_call_target=target,
        custom_call_api_version=schema.TYPED_FFI,
        backend_config=f"{{{config}}}".encode(),
    )
    call.after += old.predecessors
    return call


def _spell(value: str | int | Sequence[int]) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, int):
        return f"{value:d} : i64"
    return f"array<i64: {', '.join(map(str, value))}>" if value else "array<i64>"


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
