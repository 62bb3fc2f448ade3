"""A pipeline with a stage on each rank, through which micro-batches flow by send and recv.

No schedule is written down. Each stage works as soon as its input arrives.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll
from bench import ranks
from bench.ranks import AXIS


def stage(w: jax.Array, x: jax.Array) -> jax.Array:
    return x + jnp.tanh(x @ w)


def pipeline(w: jax.Array, batches: jax.Array) -> jax.Array:
    """Returns this stage's outputs. Only the first stage reads `batches`."""
    rank, last = lax.axis_index(AXIS), lax.axis_size(AXIS) - 1

    def one(token: jax.Array, x: jax.Array) -> Any:
        token, x = lax.cond(
            rank > 0, lambda: jaxcoll.recv(token, x, rank - 1, AXIS), lambda: (token, x)
        )
        y = stage(w, x)
        return lax.cond(
            rank < last, lambda: jaxcoll.send(token, y, rank + 1, AXIS), lambda: token
        ), y

    return lax.scan(one, jaxcoll.create_token(), batches)[1]


def run(stages: int = 4, micro_batches: int = 8, rows: int = 16, width: int = 64) -> str:
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((stages, width, width), np.float32) * width**-0.5
    batches = np.zeros((stages, micro_batches, rows, width), np.float32)
    batches[0] = rng.standard_normal(batches.shape[1:])

    outputs = ranks.bind(pipeline, ranks.line(stages), weights, batches)()
    wanted = batches[0]
    for w in weights:
        wanted = stage(w, wanted)
    ranks.check("the last stage's output", np.asarray(outputs)[-micro_batches:], wanted, 1e-5)
    return f"{micro_batches} micro-batches pass through {stages} stages"
