"""`fused_matmul_all_reduce` of bf16 activations and an int8 (N, K) weight, on two ranks.

The peers are jaxcoll's own `matmul` and `psum`. "f32 sums" has the fused op's result. "bf16 sums"
rounds each rank's product first, as the fused op does with `partial_dtype`. Each is repeated
inside one program.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoll
from bench import ranks, weights
from bench.loops import Loop, compare_loops
from bench.matmuls import TOLERANCE
from bench.ranks import AXIS
from bench.session import Session, speedup

SHAPES = [(1, 768, 576), (1, 2048, 4096), (16, 2048, 4096), (128, 768, 576), (512, 1024, 2048)]


def _apart(x: jax.Array, w: jaxcoll.Quantized, sums: Any) -> jax.Array:
    y = jaxcoll.matmul(x, w, transpose_b=True, out_dtype=sums)
    return jaxcoll.psum(y, AXIS).astype(x.dtype)


def _step(layer: Any, state: list[jax.Array]) -> list[jax.Array]:
    x, values, scale, _ = jax.lax.optimization_barrier(state)  # keeps the op in the loop
    return [x, values, scale, layer(x, jaxcoll.Quantized(values, scale))]


def run(session: Session) -> None:
    mesh = ranks.line(2)
    fused = partial(jaxcoll.fused_matmul_all_reduce, axis_name=AXIS, transpose_b=True)
    layers: dict[str, Any] = {
        "jaxcoll": fused,
        "f32 sums": partial(_apart, sums=jnp.float32),
        "bf16 sums": partial(_apart, sums=jnp.bfloat16),
    }
    for m, k, n in session.pick(SHAPES, check=[(1, 32, 16)]):
        case = {"M, K, N": (m, k, n)}
        if not session.wants("allreduce", case):
            continue
        x, (w, exact) = weights.activations(m, 2 * k), weights.weight(n, 2 * k, jnp.int8)
        wanted = [x.astype(np.float32) @ exact.T] * 2
        parts = np.hsplit(x, 2), np.hsplit(np.asarray(w.values), 2), [w.scale] * 2
        loops = {}
        for name, layer in layers.items():
            state = [ranks.distribute(p, mesh) for p in (*parts, np.zeros((2, m, n), x.dtype))]
            calls = 1 if layer is fused else 2
            loops[name] = Loop.of(name, partial(_step, layer), state, mesh, collectives=calls)
            ranks.check_parts(f"{name} at {case}", loops[name](2)[-1], wanted, 2 * TOLERANCE)
        times = compare_loops(session, loops)
        ratios = speedup(times, "f32 sums", 1), speedup(times, "bf16 sums")
        session.record_times("allreduce", case, times, *ratios)
