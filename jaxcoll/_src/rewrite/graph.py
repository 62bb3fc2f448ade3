"""A module as a graph that can be edited, and written back.

XLA has already decided which values share a buffer, and relies on the graph's edges to keep a read
ahead of the write that follows it. So no edit loses an edge: a node that is replaced or no longer
used stays behind, dead, and passes its order on.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from jaxcoll._src.rewrite import arrays, hlo, schema
from jaxcoll._src.rewrite.arrays import Array

# These go when their last user does. Any other might have an effect.
_PURE = {
    *("bitcast", "constant", "convert", "copy", "dot", "dynamic-slice", "fusion"),
    *("get-tuple-element", "partition-id", "reshape", "slice", "transpose", "tuple"),
}


class LeftAlone(Exception):
    """Says why an instruction stays with XLA."""


class Node:
    """One instruction."""

    def __init__(self, home: "Computation", proto: schema.Instruction, position: int) -> None:
        self.home, self.proto, self.position = home, proto, position
        self.opcode: str = proto.opcode
        self.operands: list[Node] = []
        self.after: list[Node] = []  # what else must have run first
        self.users: list[Node] = []  # once for each use
        self.is_dead = False

    @property
    def predecessors(self) -> list["Node"]:
        return self.operands + self.after

    @property
    def array(self) -> Array:
        if (array := Array.of(self.proto.shape)) is None:
            raise LeftAlone("the handlers do not take its type")
        return array

    @property
    def is_array(self) -> bool:
        return Array.of(self.proto.shape) is not None

    @property
    def sole_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and self is not self.home.root else None

    def called(self, index: int = 0) -> "Computation":
        return self.home.program.computation(self.proto.called_computation_ids[index], self)

    def called_opcodes(self) -> Counter[str]:
        """Those of a fusion's body, which this does not have to turn into a graph."""
        return self.home.program.opcodes(self.proto.called_computation_ids[0])

    def set_operand(self, index: int, new: "Node") -> None:
        old, self.operands[index] = self.operands[index], new
        self.after.append(old)
        new.users.append(self)
        old.users.remove(self)
        self.home.is_edited = True
        self.home.release(old)

    def append_operand(self, new: "Node") -> None:
        self.operands.append(new)
        new.users.append(self)
        self.home.is_edited = True

    def comes_after(self, others: set["Node"]) -> bool:
        """Whether it is one of them, or waits for one."""
        seen, pending = {self}, [self]
        while pending:
            if (node := pending.pop()) in others:
                return True
            new = set(node.predecessors) - seen
            seen |= new
            pending += new
        return False


class Computation:
    def __init__(self, program: "Program", proto: schema.Computation, caller: Node | None) -> None:
        self.program, self.proto = program, proto
        self.caller = caller  # None for the entry, and where there are several
        self.is_edited = False
        self._partition: Node | None = None
        self.nodes = [Node(self, p, position) for position, p in enumerate(proto.instructions)]
        by_id = {node.proto.id: node for node in self.nodes}
        for node in self.nodes:
            node.operands = [by_id[id] for id in node.proto.operand_ids]
            node.after = [by_id[id] for id in node.proto.control_predecessor_ids]
            for operand in node.operands:
                operand.users.append(node)
        self.root: Node = by_id.get(proto.root_id)  # type: ignore[assignment]
        self.parameters = sorted(
            (node for node in self.nodes if node.opcode == "parameter"),
            key=lambda node: node.proto.parameter_number,
        )

    @property
    def is_entry(self) -> bool:
        return self.proto.id == self.program.module.entry_computation_id

    def live(self) -> Iterator[Node]:
        """The nodes that there are now, but for those that die meanwhile."""
        return (node for node in list(self.nodes) if not node.is_dead)

    def add(
        self,
        opcode: str,
        shape: Array | schema.Shape,
        operands: Sequence[Node],
        like: Node,
        name: str = "",
        **fields: Any,
    ) -> Node:
        """It takes its place in the list, and in the source, from `like`."""
        shape = shape.shape() if isinstance(shape, Array) else shape
        proto = schema.Instruction(
            opcode=opcode, shape=shape, metadata=like.proto.metadata, **fields
        )
        return self.adopt(proto, operands, like.position, name)

    def adopt(
        self, proto: schema.Instruction, operands: Sequence[Node], position: int, name: str = ""
    ) -> Node:
        proto.name = self.program.new_name(name or proto.opcode)
        node = Node(self, proto, position)
        for operand in operands:
            node.append_operand(operand)
        self.nodes.append(node)
        if node.opcode == "parameter":
            self.parameters.append(node)
        self.is_edited = True
        return node

    def integer(self, value: int, like: Node) -> Node:
        scalar = Array.dense("s32")
        literal = schema.Literal(shape=scalar.shape(), s32s=[value]).SerializeToString()
        return self.add("constant", scalar, [], like, literal=literal)

    def partition(self, like: Node) -> Node:
        if self._partition is None or self._partition.is_dead:
            self._partition = self.add("partition-id", Array.dense("u32"), [], like)
        return self._partition

    def view(self, node: Node, array: Array) -> Node:
        """The same memory, in another shape."""
        return node if node.array == array else self.add("bitcast", array, [node], node)

    def element(self, node: Node, index: int) -> Node:
        shape = node.proto.shape.tuple_shapes[index]
        return self.add("get-tuple-element", shape, [node], node, tuple_index=index)

    def split(self, node: Node) -> list[Node]:
        """A node for each element of a tuple, through which all its uses then go."""
        users = list(dict.fromkeys(node.users))
        parts = [self.element(node, i) for i in range(len(node.proto.shape.tuple_shapes))]
        whole = self.add("tuple", arrays.tuple_shape([p.proto.shape for p in parts]), parts, node)
        if self.root is node:
            self.root = whole
        for user in users:
            if user.opcode == "get-tuple-element":
                self.replace(user, parts[user.proto.tuple_index])
            else:
                self.redirect(user, node, whole)
        self.release(whole)
        return parts

    def redirect(self, user: Node, old: Node, new: Node) -> None:
        for index, operand in enumerate(user.operands):
            if operand is old:
                user.set_operand(index, new)

    def replace(self, old: Node, new: Node) -> None:
        if self.root is old:
            self.root = new
        for user in list(old.users):
            self.redirect(user, old, new)
        old.after.append(new)
        self.remove(old)

    def release(self, node: Node) -> None:
        if self._is_unused(node):
            self.remove(node)

    def _is_unused(self, node: Node) -> bool:
        return node.opcode in _PURE and not node.users and node is not self.root

    def remove(self, node: Node) -> None:
        """With whatever only it has used."""
        self.is_edited = True
        pending = [node]
        while pending:
            if (node := pending.pop()).is_dead:
                continue
            node.is_dead = True
            for operand in node.operands:
                operand.users.remove(node)
            pending += filter(self._is_unused, node.operands)

    def save(self) -> None:
        everything = in_order(sorted(self.nodes, key=lambda node: node.position))
        controls = _control_edges(everything)
        nodes = [node for node in everything if not node.is_dead]
        # XLA keeps the computation's id in the upper half of an instruction's.
        ids = {node: self.proto.id << 32 | index for index, node in enumerate(nodes)}
        for node in nodes:
            node.proto.id = ids[node]
            node.proto.operand_ids[:] = [ids[operand] for operand in node.operands]
            node.proto.control_predecessor_ids[:] = [ids[other] for other in controls[node]]
        del self.proto.instructions[:]
        self.proto.instructions.extend(node.proto for node in nodes)
        self.proto.root_id = ids[self.root]
        signature = schema.ProgramShape(
            parameters=[node.proto.shape for node in self.parameters],
            parameter_names=[node.proto.name for node in self.parameters],
            result=self.root.proto.shape,
        )
        self.proto.program_shape.CopyFrom(signature)


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """The nodes and all that they wait for, each after its predecessors and else as given."""
    done: dict[Node, None] = {}
    for first in nodes:
        path = {} if first in done else {first: iter(first.predecessors)}
        while path:
            node = next(reversed(path))
            waiting = next((other for other in path[node] if other not in done), None)
            if waiting is None:
                done[path.popitem()[0]] = None
            elif waiting in path:
                raise RuntimeError(f"{node.proto.name} would wait for itself")
            else:
                path[waiting] = iter(waiting.predecessors)
    return list(done)


def _control_edges(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node, the live ones that it must follow and would not follow anyway."""
    place = {node: index for index, node in enumerate(nodes)}
    wanted: dict[Node, set[Node]] = {}
    for node in nodes:
        wanted[node] = set()
        for other in node.predecessors if node.is_dead else node.after:
            if other.is_dead:
                wanted[node] |= wanted[other]
            elif other.predecessors or other.opcode not in ("parameter", "constant"):
                wanted[node].add(other)
    bits = {node: 1 << index for index, node in enumerate(set().union(*wanted.values()))}
    reached: dict[Node, int] = {}
    edges: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.is_dead:
            continue
        edges[node], known = [], 0
        for operand in node.operands:
            known |= reached[operand]
        for other in sorted(wanted[node], key=place.__getitem__, reverse=True):
            if not known & bits[other]:
                edges[node].append(other)
                known |= reached[other]
        reached[node] = known | bits.get(node, 0)
    return edges


class Program:
    """Turns a computation into a graph only when that is asked for: most are fusions' bodies."""

    def __init__(self, module: schema.Module, spans_processes: bool) -> None:
        self.module = module
        self.devices = hlo.devices_of(module)
        # If so, what surrounds a collective may differ between the processes, and decides nothing.
        self.spans_processes = spans_processes
        self._protos = {proto.id: proto for proto in module.computations}
        self._graphs: dict[int, Computation] = {}
        self._opcodes: dict[int, Counter[str]] = {}
        self._numbers = itertools.count()

    @cached_property
    def _callers(self) -> Counter[int]:
        return Counter(
            id
            for proto in self._protos.values()
            if not proto.is_fusion_computation
            for instruction in proto.instructions
            for id in instruction.called_computation_ids
        )

    def computation(self, id: int, caller: Node | None = None) -> Computation:
        if id not in self._graphs:
            only = caller if self._callers[id] <= 1 else None
            self._graphs[id] = Computation(self, self._protos[id], only)
        return self._graphs[id]

    def opcodes(self, id: int) -> Counter[str]:
        if id in self._graphs and self._graphs[id].is_edited:
            return Counter(node.opcode for node in self._graphs[id].live())
        if id not in self._opcodes:
            self._opcodes[id] = Counter(i.opcode for i in self._protos[id].instructions)
        return self._opcodes[id]

    def sequences(self) -> list[Computation]:
        """The computations that XLA runs an instruction at a time, each before those it calls."""
        found = [self.computation(self.module.entry_computation_id)]
        for computation in found:
            for node in computation.live():
                # XLA compiles a small loop into one kernel, which cannot make calls.
                is_kernel = b"xla_cpu_small_call" in node.proto.frontend_attributes
                if node.opcode in ("while", "conditional", "call") and not is_kernel:
                    called = map(node.called, range(len(node.proto.called_computation_ids)))
                    found += [other for other in dict.fromkeys(called) if other not in found]
        return found

    def new_name(self, stem: str) -> str:
        return f"{stem}.r{next(self._numbers)}"

    def new_body(self) -> Computation:
        """For a fusion. Its maker sets its root and its caller."""
        id = max(self._protos) + 1
        proto = schema.Computation(name=self.new_name("fused"), id=id, is_fusion_computation=True)
        self._protos[id] = proto
        self._graphs[id] = Computation(self, proto, None)
        return self._graphs[id]

    def save(self) -> bool:
        """Whether anything was edited."""
        edited = [graph for graph in self._graphs.values() if graph.is_edited]
        if not edited:
            return False
        for graph in edited:
            graph.save()
        # XLA wants a computation ahead of its callers, and none without a caller.
        needed: dict[int, schema.Computation] = {}

        def visit(id: int) -> None:
            if id not in needed:
                for instruction in self._protos[id].instructions:
                    for called in instruction.called_computation_ids:
                        visit(called)
                needed[id] = self._protos[id]

        visit(self.module.entry_computation_id)
        del self.module.computations[:]
        self.module.computations.extend(needed.values())
        return True
