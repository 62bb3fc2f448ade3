"""Peak memory, as the growth of a fresh process's resident set over its first call of an op.

For the fused ops it is each rank's, beyond operands and result, and the limit is the f32 partial
product plus 16 MiB. For the collectives it includes the result.
"""

import ctypes
import gc
import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxcoll
from bench import collectives, ranks
from bench.collectives import MIB, PATTERNS, Problem
from bench.matmuls import OPS, SHAPES, Matmul, Shape
from bench.plain import FP8
from bench.results import Ratio, Row
from bench.session import Session

RANKS = 2
ALLOWANCE = 16 * MIB  # for each rank, beside the f32 partial product
PROPORTION_TARGET = 0.9


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _peak(call: Any) -> tuple[jax.Array, float]:
    """The result of a `partial` of a jitted function, and the bytes that it took on each rank."""
    program = call.func.lower(*call.args).compile()
    jax.block_until_ready(call.args)
    gc.collect()  # JAX lets go of the operands' host copies late, which would offset the peak
    ctypes.CDLL(None).malloc_trim(0)  # or the op could reuse resident memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    y = program(*call.args).block_until_ready()
    if (growth := _status("VmHWM") - before) < y.nbytes - MIB:
        raise AssertionError(f"a growth of {growth} bytes cannot hold the result's {y.nbytes}")
    return y, growth / RANKS


def _fused_peak(shape: Shape, dtype: Any, gathers: bool) -> float:
    matmul = Matmul(ranks.line(RANKS), shape, dtype, gathers, "row")
    y, peak = _peak(matmul.unchecked_fused())
    matmul.checked("jaxcoll", lambda: y)
    return peak - y.nbytes / RANKS


def _collective_peak(op: str, size: int) -> float:
    problem, mesh = Problem.of(op, size, RANKS), ranks.line(RANKS)
    y, peak = _peak(ranks.bind(collectives.bind(jaxcoll, op, RANKS), mesh, problem.x))
    ranks.check_parts(op, y, problem.wanted)
    return peak


def _fused(session: Session, in_fresh_process: Callable[..., Any]) -> None:
    for op, gathers in OPS.items():
        for dtype in session.pick([FP8, jnp.dtype("bfloat16")], quick=[FP8], check=[FP8]):
            for shape in session.pick(SHAPES[::2], check=[(64, 256, 256)]):
                case = {"op": op, "operands": dtype.name, "M, K, N": shape}
                if session.wants("memory", case):
                    used = in_fresh_process(_fused_peak, shape, dtype, gathers)
                    limit = 4 * shape[0] * shape[2] + ALLOWANCE
                    ratio = Ratio("limit vs used", limit / max(used, 4096), 1)
                    session.record(
                        Row("memory", case, {"used": used, "limit": limit}, [ratio], "B")
                    )


def _collectives(session: Session, in_fresh_process: Callable[..., Any]) -> None:
    size = session.pick(16 * MIB, check=MIB)
    for op in session.pick(PATTERNS[:4], quick=PATTERNS[:2], check=PATTERNS[:1]):
        case = {"op": op, "bytes": size}
        if session.wants("memory-scaling", case):
            small, large = (in_fresh_process(_collective_peak, op, n) for n in (size, 10 * size))
            ratio = Ratio("proportion", 10 * small / large, PROPORTION_TARGET)
            values = {"peak": small, "tenfold": large}
            session.record(Row("memory-scaling", case, values, [ratio], "B"))


def run(session: Session) -> None:
    os.environ.pop("GLIBC_TUNABLES", None)  # a malloc that keeps its memory would hide the peak
    context = multiprocessing.get_context("spawn")
    # A process for each case, since jaxcoll keeps scratch memory from one call to the next.
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for measure in _fused, _collectives:
            measure(session, lambda *call: pool.submit(*call).result())
