"""Turns XLA's collectives into calls of the handlers."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxcoll._src.core.groups import Placement
from jaxcoll._src.core.levels import Levels
from jaxcoll._src.rewrite import arrays, calls, placing, schema, widening
from jaxcoll._src.rewrite.arrays import Array
from jaxcoll._src.rewrite.graph import LeftAlone, Node
from jaxcoll._src.rewrite.sources import Fetcher

_TARGETS = {
    "all-gather": "jaxcoll_v1_exchange",
    "all-reduce": "jaxcoll_v1_reduce",
    "all-to-all": "jaxcoll_v1_exchange_parts",
    "collective-permute": "jaxcoll_v1_permute",
    "reduce-scatter": "jaxcoll_v1_reduce",
}
OPCODES = frozenset(_TARGETS)

_KINDS = {"add": "sum", "maximum": "max", "minimum": "min"}
_BOOLEAN_KINDS = {"maximum": "max", "minimum": "min", "or": "max", "and": "min"}
_CODES = ("sum", "max", "min")  # in the handler's order


@dataclass(frozen=True)
class Plan:
    """All that follows from the instruction itself, and so is equal in all processes."""

    opcode: str
    placement: Placement
    kind: str | None = None  # of a reduction
    sources: Sequence[int] = ()  # of a permutation
    split: Levels | None = None  # if the groups span hosts; `placement` is then within each host

    @property
    def ranks(self) -> int:
        return max(self.placement.rank_of) + 1


@dataclass(frozen=True)
class Collective:
    """A call that has replaced a collective of one array."""

    call: Node
    plan: Plan
    dimension: int  # the one that is gathered or scattered, or -1


def plan(node: Node) -> Plan:
    """Raises LeftAlone unless the handlers can do it."""
    operands = [operand.array for operand in node.operands]
    results = [Array.of(shape) for shape in _result_shapes(node)]
    if len(results) != len(operands) or (node.opcode == "all-to-all" and node.proto.dimensions):
        raise LeftAlone("the pass does not know this form of it")
    for operand, result in zip(operands, results, strict=True):
        if result is None or result.type != operand.type:
            raise LeftAlone("the handlers do not take its type")
        if not result.size:
            raise LeftAlone("it is empty")
        # One call moves each part of an all-to-all into another's place.
        alike = operands[0] if node.opcode == "all-to-all" else operand
        larger = max(alike, result, key=lambda array: array.size)
        orders = [[d for d in x.order if d in larger.long_order] for x in (operand, result)]
        if any(tuple(order) != larger.long_order for order in orders):
            raise LeftAlone("its operand and its result have different layouts")
    if node.opcode == "collective-permute":
        placement, sources = placing.place_pairs(node)
        return Plan(node.opcode, placement, sources=sources)
    kind = _kind(node, {x.type for x in operands}) if node.proto.called_computation_ids else None
    if node.opcode == "all-to-all" or (split := placing.split(node)) is None:
        return Plan(node.opcode, placing.place(node), kind)
    if node.opcode != "all-reduce":
        _check_pieces(node, split, [*operands, *filter(None, results)])
    return Plan(node.opcode, placing.place_in(node, split.within), kind, split=split)


def _check_pieces(node: Node, split: Levels, arrays: Sequence[Array]) -> None:
    """The pass only reshapes, so the pieces must lie one after another, in a regular order."""
    if not (split.is_host_by_host or split.hosts_take_turns):
        raise LeftAlone("a group spans hosts, in an irregular order")
    dimension = node.proto.dimensions[0]
    if any(dimension in array.long_order[1:] for array in arrays):
        raise LeftAlone("a group spans hosts, and its pieces are not contiguous")


def _result_shapes(node: Node) -> Sequence[schema.Shape]:
    shape = node.proto.shape
    return shape.tuple_shapes if shape.element_type == schema.TUPLE else [shape]


def _kind(node: Node, types: set[str]) -> str:
    reducer = node.called()
    kind = (_BOOLEAN_KINDS if "pred" in types else _KINDS).get(reducer.root.opcode)
    if kind is None or set(reducer.root.operands) != set(reducer.parameters):
        raise LeftAlone("it is not a sum, a maximum or a minimum")
    if any(t.startswith("f8") or (t.startswith("c") and kind != "sum") for t in types):
        raise LeftAlone("the handlers do not reduce its type")
    return kind


def rewrite(node: Node, how: Plan, fetcher: Fetcher) -> list[Collective]:
    """Returns the call, if it has come to one array and one call."""
    home = node.home
    is_tuple = node.proto.shape.element_type == schema.TUPLE
    results = home.split(node) if is_tuple else [node]
    narrow = [
        None if home.program.spans_processes else widening.narrow_source(x, y, node, how.kind)
        for x, y in zip(node.operands, results, strict=True)
    ]
    if how.opcode == "all-to-all" and len({source and source.type for source in narrow}) > 1:
        narrow = [None] * len(narrow)
    operands = [
        operand if source is None else fetcher.fetch(source, node)
        for operand, source in zip(node.operands, narrow, strict=True)
    ]
    if how.opcode == "all-to-all":
        parts = [
            y.array.astype(x.array.type).shape() for x, y in zip(operands, results, strict=True)
        ]
        last = emit(node, how, operands, arrays.tuple_shape(parts), ())
        outputs, made = [home.element(last, index) for index in range(len(parts))], []
    else:
        made = _emit_each(node, how, operands, results)
        outputs, last = [collective.call for collective in made], made[-1].call

    for result, output in zip(results, outputs, strict=True):
        if result.is_dead:
            continue
        view = home.view(output, result.array.astype(output.array.type))
        if view.array.type == result.array.type:
            home.replace(result, view)
        else:
            widening.hand_over(result, view)
    node.after.append(last)
    home.remove(node)
    widening.drop_round_trips(outputs)
    return [] if is_tuple else made


def _emit_each(
    node: Node, how: Plan, operands: Sequence[Node], results: Sequence[Node]
) -> list[Collective]:
    made: list[Collective] = []
    for given, operand, result in zip(node.operands, operands, results, strict=True):
        # The smaller side may have the dimension at length one, and so anywhere in its layout.
        order = max(given.array, result.array, key=lambda array: array.size).order
        before, after = (
            Array.dense(operand.array.type, [x.array.dims[d] for d in order])
            for x in (given, result)
        )
        dimension = order.index(node.proto.dimensions[0]) if node.proto.dimensions else -1
        # Each also takes the result of the one before, so that all devices run them in one order.
        inputs = [node.home.view(operand, before), *(earlier.call for earlier in made[-1:])]
        call = emit(node, how, inputs, after, params_of(how, dimension))
        made.append(Collective(call, how, dimension))
    return made


def params_of(how: Plan, dimension: int) -> Sequence[int]:
    if how.kind is not None:
        return dimension, _CODES.index(how.kind)
    return how.sources or (-1, dimension)


def emit(
    node: Node,
    how: Plan,
    operands: Sequence[Node],
    result: Array | schema.Shape,
    params: Sequence[int],
    why: str = "the group shares memory",
) -> Node:
    attributes: calls.Attributes = {
        "name": how.opcode,
        "detail": how.kind or "",
        "params": params,
        "why": why,
    }
    return calls.emit(node, _TARGETS[how.opcode], operands, result, how.placement, attributes)
