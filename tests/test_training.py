"""A transformer trains alike on lax and on jaxcoll, data- and tensor-parallel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from support import make_mesh

import jaxcoll

VOCABULARY, WIDTH, HEADS, LENGTH, BATCH = 16, 32, 4, 8, 4
DATA, MODEL = "x", "y"
BLOCK = {
    "qkv": ((WIDTH, HEADS, 3, WIDTH // HEADS), P(None, MODEL)),
    "out": ((HEADS, WIDTH // HEADS, WIDTH), P(MODEL)),
    "up": ((WIDTH, 4 * WIDTH), P(None, MODEL)),
    "down": ((4 * WIDTH, WIDTH), P(MODEL)),
}
WEIGHTS = {"embedding": ((VOCABULARY, WIDTH), P(MODEL)), "blocks": [BLOCK, BLOCK]}


def loss_on(library, weights, tokens):
    """Between blocks, the sequence is split over the model axis."""

    def whole(x):
        return library.all_gather(jax.nn.standardize(x), MODEL, axis=1, tiled=True)

    def part(x):
        return library.psum_scatter(x, MODEL, scatter_dimension=1, tiled=True)

    own = VOCABULARY // 2 * lax.axis_index(MODEL) + jnp.arange(VOCABULARY // 2)
    inputs, targets = tokens[:, :-1, None] == own, tokens[:, 1:, None] == own
    x = part(inputs @ weights["embedding"])
    for block in weights["blocks"]:
        q, k, v = jnp.einsum("bsw,whid->ibshd", whole(x), block["qkv"])
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += part(jnp.einsum("bshd,hdw->bsw", attended, block["out"]))
        x += part(jax.nn.gelu(whole(x) @ block["up"]) @ block["down"])
    logits = whole(x) @ weights["embedding"].T
    logits -= library.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), MODEL)
    total, chosen = library.psum((jnp.exp(logits).sum(-1), (logits * targets).sum(-1)), MODEL)
    return library.pmean((jnp.log(total) - chosen).mean(), DATA)


def train(library):
    def each(function):
        return jax.tree.map(function, WEIGHTS, is_leaf=lambda node: isinstance(node, tuple))

    rng = np.random.default_rng(0)
    weights = each(lambda entry: rng.normal(0, 0.1, entry[0]).astype(np.float32))
    loss = jax.shard_map(
        lambda *inputs: loss_on(library, *inputs),
        mesh=make_mesh(2, 2),
        in_specs=(each(lambda entry: entry[1]), P(DATA)),
        out_specs=P(),
    )

    def step(weights, tokens):
        value, gradients = jax.value_and_grad(loss)(weights, tokens)
        return jax.tree.map(lambda w, g: w - 0.05 * g, weights, gradients), value

    batches = (rng.integers(0, VOCABULARY, (20, BATCH, 1)) + np.arange(LENGTH + 1)) % VOCABULARY
    return np.asarray(jax.jit(lambda: lax.scan(step, weights, batches)[1])())


def test_twenty_steps_give_the_same_losses():
    losses = train(jaxcoll)
    np.testing.assert_allclose(losses, train(lax), rtol=1e-4)
    assert losses[-1] < losses[0] / 2
