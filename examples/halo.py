"""Heat spreads on a torus cut into strips, whose ranks swap halos by put and signal."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll
from bench import ranks
from bench.ranks import AXIS

FROM_ABOVE, FROM_BELOW = 0, 1  # both a row of the buffer and a channel


def diffuse(above: jax.Array, grid: jax.Array, below: jax.Array) -> jax.Array:
    tall = jnp.concatenate([above, grid, below])
    return 0.2 * (grid + tall[:-2] + tall[2:] + jnp.roll(grid, 1, 1) + jnp.roll(grid, -1, 1))


def step(index: jax.Array, state: tuple[jaxcoll.SymmetricBuffer, jax.Array]) -> Any:
    buf, grid = state
    rank, size = lax.axis_index(AXIS), lax.axis_size(AXIS)
    up, down = (rank - 1) % size, (rank + 1) % size
    # A neighbour is at most one step ahead, so two pairs of rows in turn make a barrier needless.
    pair = 2 * (index % 2)
    buf = jaxcoll.put(buf, grid[-1:], down, AXIS, offset=pair + FROM_ABOVE, signal=FROM_ABOVE)
    buf = jaxcoll.put(buf, grid[:1], up, AXIS, offset=pair + FROM_BELOW, signal=FROM_BELOW)
    buf = jaxcoll.wait(buf, up, AXIS, channel=FROM_ABOVE)
    buf = jaxcoll.wait(buf, down, AXIS, channel=FROM_BELOW)
    buf, halos = jaxcoll.get(buf, rank, AXIS, offset=pair, size=2)
    return buf, diffuse(halos[:1], grid, halos[1:])


def run(devices: int = 4, rows: int = 16, columns: int = 64, steps: int = 50) -> str:
    mesh = ranks.line(devices)
    grid = np.random.default_rng(0).standard_normal((devices * rows, columns), np.float32)

    with jaxcoll.symmetric_zeros((4, columns), np.float32, mesh) as buf:
        specs = (buf.spec, ranks.SPLIT)
        simulate = partial(lax.fori_loop, 0, steps, step)
        program = jax.jit(jax.shard_map(simulate, mesh=mesh, in_specs=(specs,), out_specs=specs))
        got = ranks.to_numpy(program((buf, grid))[1])
    wanted = lax.fori_loop(0, steps, lambda _, g: diffuse(g[-1:], g, g[:1]), grid)
    ranks.check("the grid", got, wanted, 1e-5)
    return f"{steps} steps of diffusion on {devices} strips"
