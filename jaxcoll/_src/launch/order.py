"""Has a device make its collectives one after the other, in the same order as its peers.

Collectives that look alike meet in the order in which they run, as XLA's do. That holds across
branches and loops, and no rank parks in one collective while its peers poll in another.
"""

import itertools
from collections.abc import Callable, Sequence

from jaxcoll._src.hlo import arrays, graph, targets
from jaxcoll._src.hlo.graph import Computation, Node, Program
from jaxcoll._src.launch import tracing_order


def meets(node: Node) -> bool:
    """Whether it is one of our collectives, with a peer."""
    return node.role is targets.Role.COLLECTIVE and any(node.attributes["rank_of"])


def is_xlas(node: Node) -> bool:
    return node.opcode in targets.FOR_COLLECTIVE


def holding(nodes: Sequence[Node], is_wanted: Callable[[Node], bool]) -> list[Node]:
    """The nodes that are wanted, and the loops and branches that have such a one inside."""
    return [node for node in nodes if any(map(is_wanted, node.walk()))]


def _traced(node: Node) -> list[int]:
    numbers = (n.attributes.get(tracing_order.ATTRIBUTE) for n in node.walk() if meets(n))
    return [number for number in numbers if number is not None]


def _each_after(nodes: Sequence[Node]) -> dict[Node, Node]:
    return {second: first for first, second in itertools.pairwise(nodes)}


def as_traced(computation: Computation) -> list[Node]:
    """Puts our collectives in the order of their tracing, as far as their inputs allow.

    If XLA has scheduled its own, they keep their order. Returns all that it has ordered.
    """
    sequence = computation.sequence()
    ours = sorted(filter(_traced, sequence), key=lambda node: min(_traced(node)))
    if not ours:
        return []
    xlas = holding(sequence, is_xlas) if computation.program.schedule else []
    both = {*ours, *xlas}
    wanted = [node for node in graph.in_order(ours + xlas, _each_after(xlas)) if node in both]
    computation.reorder(computation.sequence(_each_after(wanted)))
    return wanted


def deviations(program: Program) -> list[list[int]]:
    """Where an update in place has kept `as_traced` from its order: the order that there is."""
    found = []
    for computation in program.sequences():
        firsts = [min(numbers) for numbers in map(_traced, computation.sequence()) if numbers]
        if firsts != sorted(firsts):
            found.append(sorted(range(len(firsts)), key=firsts.__getitem__))
    return sorted(found)


def chain(computation: Computation) -> None:
    """On CPU, XLA orders instructions only by the buffers that they use, whatever the schedule.

    So each collective gets a result of the one before as a further operand, which it never reads.
    """
    links = holding(computation.sequence(), meets)
    earlier: list[Node] = []
    for node in links if len(links) > 1 else []:
        if not meets(node):
            computation.outline(node)
            earlier = [pass_word(node, earlier)]
            continue
        for result in earlier:
            node.append_operand(result)
            node.update(ordering_operands=1)
            node.proto.ClearField("constrain_layout")
            node.proto.ClearField("operand_shapes_with_layout")
        sizes = [arrays.bytes_of(shape) or float("inf") for shape in node.proto.shape.tuple_shapes]
        earlier = [computation.element(node, sizes.index(min(sizes))) if sizes else node]


def pass_word(call: Node, earlier: Sequence[Node]) -> Node:
    """Has a `call` wait for `earlier`, and returns a value that waits for the call.

    To XLA a `call` uses all the buffers that are used inside it.
    """
    home, body = call.home, call.called()
    word = body.call("jaxcoll_order", [body.parameter(node) for node in earlier], body.root, {})
    body.root = body.tuple_of([body.root, word], body.root)
    for node in earlier:
        call.append_operand(node)
    call.set_shape(body.root.proto.shape)
    home.divert(call, home.element(call, 0))
    return home.element(call, 1)
