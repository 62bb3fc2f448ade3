"""Turns XLA's collectives into calls of the handlers."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxcoll import _native
from jaxcoll._src.core.groups import Placement
from jaxcoll._src.core.levels import Levels
from jaxcoll._src.hlo import arrays, schema, targets
from jaxcoll._src.hlo.arrays import Array
from jaxcoll._src.hlo.attributes import Attributes
from jaxcoll._src.hlo.graph import LeftAlone, Node
from jaxcoll._src.launch import identity
from jaxcoll._src.rewrite import calls, placing, widening
from jaxcoll._src.rewrite.sources import Fetcher

_KINDS = {"add": "sum", "maximum": "max", "minimum": "min"}
_BOOLEAN_KINDS = {"maximum": "max", "minimum": "min", "or": "max", "and": "min"}
_CODES = ("sum", "max", "min")  # in the handler's order
# In one process both only copy. Less gains by meeting faster, and more by writing past the cache.
# In between, ours has been slower on an Intel CPU, and is faster on AMD's.
_BEST_PATHS_OF_INTEL = ("amx", "avx512vnni", "avx512")
_EQUAL_GATHER_BYTES = range(2 << 20, (8 << 20) + 1)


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
    if node.opcode == "all-gather" and _xla_gathers_as_fast(node):
        raise LeftAlone("XLA copies this size as fast")
    if node.opcode == "collective-permute":
        placement, sources = placing.place_pairs(node)
        return Plan(node.opcode, placement, sources=sources)
    kind = _kind(node, {x.type for x in operands}) if node.proto.called_computation_ids else None
    if node.opcode == "all-to-all" or (split := placing.split(node)) is None:
        return Plan(node.opcode, placing.place(node), kind)
    if node.opcode != "all-reduce":
        _check_pieces(node, split, [*operands, *filter(None, results)])
    return Plan(node.opcode, placing.place_in(node, split.within), kind, split=split)


def _xla_gathers_as_fast(node: Node) -> bool:
    return (
        not (node.is_tuple or node.home.program.spans_processes)
        and _native.vector_paths()[0] in _BEST_PATHS_OF_INTEL
        and node.array.size * node.array.itemsize in _EQUAL_GATHER_BYTES
        and widening.narrow_source(node.operands[0], node, node, None) is None
    )


def _check_pieces(node: Node, split: Levels, arrays: Sequence[Array]) -> None:
    """The pass only reshapes, so the pieces must lie one after another, in a regular order."""
    if not (split.is_host_by_host or split.hosts_take_turns):
        raise LeftAlone("a group spans hosts, in an irregular order")
    dimension = node.proto.dimensions[0]
    if any(dimension in array.long_order[1:] for array in arrays):
        raise LeftAlone("a group spans hosts, and its pieces are not contiguous")


def _result_shapes(node: Node) -> Sequence[schema.Shape]:
    return node.proto.shape.tuple_shapes if node.is_tuple else [node.proto.shape]


def _kind(node: Node, types: set[str]) -> str:
    reducer = node.called()
    kind = (_BOOLEAN_KINDS if "pred" in types else _KINDS).get(reducer.root.opcode)
    if kind is None or set(reducer.root.operands) != set(reducer.parameters):
        raise LeftAlone("it is not a sum, a maximum or a minimum")
    if any(t.startswith("f8") or (t.startswith("c") and kind != "sum") for t in types):
        raise LeftAlone("the handlers do not reduce its type")
    return kind


def rewrite(node: Node, how: Plan, fetcher: Fetcher, may_narrow: bool) -> list[Collective]:
    """Returns the call, if it has come to one array and one call."""
    home, is_tuple = node.home, node.is_tuple
    results = home.split(node) if is_tuple else [node]
    narrow = [
        widening.narrow_source(x, y, node, how.kind) if may_narrow else None
        for x, y in zip(node.operands, results, strict=True)
    ]
    if how.opcode == "all-to-all" and len({source and source.type for source in narrow}) > 1:
        narrow = [None] * len(narrow)
    operands = [
        operand if source is None else fetcher.fetch(source)
        for operand, source in zip(node.operands, narrow, strict=True)
    ]
    if how.opcode == "all-to-all":
        parts = [
            y.array.astype(x.array.type).shape() for x, y in zip(operands, results, strict=True)
        ]
        call = emit(node, how, operands, arrays.tuple_shape(parts), ())
        outputs, made = [home.element(call, index) for index in range(len(parts))], []
    else:
        made = _emit_each(node, how, operands, results)
        outputs = [collective.call for collective in made]

    for result, output in zip(results, outputs, strict=True):
        if result.is_dead:
            continue
        view = home.view(output, result.array.astype(output.array.type))
        if view.array.type == result.array.type:
            home.replace(result, view)
        else:
            widening.hand_over(result, view)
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
        call = emit(node, how, [node.home.view(operand, before)], after, params_of(how, dimension))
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
    # XLA's collectives meet whatever their shapes are, and only a reduction minds the type.
    x = operands[0].array
    kind = how.opcode, how.kind, how.kind and x.type, x.size * x.itemsize, tuple(how.sources)
    attributes: Attributes = {
        "is_guest": True,
        "call": identity.hash_of(repr(kind)),
        "name": how.opcode,
        "detail": how.kind or "",
        "params": params,
        "why": why,
    }
    target = targets.FOR_COLLECTIVE[how.opcode]
    return calls.emit(node, target, operands, result, how.placement, attributes)
