"""A module as a graph that can be edited, and written back.

Each node has a position: in XLA's schedule if the module has one, and else in its listing. XLA has
made its updates in place safe for that order, so a new node takes the position of the one that it
stands for, and only `reorder` moves any.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from jaxcoll._src.hlo import arrays, attributes, groups, schema, targets
from jaxcoll._src.hlo.arrays import Array
from jaxcoll._src.hlo.attributes import Attributes

# These go when their last user does. Any other might have an effect.
_PURE = {
    *("bitcast", "concatenate", "constant", "convert", "copy", "dot", "dynamic-slice", "fusion"),
    *("get-tuple-element", "partition-id", "reshape", "slice", "transpose", "tuple"),
}
_CONTAINERS = {"while", "conditional", "call", "async-start"}

WORD = Array.dense("s32")


class LeftAlone(Exception):
    """Says why an instruction stays with XLA."""


class Node:
    """One instruction."""

    def __init__(self, home: "Computation", proto: schema.Instruction, position: int) -> None:
        self.home, self.proto, self.position = home, proto, position
        self.opcode: str = proto.opcode
        self.operands: list[Node] = []
        self.controls: list[Node] = []  # what else must have run first
        self.uses: dict[Node, list[int]] = {}  # each user, and which of its operands this is
        self.is_dead = False
        self._called = proto.called_computation_ids
        self.role = (
            targets.ROLES.get(proto.custom_call_target) if self.opcode == "custom-call" else None
        )

    @property
    def users(self) -> list["Node"]:
        return list(self.uses)

    @property
    def sole_user(self) -> "Node | None":
        """If there is just one use."""
        if len(self.uses) != 1 or self is self.home.root:
            return None
        ((user, indices),) = self.uses.items()
        return user if len(indices) == 1 else None

    @cached_property
    def _array(self) -> Array | None:
        return Array.of(self.proto.shape)

    @property
    def array(self) -> Array:
        if self._array is None:
            raise LeftAlone("the handlers do not take its type")
        return self._array

    @property
    def is_array(self) -> bool:
        return self._array is not None

    @property
    def is_packed(self) -> bool:
        return Array.of_packed(self.proto.shape) is not None

    @property
    def elements(self) -> Array:
        """Like `array`, but also for one that is packed."""
        return self._array or Array.of_packed(self.proto.shape) or self.array

    def set_shape(self, shape: schema.Shape) -> None:
        """An array's shape may change only through this, since it is read just once."""
        self.proto.shape.CopyFrom(shape)
        self._array, self.home.is_edited = Array.of(shape), True

    def set_type_like(self, other: "Node") -> None:
        self.proto.shape.element_type = other.proto.shape.element_type
        self.set_shape(self.proto.shape)

    @property
    def is_tuple(self) -> bool:
        return self.proto.shape.element_type == schema.TUPLE

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Those of one of our calls, and else none. `update` changes them."""
        return self.home.program.reader.read(self.proto) if self.role else {}

    @property
    def has_group(self) -> bool:
        return bool(self.role and self.attributes.get("devices"))

    @property
    def has_known_trip_count(self) -> bool:
        text = attributes.text_of(self.home.program.module, self.proto)
        return json.loads(text or b"{}").get("known_trip_count") is not None

    @property
    def is_one_kernel(self) -> bool:
        """XLA compiles a loop that it takes for small into one kernel, which cannot make calls."""
        return b"xla_cpu_small_call" in self.proto.frontend_attributes

    @property
    def scope(self) -> list[str]:
        """JAX's names for it and for what it was traced in, without the program's own."""
        # What XLA has merged is named "common/(first:second:...)".
        common, _, merged = self.proto.metadata.op_name.decode(errors="replace").partition("/(")
        return (f"{common}/{merged.partition(':')[0]}" if merged else common).split("/")[1:]

    def update(self, **values: Any) -> None:
        self.attributes.update(values)
        self.home.is_edited = True

    def called(self, index: int = 0) -> "Computation":
        return self.home.program.computation(self._called[index], self)

    def called_opcodes(self) -> frozenset[str]:
        """Those of a fusion's body, which this does not have to turn into a graph."""
        return self.home.program.opcodes(self._called[0])

    def bodies(self) -> list["Computation"]:
        """The computations that it has XLA run an instruction at a time."""
        if self.opcode not in _CONTAINERS or self.is_one_kernel:
            return []
        return [self.called(index) for index in range(len(self._called))]

    def walk(self) -> Iterator["Node"]:
        """Itself, and all that is in its bodies."""
        yield self
        for body in self.bodies():
            for node in body.live():
                yield from node.walk()

    def append_operand(self, new: "Node") -> None:
        new.uses.setdefault(self, []).append(len(self.operands))
        self.operands.append(new)
        self.home.is_edited = True

    def set_operand(self, index: int, new: "Node") -> None:
        old, self.operands[index] = self.operands[index], new
        old.uses[self].remove(index)
        if not old.uses[self]:
            del old.uses[self]
        new.uses.setdefault(self, []).append(index)
        self.home.is_edited = True
        self.home.release(old)


class Computation:
    def __init__(self, program: "Program", proto: schema.Computation, caller: Node | None) -> None:
        self.program, self.proto = program, proto
        self.caller = caller  # None for the entry, and where there are several
        listed = {instruction.id: instruction for instruction in proto.instructions}
        order = program.schedule.get(proto.id, listed)
        by_id = {id: Node(self, listed[id], position) for position, id in enumerate(order)}
        self.nodes = list(by_id.values())
        for node in self.nodes:
            for id in node.proto.operand_ids:
                node.append_operand(by_id[id])
            node.controls = [by_id[id] for id in node.proto.control_predecessor_ids]
        self.root: Node = by_id.get(proto.root_id)  # type: ignore[assignment]
        self.parameters = sorted(
            (node for node in self.nodes if node.opcode == "parameter"),
            key=lambda node: node.proto.parameter_number,
        )
        self.is_edited = False
        self._partition: Node | None = None

    @property
    def is_entry(self) -> bool:
        return self.proto.id == self.program.module.entry_computation_id

    def live(self) -> Iterator[Node]:
        """The nodes that there are now, but for those that die meanwhile."""
        return (node for node in list(self.nodes) if not node.is_dead)

    def sequence(self, after: Mapping[Node, Node] | None = None) -> list[Node]:
        """The nodes in the order in which they will run, if each also follows that of `after`."""
        return in_order(sorted(self.live(), key=lambda node: node.position), after)

    def reorder(self, sequence: Sequence[Node]) -> None:
        self.nodes = [*sequence, *(node for node in self.nodes if node.is_dead)]
        for position, node in enumerate(sequence):
            node.position = position
        self.is_edited = True

    def add(
        self,
        opcode: str,
        shape: Array | schema.Shape,
        operands: Sequence[Node],
        like: Node,
        name: str = "",
        **fields: Any,
    ) -> Node:
        """It takes its position, and its place in the source, from `like`."""
        shape = shape.shape() if isinstance(shape, Array) else shape
        proto = self.proto.instructions.add(
            opcode=opcode, shape=shape, metadata=like.proto.metadata, **fields
        )
        return self._node(proto, operands, like.position, name)

    def adopt(
        self, proto: schema.Instruction, operands: Sequence[Node], position: int, name: str = ""
    ) -> Node:
        """A copy of the instruction, with other operands."""
        own = self.proto.instructions.add()
        own.CopyFrom(proto)
        return self._node(own, operands, position, name)

    def _node(
        self, proto: schema.Instruction, operands: Sequence[Node], position: int, name: str
    ) -> Node:
        proto.name = self.program.new_name(name or proto.opcode)
        self.nodes.append(node := Node(self, proto, position))
        for operand in operands:
            node.append_operand(operand)
        if node.opcode == "parameter":
            self.parameters.append(node)
        self.is_edited = True
        return node

    def call(
        self,
        target: str,
        operands: Sequence[Node],
        like: Node,
        values: Attributes,
        result: Array | schema.Shape | None = None,
        name: str = "",
    ) -> Node:
        """One of our custom calls. One without a `result` is there for its effect."""
        node = self.add(
            "custom-call",
            WORD if result is None else result,
            operands,
            like,
            name or target,
            custom_call_target=target,
            custom_call_api_version=schema.TYPED_FFI,
            custom_call_has_side_effect=result is None,
        )
        node.attributes = dict(values)
        return node

    def parameter(self, like: Node) -> Node:
        """A further one, for the value of `like`."""
        fields = {"shape": like.proto.shape, "parameter_number": len(self.parameters)}
        return self.adopt(schema.Instruction(opcode="parameter", **fields), [], -1)

    def integer(self, value: int, like: Node) -> Node:
        literal = schema.Literal(shape=WORD.shape(), s32s=[value]).SerializeToString()
        return self.add("constant", WORD, [], like, literal=literal)

    def partition(self, like: Node) -> Node:
        if self._partition is None or self._partition.is_dead:
            self._partition = self.add("partition-id", Array.dense("u32"), [], like)
        return self._partition

    def view(self, node: Node, array: Array) -> Node:
        """The same memory, in another shape."""
        return node if node.elements == array else self.add("bitcast", array, [node], node)

    def element(self, node: Node, index: int) -> Node:
        shape = node.proto.shape.tuple_shapes[index]
        return self.add("get-tuple-element", shape, [node], node, tuple_index=index)

    def tuple_of(self, parts: Sequence[Node], like: Node) -> Node:
        return self.add("tuple", arrays.tuple_shape([p.proto.shape for p in parts]), parts, like)

    def split(self, node: Node) -> list[Node]:
        """A node for each element of a tuple, through which all its uses then go."""
        users = node.users
        parts = [self.element(node, i) for i in range(len(node.proto.shape.tuple_shapes))]
        whole = self.tuple_of(parts, node)
        if self.root is node:
            self.root = whole
        for user in users:
            if user.opcode == "get-tuple-element":
                self.replace(user, parts[user.proto.tuple_index])
            else:
                self.redirect(user, node, whole)
        self.release(whole)
        return parts

    def outline(self, node: Node) -> Node:
        """Turns the node into a `call` of a new computation. Returns what it was, in there."""
        body = self.program.new_computation()
        body.root = moved = body.adopt(node.proto, [body.parameter(x) for x in node.operands], 0)
        moved.proto.name, body.caller = node.proto.name, node
        call = {"shape": node.proto.shape, "called_computation_ids": [body.proto.id]}
        name = self.program.new_name("call")
        node.proto.CopyFrom(schema.Instruction(opcode="call", name=name, **call))
        node.opcode, node._called, self.is_edited = "call", [body.proto.id], True
        return moved

    def redirect(self, user: Node, old: Node, new: Node) -> None:
        for index in list(old.uses.get(user, ())):
            user.set_operand(index, new)

    def divert(self, old: Node, new: Node) -> None:
        """Has all that use `old` use `new`, but for `new` itself."""
        if self.root is old:
            self.root = new
        for user in old.users:
            if user is not new:
                self.redirect(user, old, new)

    def replace(self, old: Node, new: Node) -> None:
        self.divert(old, new)
        self.remove(old)

    def release(self, node: Node) -> None:
        if self._is_unused(node):
            self.remove(node)

    def _is_unused(self, node: Node) -> bool:
        return node.opcode in _PURE and not node.uses and node is not self.root

    def remove(self, node: Node) -> None:
        """With whatever only it has used."""
        self.is_edited = True
        pending = [node]
        while pending:
            if (node := pending.pop()).is_dead:
                continue
            node.is_dead = True
            for operand in node.operands:
                operand.uses.pop(node, None)
            pending += filter(self._is_unused, node.operands)

    def save(self) -> list[int]:
        """Returns the schedule. It edits the list in place, since a constant may be large."""
        nodes = self.sequence()
        # XLA keeps the computation's id in the upper half of an instruction's.
        ids = {node: self.proto.id << 32 | index for index, node in enumerate(nodes)}
        for node in self.nodes:
            node.proto.id = ids.get(node, -1)
        for node in nodes:
            node.proto.operand_ids[:] = [ids[operand] for operand in node.operands]
            node.proto.control_predecessor_ids[:] = [ids[c] for c in node.controls if c in ids]
            if node.role:
                attributes.write(node.proto, node.attributes)
        self.proto.root_id = ids[self.root]
        signature = schema.ProgramShape(
            parameters=[node.proto.shape for node in self.parameters],
            parameter_names=[node.proto.name for node in self.parameters],
            result=self.root.proto.shape,
        )
        self.proto.program_shape.CopyFrom(signature)
        self.proto.instructions.sort(key=lambda proto: (proto.id < 0, proto.id))
        del self.proto.instructions[len(nodes) :]
        return list(ids.values())


def in_order(nodes: Iterable[Node], after: Mapping[Node, Node] | None = None) -> list[Node]:
    """The nodes and all that they wait for, each after its predecessors and else as given."""
    extra = after or {}

    def predecessors(node: Node) -> Iterator[Node]:
        controls = [other for other in node.controls if not other.is_dead]
        return iter([*node.operands, *controls, *([extra[node]] if node in extra else [])])

    done: dict[Node, None] = {}
    for first in nodes:
        path = {} if first in done else {first: predecessors(first)}
        while path:
            node = next(reversed(path))
            waiting = next((other for other in path[node] if other not in done), None)
            if waiting is None:
                done[path.popitem()[0]] = None
            elif waiting in path:
                raise RuntimeError(f"{node.proto.name} would wait for itself")
            else:
                path[waiting] = predecessors(waiting)
    return list(done)


class Program:
    """Turns a computation into a graph only when that is asked for: most are fusions' bodies."""

    def __init__(self, serialized: bytes, owners: Mapping[int, int]) -> None:
        """`owners` has the process of each device of the platform, by id."""
        self.module = module = schema.Module.FromString(serialized)
        self.devices, self.owners = groups.devices_of(module), owners
        self.schedule = {s.computation_id: s.sequence.ids for s in module.schedule.sequences}
        self._protos = {proto.id: proto for proto in module.computations}
        self._graphs: dict[int, Computation] = {}
        self._opcodes: dict[int, frozenset[str]] = {}
        self._numbers = itertools.count()
        self._ids = itertools.count(max(self._protos) + 1)

    @cached_property
    def reader(self) -> attributes.Reader:
        return attributes.Reader(self.module)

    @cached_property
    def processes(self) -> list[int]:
        """That of each device, or -1 if it is compiled for devices that this job lacks."""
        return [self.owners.get(id, -1) for id in self.devices]

    @property
    def spans_processes(self) -> bool:
        return len(set(self.processes)) > 1

    @property
    def entry(self) -> Computation:
        return self.computation(self.module.entry_computation_id)

    @property
    def is_edited(self) -> bool:
        return any(graph.is_edited for graph in self._graphs.values())

    @cached_property
    def donations(self) -> dict[int, tuple[int, ...]]:
        """For each donated parameter, the path to the result that takes its memory."""
        aliases = self.module.input_output_alias.entries
        return {alias.parameter_number: tuple(alias.output_shape_index) for alias in aliases}

    @cached_property
    def donated_results(self) -> set[tuple[int, ...]]:
        return set(self.donations.values())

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

    def opcodes(self, id: int) -> frozenset[str]:
        """No edit gives a fusion a dot or an update in place, or takes one away."""
        if id not in self._opcodes:
            self._opcodes[id] = frozenset([i.opcode for i in self._protos[id].instructions])
        return self._opcodes[id]

    def sequences(self) -> list[Computation]:
        """The computations that XLA runs an instruction at a time, each before those it calls."""
        found, seen = [self.entry], set()
        for computation in found:
            for body in (body for node in computation.live() for body in node.bodies()):
                if body not in seen:
                    seen.add(body)
                    found.append(body)
        return found

    def nodes(self) -> list[Node]:
        """Those of `sequences`."""
        return [node for computation in self.sequences() for node in computation.live()]

    def new_name(self, stem: str) -> str:
        return f"{stem}.r{next(self._numbers)}"

    def new_computation(self, *, is_fusion: bool = False) -> Computation:
        """Its maker sets its root and its caller."""
        id, name = next(self._ids), self.new_name("fused" if is_fusion else "part")
        proto = self.module.computations.add(name=name, id=id, is_fusion_computation=is_fusion)
        self._protos[id], self._graphs[id] = proto, Computation(self, proto, None)
        return self._graphs[id]

    def wrap_entry(self) -> Node:
        """Gives the program a new entry, which calls the old one. Returns the call."""
        inner, outer = self.entry, self.new_computation()
        arguments = [outer.adopt(node.proto, [], -1) for node in inner.parameters]
        inner.proto.name, outer.proto.name = outer.proto.name, inner.proto.name
        for old, new in zip(inner.parameters, arguments, strict=True):
            old.proto.name, new.proto.name = new.proto.name, old.proto.name
        call = {"shape": inner.root.proto.shape, "called_computation_ids": [inner.proto.id]}
        outer.root = outer.adopt(schema.Instruction(opcode="call", **call), arguments, 0)
        inner.caller, inner.is_edited = outer.root, True
        self.module.entry_computation_id = outer.proto.id
        return outer.root

    def save(self) -> bytes:
        """This is the last thing to do with it."""
        module, schedule = self.module, {id: list(ids) for id, ids in self.schedule.items()}
        for id, graph in self._graphs.items():
            if graph.is_edited:
                ids = graph.save()
                if self.schedule and not graph.proto.is_fusion_computation:
                    schedule[id] = ids
        # XLA wants a computation ahead of its callers, and none without a caller.
        places: dict[int, int] = {}

        def visit(id: int) -> None:
            if id not in places:
                for instruction in self._protos[id].instructions:
                    for called in instruction.called_computation_ids:
                        visit(called)
                places[id] = len(places)

        visit(module.entry_computation_id)
        module.computations.sort(key=lambda proto: places.get(proto.id, len(places)))
        del module.computations[len(places) :]
        if self.schedule:
            del module.schedule.sequences[:]
            for id in filter(schedule.__contains__, places):
                module.schedule.sequences.add(computation_id=id, sequence={"ids": schedule[id]})
        return module.SerializeToString()
