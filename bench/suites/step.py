"""The gradients of a sequence-parallel MLP in bf16: all-gather, matmul, ReLU, matmul and
reduce-scatter.

Plain JAX has the same layer with `lax`'s collectives, and sums its partial products in bf16 or in
f32, whichever is faster.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll
from bench import machine, ranks
from bench.ranks import AXIS
from bench.results import Ratio
from bench.session import Session

TARGETS = (1, 1.3)  # without AMX and with it


def _fused(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(jaxcoll.fused_all_gather_matmul(x, up, AXIS))
    return jaxcoll.fused_matmul_reduce_scatter(hidden, down, AXIS)


def _plain(x: jax.Array, up: jax.Array, down: jax.Array, sums: Any) -> jax.Array:
    hidden = jax.nn.relu(lax.all_gather(x, AXIS, tiled=True) @ up)
    partial_sums = jnp.dot(hidden, down, preferred_element_type=sums)
    return lax.psum_scatter(partial_sums, AXIS, tiled=True).astype(x.dtype)


def _gradients(layer: Callable[..., jax.Array], *operands: jax.Array) -> Any:
    y, backward = jax.vjp(layer, *operands)
    return backward(y)


def _wanted(x: np.ndarray, up: np.ndarray, down: np.ndarray) -> list[np.ndarray]:
    rows = np.concatenate(x)
    hidden = np.maximum(rows @ up, 0)
    y = (hidden @ down).sum(0)
    back = y @ down.swapaxes(1, 2) * (hidden > 0)
    of_x = (back @ up.swapaxes(1, 2)).sum(0).reshape(x.shape)
    return [of_x, rows.T @ back, hidden.swapaxes(1, 2) @ y]


def run(session: Session) -> None:
    mesh, rng = ranks.line(2), np.random.default_rng(0)
    layers = {
        "jaxcoll": _fused,
        "sums in bf16": partial(_plain, sums=jnp.bfloat16),
        "sums in f32": partial(_plain, sums=jnp.float32),
    }
    for size in session.pick([(2048, 1024, 2048), (256, 1024, 2048)], check=[(8, 16, 32)]):
        case = {"tokens, width, hidden on each rank": size}
        if not session.wants("step", case):
            continue
        tokens, width, hidden = size
        shapes = (2, tokens // 2, width), (2, width, hidden), (2, hidden, width)
        operands = [rng.standard_normal(s, np.float32).astype(jnp.bfloat16) for s in shapes]
        wanted = _wanted(*(x.astype(np.float32) for x in operands))
        calls = {k: ranks.bind(partial(_gradients, f), mesh, *operands) for k, f in layers.items()}
        for name, call in calls.items():
            for got, parts in zip(call(), wanted, strict=True):
                ranks.check_parts(name, got, parts, 0.05)  # a rounding can flip a ReLU
        times = session.compare(calls)
        best = min(times.speedup("jaxcoll", over=name) for name in list(layers)[1:])
        ratio = Ratio("vs best JAX", best, TARGETS[machine.uses_amx()])
        session.record_times("step", case, times, ratio)
