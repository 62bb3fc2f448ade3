"""Adds the calls by which the CPU back end follows a launch: at both ends of the program, around
each of XLA's own collectives, and before each Python callback.

On CPU, XLA orders instructions only by the buffers that they use. But a `call` counts as using all
that is used inside, so what is to lie between two of our calls is moved into one.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxcoll._src.rewrite import callbacks, hlo, schema

_COLLECTIVES = {"all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"}
_WORD = {"element_type": schema.S32, "layout": {"tail_padding": 1}}


def add(module: schema.Module) -> None:
    editor = _Editor(module, "bracket")
    owners = {device.id: device.process_index for device in jax.devices("cpu")}
    devices = hlo.devices_of(module)
    everyone = [list(range(len(devices)))]
    if is_alone := len(devices) <= 1:  # it may be loaded onto any device
        devices, everyone = list(owners), [[position] for position in range(len(owners))]

    def config(name: str, groups: Sequence[Sequence[int]], more: str = "") -> str:
        return f'{{name = "{name}", {_placement(devices, groups, owners)}{more}}}'

    may_stop = False
    for computation in list(module.computations):
        for instruction in computation.instructions:
            if callbacks.is_callback(target := instruction.custom_call_target):
                before = config("a Python callback", everyone)
                editor.guard(computation, instruction, before, "jaxcoll_callback")
            elif target:
                may_stop |= not target.startswith(("jaxcoll_", "lapack_"))
            elif instruction.opcode in _COLLECTIVES and not is_alone:
                groups = hlo.groups_of(instruction)
                if sorted(itertools.chain(*groups)) != everyone[0]:
                    groups = everyone  # it names replicas, each with all partitions
                gate = config(f"XLA's {instruction.opcode}", groups)
                editor.guard(computation, instruction, gate, "jaxcoll_gate", "jaxcoll_gate_end")
    editor.enclose(config("the launch", everyone, f", may_stop = {may_stop:d} : i64"))


def tie_donations(module: schema.Module, config: str) -> None:
    """Makes each donated argument and its result the same memory, by a call that aliases both."""
    _Editor(module, "donation").tie_donations(config)


def _placement(
    devices: Sequence[int], groups: Sequence[Sequence[int]], owners: dict[int, int]
) -> str:
    places = sorted((p, g, rank) for g, group in enumerate(groups) for rank, p in enumerate(group))
    _, group_of, rank_of = zip(*places, strict=True)
    lists = {
        "devices": devices,
        "group_of": group_of,
        "rank_of": rank_of,
        "owners": [owners.get(device, -1) for device in devices],
    }
    text = "".join(f", {key} = array<i64: {str(list(v))[1:-1]}>" for key, v in lists.items())
    return 'detail = "", params = array<i64>' + text


class _Editor:
    def __init__(self, module: schema.Module, prefix: str) -> None:
        self._module, self._prefix = module, prefix
        self._names = itertools.count()
        # By id. A computation must come after those that it calls.
        self._places = {c.id: float(place) for place, c in enumerate(module.computations)}
        self._ids = itertools.count(max(self._places) + 1)
        self._next_ids: dict[int, Iterator[int]] = {}
        self._shapes: dict[int, schema.Shape] = {}

    def guard(
        self,
        caller: schema.Computation,
        instruction: schema.Instruction,
        config: str,
        *targets: str,
    ) -> None:
        """Turns the instruction into a call of it, after the first target and before any second."""
        place = self._places[caller.id] - 0.5
        inner = self._computation(place)
        if instruction.id not in self._shapes:
            self._shapes.update((i.id, i.shape) for i in caller.instructions)
        parameters = [
            self._add(inner, "parameter", self._shapes[id], parameter_number=number)
            for number, id in enumerate(instruction.operand_ids)
        ]
        moved = self._copy(inner, instruction, parameters)
        inner.root_id = moved.id
        outer = self._bracket(inner, place, config, *targets)
        call = schema.Instruction(
            id=instruction.id,
            name=self._name("call"),
            opcode="call",
            shape=instruction.shape,
            operand_ids=instruction.operand_ids,
            control_predecessor_ids=instruction.control_predecessor_ids,
            called_computation_ids=[outer.id],
        )
        instruction.CopyFrom(call)

    def enclose(self, config: str) -> None:
        """Gives the program a new entry computation. This is the last edit."""
        module, inner = self._module, self._entry()
        outer = self._bracket(inner, len(self._places), config, "jaxcoll_begin", "jaxcoll_end")
        inner.name, outer.name = outer.name, inner.name
        module.entry_computation_id = outer.id
        module.computations.sort(key=lambda c: (self._places[c.id], c.id))

    def tie_donations(self, config: str) -> None:
        entry = self._entry()
        parameters = {i.parameter_number: i for i in entry.instructions if i.opcode == "parameter"}
        (root,) = (i for i in entry.instructions if i.id == entry.root_id)
        pairs = []
        for donation in self._module.input_output_alias.entries:
            result = root
            for index in donation.output_shape_index:
                shape = result.shape.tuple_shapes[index]
                result = self._add(entry, "get-tuple-element", shape, result, tuple_index=index)
            parameter = parameters[donation.parameter_number]
            if result.shape != parameter.shape:  # XLA also pairs arrays that only agree in size
                result = self._add(entry, "bitcast", parameter.shape, result)
            pairs += [parameter, result]
        tie = self._custom_call(entry, "jaxcoll_tie", config, *pairs)
        shapes = [parameter.shape for parameter in pairs[::2]]
        tie.shape.CopyFrom(schema.Shape(element_type=schema.TUPLE, tuple_shapes=shapes))
        for operand in range(len(pairs)):
            tie.output_operand_aliasing.add(
                output_shape_index=[operand // 2], operand_index=operand
            )

    def _entry(self) -> schema.Computation:
        return next(
            c for c in self._module.computations if c.id == self._module.entry_computation_id
        )

    def _bracket(
        self, inner: schema.Computation, place: float, config: str, first: str, last: str = ""
    ) -> schema.Computation:
        """A computation that calls `first`, `inner` and `last`. A word passes through all three."""
        outer = self._computation(place)
        parameters = [i for i in inner.instructions if i.opcode == "parameter"]
        parameters.sort(key=lambda parameter: parameter.parameter_number)
        arguments = [self._copy(outer, parameter, []) for parameter in parameters]
        for parameter in parameters:
            parameter.name = self._name("parameter")

        (result,) = (i for i in inner.instructions if i.id == inner.root_id)
        taken = self._add(inner, "parameter", _WORD, parameter_number=len(parameters))
        given = self._add(inner, "copy", _WORD, taken)
        both = schema.Shape(element_type=schema.TUPLE, tuple_shapes=[result.shape, given.shape])
        inner.root_id = self._add(inner, "tuple", both, result, given).id

        call = self._add(
            outer,
            "call",
            both,
            *arguments,
            self._custom_call(outer, first, config),
            called_computation_ids=[inner.id],
        )
        if last:
            word = self._add(outer, "get-tuple-element", _WORD, call, tuple_index=1)
            self._custom_call(outer, last, config, word)
        outer.root_id = self._add(outer, "get-tuple-element", result.shape, call, tuple_index=0).id
        return outer

    def _computation(self, place: float) -> schema.Computation:
        id = next(self._ids)
        self._places[id] = place
        return self._module.computations.add(id=id, name=self._name("part"))

    def _name(self, kind: str) -> str:
        return f"{self._prefix}_{kind}.{next(self._names)}"

    def _add(
        self, to: schema.Computation, opcode: str, shape: Any, *operands: Any, **fields: Any
    ) -> schema.Instruction:
        if (
            to.id not in self._next_ids
        ):  # the upper half of an instruction's id is its computation's
            largest = max((i.id for i in to.instructions), default=to.id << 32)
            self._next_ids[to.id] = itertools.count(largest + 1)
        return to.instructions.add(
            id=next(self._next_ids[to.id]),
            name=self._name(opcode),
            opcode=opcode,
            shape=shape,
            operand_ids=[operand.id for operand in operands],
            **fields,
        )

    def _copy(
        self, to: schema.Computation, source: schema.Instruction, operands: Sequence[Any]
    ) -> schema.Instruction:
        copy = self._add(to, source.opcode, source.shape)
        id = copy.id
        copy.CopyFrom(source)
        copy.id = id
        copy.operand_ids[:] = [operand.id for operand in operands]
        del copy.control_predecessor_ids[:]
        return copy

    def _custom_call(
        self, to: schema.Computation, target: str, config: str, *operands: Any
    ) -> schema.Instruction:
        call = self._add(
            to,
            "custom-call",
            _WORD,
            *operands,
            custom_call_target=target,
            custom_call_api_version=schema.TYPED_FFI,
            custom_call_has_side_effect=True,
            backend_config=config.encode(),
        )
        call.name = f"{target}.{next(self._names)}"
        return call
