"""Times ops that are too short to launch singly, by repeating them inside one program."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh

from bench import ranks
from bench.session import Session, least_seconds
from jaxcoll import Comparison, Timing

Repeater = Callable[[int], Any]  # runs its op that many times

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\(", re.MULTILINE)
_COLLECTIVES = {
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-permute",
    "custom-call",
    "reduce-scatter",
}


def check_loop_body(name: str, hlo: str, collectives: int = 1) -> None:
    """XLA may hoist a collective out of a loop, or add copies to it. Either spoils a timing."""
    bodies = re.findall(r" while\(.*?body=(%[\w.-]+)", hlo)
    if len(bodies) != 1:
        raise AssertionError(f"{name}: the program has {len(bodies)} loops, not one")
    body = hlo[hlo.index(f"\n{bodies[0]} ") :].partition("\n}")[0]
    instructions = _INSTRUCTION.findall(body)
    if (found := sum(opcode in _COLLECTIVES for *_, opcode in instructions)) != collectives:
        raise AssertionError(f"{name}: the loop has {found} collectives, not {collectives}")
    for label, shape, opcode in instructions:
        sizes = [math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)]", shape)]
        # Counters and handles have at most two elements.
        if "copy" in label + opcode and max(sizes, default=1) > 2:
            raise AssertionError(f"{name}: the loop copies {shape}")


@dataclass
class Loop:
    """Repeats `step` on a donated state, so that a launch allocates and copies nothing."""

    program: Any
    state: Any

    @classmethod
    def of(
        cls, name: str, step: Callable[[Any], Any], state: Any, mesh: Mesh, collectives: int = 1
    ) -> "Loop":
        def repeat(times: jax.Array, state: Any) -> Any:
            return lax.fori_loop(0, times, lambda _, state: step(state), state)

        if mesh.size > 1:  # mpi4jax runs only outside shard_map
            specs = {"in_specs": (jax.P(), ranks.SPLIT), "out_specs": ranks.SPLIT}
            repeat = jax.shard_map(repeat, mesh=mesh, check_vma=False, **specs)
        program = jax.jit(repeat, donate_argnums=1)
        check_loop_body(name, program.lower(np.int32(1), state).compile().as_text(), collectives)
        return cls(program, state)

    def __call__(self, times: int) -> Any:
        self.state = self.program(np.int32(times), self.state)
        return self.state


def checked_loop(
    name: str,
    op: Callable[..., Any],
    operands: Sequence[Any],
    wanted: Any,
    mesh: Mesh,
    collectives: int = 1,
    tolerance: float = 0.0,
) -> Loop:
    """A loop over `op(*operands)`, where rank r has `x[r]` of each, and must get `wanted[r]`."""

    def step(state: list[jax.Array]) -> list[jax.Array]:
        # Makes the op depend on its last result, at no cost when the program runs.
        *xs, _ = lax.optimization_barrier(state)
        return [*xs, op(*xs)]

    state = [ranks.distribute(x, mesh) for x in (*operands, np.zeros_like(wanted))]
    loop = Loop.of(name, step, state, mesh, collectives)
    ranks.check_parts(name, loop(2)[-1], wanted, tolerance)
    return loop


def _repetitions(repeater: Repeater, seconds: float) -> int:
    times = 1
    while (elapsed := least_seconds(partial(repeater, times))) < seconds / 4:
        times *= 8
    return max(math.ceil(times * seconds / elapsed), 1)


def compare_loops(session: Session, repeaters: Mapping[str, Repeater]) -> Comparison:
    """The time for one repetition of each, from samples of about equal length."""
    seconds = session.sample_seconds
    counts = {name: _repetitions(repeater, seconds) for name, repeater in repeaters.items()}
    functions = {name: partial(repeaters[name], count) for name, count in counts.items()}
    times = session.compare(functions, calls=1)
    for name, timing in times.items():
        # Launching costs mpi4jax the most, and is no part of the op.
        launch = min(least_seconds(partial(repeaters[name], 0)), seconds / 10)
        times[name] = Timing(tuple((sample - launch) / counts[name] for sample in timing.samples))
    return times
