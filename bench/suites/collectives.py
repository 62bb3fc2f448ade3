"""Collectives against `lax`, on two devices of one process."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax

import jaxcoll
from bench import loops, ranks
from bench.collectives import KIB, MIB, OPS, SIZES, Problem
from bench.session import Session, speedup

F32_TARGETS = dict(zip(SIZES, (7, 2.5, 1.3, 1), strict=True))
BF16_TARGETS = {MIB: 3, 16 * MIB: 3}


def against_lax(
    session: Session,
    table: str,
    ops: Iterable[str],
    targets: Mapping[int, float],
    devices: int = 2,
    dtype: Any = jnp.float32,
) -> None:
    mesh = ranks.line(devices)
    for op in ops:
        for size in session.pick(list(targets), check=[KIB]):
            case = {"op": op, "bytes": size}
            if session.wants(table, case):
                problem = Problem.of(op, size, devices, dtype)
                both = {"jaxcoll": problem.loop(jaxcoll, mesh), "lax": problem.loop(lax, mesh)}
                times = loops.compare_loops(session, both)
                session.record_times(table, case, times, speedup(times, "lax", targets.get(size)))


def run(session: Session) -> None:
    against_lax(session, "collectives-f32", OPS, F32_TARGETS)
    sums = ["psum_scatter", "psum"]
    against_lax(session, "collectives-bf16", sums, BF16_TARGETS, dtype=jnp.bfloat16)
