"""An order of a program's instructions that follows from how its results use them.

XLA's own order begins with whatever has a side effect, and changes with what it has fused. So it
differs where one process alone has a callback.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from jaxcoll._src.rewrite import schema


def in_order_of_use(module: schema.Module) -> Iterator[schema.Instruction]:
    """All instructions outside fusions. Those of a called computation follow its caller."""
    computations = {computation.id: computation for computation in module.computations}

    def inputs(instruction: schema.Instruction) -> Sequence[int]:
        operands = instruction.operand_ids
        if instruction.opcode != "fusion" or len(operands) < 2:
            return operands
        body = computations[instruction.called_computation_ids[0]]
        fused = _after_inputs(body, [body.root_id], inputs)
        return [operands[i.parameter_number] for i in fused if i.opcode == "parameter"]

    def walk(computation_id: int) -> Iterator[schema.Instruction]:
        computation = computations[computation_id]
        listed = computation.instructions
        # Tokens order callbacks, and so lead to what only they use.
        tokens = {i.id for i in listed if i.shape.element_type == schema.TOKEN}
        effects = [i.id for i in listed if i.custom_call_has_side_effect and is_op(i)]
        for instruction in _after_inputs(
            computation,
            [computation.root_id, *effects],
            lambda i: [id for id in inputs(i) if id not in tokens],
        ):
            yield instruction
            if instruction.opcode != "fusion":
                for called in instruction.called_computation_ids:
                    yield from walk(called)

    return walk(module.entry_computation_id)


def is_op(instruction: schema.Instruction) -> bool:
    return instruction.custom_call_target.startswith("jaxcoll_v")


def schedule(module: schema.Module, order: Sequence[int], collectives: Container[int]) -> None:
    """Has XLA schedule the collectives, and what contains any, in this order of ids if it can.

    It runs a small program one instruction at a time, so processes with different schedules would
    wait for each other. In other programs, independent calls still overlap.
    """
    places = {id: place for place, id in enumerate(order)}
    containers: set[int] = set()
    for computation in module.computations:  # callers come last
        waits = {
            i.id
            for i in computation.instructions
            if i.id in collectives or not containers.isdisjoint(i.called_computation_ids)
        }
        if waits:
            containers.add(computation.id)
        if len(waits) < 2:
            continue
        possible = list(
            _after_inputs(
                computation,
                sorted(waits, key=places.__getitem__),
                lambda i: [*i.operand_ids, *i.control_predecessor_ids],
            )
        )
        for first, second in itertools.pairwise(i for i in possible if i.id in waits):
            second.control_predecessor_ids.append(first.id)
        listing = {instruction.id: place for place, instruction in enumerate(possible)}
        computation.instructions.sort(key=lambda i: listing[i.id])


def _after_inputs(
    computation: schema.Computation,
    first: Iterable[int],
    inputs: Callable[[schema.Instruction], Sequence[int]],
) -> Iterator[schema.Instruction]:
    """All instructions, depth first from `first`."""
    waiting = {instruction.id: instruction for instruction in computation.instructions}
    stack: list[int | schema.Instruction] = [*first, *waiting][::-1]
    while stack:
        if not isinstance(top := stack.pop(), int):
            yield top
        elif (instruction := waiting.pop(top, None)) is not None:
            stack += [instruction, *inputs(instruction)[::-1]]
