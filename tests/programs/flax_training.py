"""An ordinary Flax and optax script for two processes: `flax_training.py ADDRESS INDEX`."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))


def linear(inputs, outputs, spec, rngs):
    layer = nnx.Linear(inputs, outputs, dtype=jnp.bfloat16, use_bias=False, rngs=rngs)
    sharding = jax.NamedSharding(mesh, spec)
    layer.kernel[...] = jax.lax.with_sharding_constraint(layer.kernel[...], sharding)
    return layer


@nnx.jit
def create():
    rngs = nnx.Rngs(0)
    up = linear(128, 256, jax.P("data", "model"), rngs)
    model = nnx.Sequential(up, nnx.relu, linear(256, 128, jax.P("model", "data"), rngs))
    return model, nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: optax.l2_loss(model(x), x).mean())(model)
    optimizer.update(model, gradients)
    return loss


data = np.random.default_rng(0).normal(size=(16, 128)).astype(np.float32)
x = jax.make_array_from_callback(
    data.shape, jax.NamedSharding(mesh, jax.P("data")), data.__getitem__
)
model, optimizer = create()
text = step.lower(model, optimizer, x).compile().as_text()
losses = [float(step(model, optimizer, x)) for _ in range(30)]
assert losses[-1] < losses[0] / 20, losses
left = re.findall(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(", text)
print(f"has learnt; XLA's collectives: {len(left)}")
