"""A top-2 mixture-of-experts layer that trains on a (data, expert) mesh.

Each row of the mesh holds all experts and routes its own tokens among them. A rank has room for an
even share of them, and drops the rest.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

import jaxcoll
from bench import ranks
from examples import descent

Params = dict[str, jax.Array]

AXES = ("data", "expert")
TOP_K, LOCAL_EXPERTS = 2, 2


def _route(params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    scores, ids = lax.top_k(x @ params["router"], TOP_K)
    return jax.nn.softmax(scores), ids


def layer(params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """On this rank's tokens and experts. Also returns how many rows this rank dropped."""
    weights, ids = _route(params, x)
    experts = params["router"].shape[1]
    rows, routing = jaxcoll.dispatch_topk(
        x, ids, "expert", num_experts=experts, capacity=ids.size, overflow="drop"
    )
    hidden = jax.nn.gelu(jaxcoll.ragged_dot(rows, params["up"], routing.group_sizes))
    rows = jaxcoll.ragged_dot(hidden, params["down"], routing.group_sizes)
    return jaxcoll.combine_topk(rows, weights, routing, "expert"), routing.dropped


def dense_layer(params: Params, x: jax.Array) -> jax.Array:
    """The reference for one row of the mesh: every expert on every token."""
    weights, ids = _route(params, x)
    # A slot's place on its rank is the count of slots there that come before it.
    slots, capacity = ids.ravel(), ids.size * LOCAL_EXPERTS // params["router"].shape[1]
    turn, rank = slots * slots.size + jnp.arange(slots.size), slots // LOCAL_EXPERTS
    places = ((turn < turn[:, None]) & (rank == rank[:, None])).sum(1).reshape(ids.shape)
    weights = jnp.where(places < capacity, weights, 0)
    hidden = jax.nn.gelu(jnp.einsum("td,edh->teh", x, params["up"]))
    outputs = jnp.einsum("teh,ehd->ted", hidden, params["down"])
    return jnp.einsum("tk,tkd->td", weights, jnp.take_along_axis(outputs, ids[..., None], 1))


def run(
    shape: tuple[int, int] = (2, 2), tokens: int = 256, width: int = 16, steps: int = 20
) -> str:
    mesh = Mesh(ranks.line(shape[0] * shape[1]).devices.reshape(shape), AXES)
    experts, rng = LOCAL_EXPERTS * shape[1], np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * shape[-2] ** -0.5

    params = {
        "router": normal(width, experts),
        "up": normal(experts, width, 2 * width),
        "down": normal(experts, 2 * width, width),
    }
    x = rng.standard_normal((tokens, width), np.float32)
    y = np.tanh(x @ normal(width, width))
    specs = {"router": jax.P(), "up": jax.P("expert"), "down": jax.P("expert")}

    @jax.shard_map(mesh=mesh, in_specs=(specs, jax.P(AXES), jax.P(AXES)), out_specs=jax.P())
    def measure(params: Params, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs, dropped = layer(params, x)
        return jaxcoll.pmean(jnp.mean((outputs - y) ** 2), AXES), jaxcoll.psum(dropped, AXES)

    def dense_loss(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        outputs = jax.vmap(dense_layer, (None, 0))(params, x.reshape(shape[0], -1, width))
        return jnp.mean((outputs.reshape(y.shape) - y) ** 2)

    dropped = jax.jit(measure)(params, x, y)[1]
    summary = descent.compare(lambda *xs: measure(*xs)[0], dense_loss, params, x, y, steps)
    return f"{dropped} of {TOP_K * tokens} slots are dropped at first, and {summary}"
