"""A top-2 mixture-of-experts layer that trains on a (data, expert) mesh.

Each row of the mesh holds all experts and routes its own tokens among them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

import jaxcoll
from bench import ranks

Params = dict[str, jax.Array]

AXES = ("data", "expert")
TOP_K, RATE = 2, 0.5


def _route(params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    scores, ids = lax.top_k(x @ params["router"], TOP_K)
    return jax.nn.softmax(scores), ids


def layer(params: Params, x: jax.Array) -> jax.Array:
    """On this rank's tokens and experts."""
    weights, ids = _route(params, x)
    experts = params["router"].shape[1]
    capacity = ids.size * lax.axis_size("expert")  # enough for any routing; only real rows move
    rows, routing = jaxcoll.dispatch_topk(x, ids, "expert", num_experts=experts, capacity=capacity)
    # ragged_dot does not do this itself, as other operations do.
    up, down = lax.pcast((params["up"], params["down"]), "data", to="varying")
    hidden = jax.nn.gelu(lax.ragged_dot(rows, up, routing.group_sizes))
    rows = lax.ragged_dot(hidden, down, routing.group_sizes)
    return jaxcoll.combine_topk(rows, weights, routing, "expert")


def dense_layer(params: Params, x: jax.Array) -> jax.Array:
    """The reference: every expert on every token."""
    weights, ids = _route(params, x)
    hidden = jax.nn.gelu(jnp.einsum("td,edh->teh", x, params["up"]))
    outputs = jnp.einsum("teh,ehd->ted", hidden, params["down"])
    return jnp.einsum("tk,tkd->td", weights, jnp.take_along_axis(outputs, ids[..., None], 1))


def _train(
    loss: Callable[..., jax.Array], params: Params, x: np.ndarray, y: np.ndarray, steps: int
) -> tuple[list[float], Params]:
    @jax.jit
    def step(params: Params) -> tuple[jax.Array, Params]:
        value, grads = jax.value_and_grad(loss)(params, x, y)
        return value, jax.tree.map(lambda p, g: p - RATE * g, params, grads)

    losses = []
    for _ in range(steps):
        value, params = step(params)
        losses.append(float(value))
    return losses, params


def run(
    shape: tuple[int, int] = (2, 2), tokens: int = 256, width: int = 16, steps: int = 20
) -> str:
    mesh = Mesh(ranks.line(shape[0] * shape[1]).devices.reshape(shape), AXES)
    experts, rng = 2 * shape[1], np.random.default_rng(0)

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
    def loss(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        return jaxcoll.pmean(jnp.mean((layer(params, x) - y) ** 2), AXES)

    def dense_loss(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean((dense_layer(params, x) - y) ** 2)

    losses, trained = _train(loss, params, x, y, steps)
    wanted_losses, wanted = _train(dense_loss, params, x, y, steps)
    ranks.check("the losses", losses, wanted_losses, 1e-4)
    for name in params:
        ranks.check(f"the trained {name}", trained[name], wanted[name], 1e-4)
    if not losses[-1] < losses[0]:
        raise AssertionError(f"the loss does not fall: {losses}")
    return f"the loss falls from {losses[0]:.3f} to {losses[-1]:.3f} in {steps} steps"
