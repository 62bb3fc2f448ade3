"""explain: the route of each collective and dot of a compiled program."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxcoll._src.core import jax_private, settings
from jaxcoll._src.rewrite import collectives, dots, hlo, schema, switch, two_levels
from jaxcoll._src.rewrite.arrays import Array
from jaxcoll._src.rewrite.graph import LeftAlone, Node, Program

_ATTRIBUTE = re.compile(r'\b(name|why) = "([^"]*)"')


def explain(compiled: jax.stages.Compiled) -> str:
    """A table of the collectives and dots of a compiled program: who runs each, and why."""
    if not isinstance(compiled, jax.stages.Compiled):
        raise TypeError(
            f"explain: expected a compiled program, but got {type(compiled).__name__}. "
            "Make one with jax.jit(f).lower(*arguments).compile()"
        )
    serialized, platform = jax_private.compiled_module(compiled)
    module = schema.Module.FromString(serialized)
    if platform != "cpu":
        return (
            f"{module.name} is compiled for {platform}. jaxcoll.enable() does nothing on GPUs yet, "
            "so XLA runs its collectives and dots, but for those that it calls jaxcoll for."
        )
    rows = [("op", "operands", "made for", "route", "reason"), *_rows(switch.program_of(module))]
    if len(rows) == 1:
        return f"{module.name} has no collective and no dot."
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _rows(program: Program) -> Iterator[tuple[str, ...]]:
    module, sequences = program.module, program.sequences()
    seen = {computation.proto.id for computation in sequences}
    for node in (node for computation in sequences for node in computation.live()):
        if node.proto.custom_call_target.startswith("jaxcoll_v"):
            said = dict(_ATTRIBUTE.findall(hlo.config_of(module, node.proto)))
            why = said.get("why", "the program calls it")
            yield said["name"], _types(node.operands[1:3], said), _scope(node), "jaxcoll", why
        elif node.opcode in collectives.OPCODES:
            why = two_levels.reason(node) or _why_not(collectives.plan, node)
            yield node.opcode, _types(node.operands), _scope(node), "XLA", why
        elif dots.has_dot(node):
            why = _why_not(dots.plan, node)
            for dot in [node] if node.opcode == "dot" else node.called().nodes:
                seen.add(dot.home.proto.id)
                if dot.opcode == "dot":
                    yield "dot", _types(dot.operands), _scope(dot), "XLA", why
    for id in (proto.id for proto in module.computations if proto.id not in seen):
        if not switch.OPCODES.isdisjoint(program.opcodes(id)):
            for node in (n for n in program.computation(id).nodes if n.opcode in switch.OPCODES):
                why = "XLA compiles it into one kernel with what surrounds it"
                yield node.opcode, _types(node.operands), _scope(node), "XLA", why


def _why_not(plan: Callable[[Node], Any], node: Node) -> str:
    try:
        plan(node)
    except LeftAlone as reason:
        return str(reason)
    if settings.load().backend == "lax":
        return "JAXCOLL_BACKEND=lax"
    return "the program was compiled without jaxcoll.enable()"


def _types(operands: list[Node], call: dict[str, str] | None = None) -> str:
    if call is not None and "dot" not in call["name"] and "matmul" not in call["name"]:
        operands = operands[:1]  # the others steer it
    shown = [str(Array.of(operand.proto.shape) or "?") for operand in operands[:2]]
    return " ".join(shown + ["..."] * (len(operands) > 2))


def _scope(node: Node) -> str:
    """JAX's name for it, or for the op that XLA made it for, without the program's own.

    Not its line: JAX 0.10 mixes those up in a module that a pass has changed.
    """
    name = node.proto.metadata.op_name.decode(errors="replace")
    return " ".join(name.partition("/")[2].split()) or "-"
