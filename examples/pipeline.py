"""A pipeline with a stage on each rank, through which micro-batches flow by send and recv.

No schedule is written down, and no backward pass. Each stage works as soon as its input arrives,
and under `jax.grad` every message is answered by its cotangent.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll
from bench import ranks
from bench.ranks import AXIS
from examples import descent


def stage(w: jax.Array, x: jax.Array) -> jax.Array:
    return x + jnp.tanh(x @ w)


def pipeline(w: jax.Array, batches: jax.Array) -> jax.Array:
    """Returns this stage's outputs. Only the first stage reads `batches`."""
    rank, last = lax.axis_index(AXIS), lax.axis_size(AXIS) - 1

    @jax.checkpoint  # keeps what was received, and computes the stage again
    def one(token: jax.Array, x: jax.Array) -> Any:
        token, x = lax.cond(
            rank > 0, lambda: jaxcoll.recv(token, x, rank - 1, AXIS), lambda: (token, x)
        )
        y = stage(w, x)
        return lax.cond(
            rank < last, lambda: jaxcoll.send(token, y, rank + 1, AXIS), lambda: token
        ), y

    # The chain depends on the weights, so that the derivative reaches every recv.
    return lax.scan(one, jaxcoll.create_token(w), batches)[1]


def run(
    stages: int = 4, micro_batches: int = 8, rows: int = 16, width: int = 64, steps: int = 20
) -> str:
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((stages, width, width), np.float32) * width**-0.5
    x = rng.standard_normal((micro_batches, rows, width), np.float32)
    specs = jax.P(AXIS), jax.P(), jax.P()

    @jax.shard_map(mesh=ranks.line(stages), in_specs=specs, out_specs=jax.P())
    def loss(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        outputs = pipeline(weights[0], lax.pcast(x, AXIS, to="varying"))
        return jaxcoll.broadcast(jnp.mean((outputs - y) ** 2), AXIS, stages - 1)

    def loss_on_one_device(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        for w in weights:
            x = stage(w, x)
        return jnp.mean((x - y) ** 2)

    summary = descent.compare(loss, loss_on_one_device, weights, x, np.tanh(x), steps)
    return f"{micro_batches} micro-batches pass through {stages} stages, and {summary}"
