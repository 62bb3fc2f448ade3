"""Programs in which XLA is free to run collectives in a different order on each device."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIDE = 48  # divides by every group size, and is large enough for XLA to run thunks in parallel


def random_program(seed, library, with_lax=True):
    """A function of one (SIDE, SIDE) matrix. Its values are small integers, and so exact."""
    rng = random.Random(seed)
    size = lambda: lax.axis_size("x")  # noqa: E731

    def varying(x):
        return x + 0 * lax.axis_index("x")

    def gather_and_scatter(x):
        whole = library.all_gather(x, "x", axis=1, tiled=True)
        return library.psum_scatter(
            whole * (1 + lax.axis_index("x")), "x", scatter_dimension=1, tiled=True
        )

    def shift(x):
        return library.ppermute(x, "x", [(rank, (rank + 1) % size()) for rank in range(size())])

    def uneven_work(x):
        return lax.fori_loop(0, 1 + 5 * (lax.axis_index("x") % 3), lambda i, y: (y @ x + i) % 5, x)

    collectives = [
        gather_and_scatter,
        shift,
        lambda x: varying(library.psum(x, "x")),
        lambda x: library.all_to_all(x, "x", 0, 0, tiled=True),
        jax.jit(gather_and_scatter),
        jax.jit(lambda x: varying(library.psum(x, "x"))),
    ]

    def step(depth):
        kind = rng.choice(["collective"] * 3 + ["dot", "uneven"] + ["loop", "cond"] * (depth < 2))
        if kind == "loop":
            body, count = step(depth + 1), rng.randint(1, 3)
            return lambda x, y: lax.fori_loop(0, count, lambda i, z: body(z + i, y), x)
        if kind == "cond":
            branches = step(depth + 1), step(depth + 1)
            return lambda x, y: lax.cond(library.pmax(x[0, 0], "x") % 2 == 0, *branches, x, y)
        if kind == "dot":
            return lambda x, y: x @ y % 7
        one = uneven_work if kind == "uneven" else rng.choice(collectives)
        return lambda x, y: (one(x) + y) % 7

    steps = [(step(0), rng.randrange(i + 1), rng.randrange(i + 1)) for i in range(12)]

    def program(x):
        values = [x]
        for function, first, second in steps:
            values.append(function(values[first], values[second]))
        return jnp.stack(values) + (lax.psum(x, "x") if with_lax else 0)

    return program


def random_input(seed, devices):
    return np.random.default_rng(seed).integers(0, 7, (devices, SIDE, SIDE)).astype(np.float32)
