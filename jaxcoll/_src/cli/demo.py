"""A tensor-parallel fp8 MLP on two CPU devices, beside the same layer in plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcoll

RANKS, TOKENS, WIDTH, HIDDEN = 2, 16, 2048, 8192
TOLERANCE = (
    0.02  # of the largest output; a value that rounds the other way in fp8 moves it a little
)

Quantized = tuple[jax.Array, jax.Array]


def _fused(x: jax.Array, up: Quantized, down: Quantized) -> jax.Array:
    values, scale = jaxcoll.quantize(x, block=(1, None))
    hidden = jaxcoll.fused_all_gather_scaled_matmul(
        values, up[0], scale, up[1], "tp", out_dtype=jnp.float32
    )
    values, scale = jaxcoll.quantize(jax.nn.gelu(hidden), block=(1, None))
    return jaxcoll.fused_scaled_matmul_reduce_scatter(values, down[0], scale, down[1], "tp")


def _plain(x: jax.Array, up: Quantized, down: Quantized) -> jax.Array:
    def matmul(a: Quantized, b: Quantized) -> jax.Array:
        return jnp.dot(a[0], b[0], preferred_element_type=jnp.float32) * a[1] * b[1]

    tokens = lax.all_gather(jaxcoll.quantize(x, block=(1, None)), "tp", tiled=True)
    hidden = jaxcoll.quantize(jax.nn.gelu(matmul(tokens, up)), block=(1, None))
    return lax.psum_scatter(matmul(hidden, down), "tp", tiled=True).astype(jnp.bfloat16)


def _calls() -> dict[str, Callable[[], jax.Array]]:
    mesh = Mesh(np.array(jax.devices("cpu")[:RANKS]), "tp")
    rng = np.random.default_rng(0)

    def weight(rows: int, columns: int) -> Quantized:
        values = rng.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)
        return jax.jit(partial(jaxcoll.quantize, block=(None, 1)))(values)

    x = rng.standard_normal((TOKENS, WIDTH), np.float32)
    specs: Any = (P("tp"), (P(None, "tp"), P(None, "tp")), (P("tp"), P()))
    shardings = jax.tree.map(partial(NamedSharding, mesh), specs)
    inputs = jax.device_put((x, weight(WIDTH, HIDDEN), weight(HIDDEN, WIDTH)), shardings)
    shard = partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=P("tp"))
    layers = {"jaxcoll": _fused, "plain JAX": _plain}
    return {name: partial(jax.jit(shard(layer)), *inputs) for name, layer in layers.items()}


def run() -> bool:
    """Whether the two layers agree. Must come before any other use of JAX in the process."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", RANKS)
    print(f"An fp8 MLP, {WIDTH} -> {HIDDEN} -> {WIDTH}, for {TOKENS} tokens on {RANKS} CPU devices")
    calls = _calls()
    ours, theirs = (np.asarray(call(), np.float32) for call in calls.values())
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    agrees = bool(error <= TOLERANCE)
    print(
        f"{'matches' if agrees else 'DIFFERS FROM'} plain JAX: largest relative error {error:.1e}"
    )
    if agrees:
        times = jaxcoll.compare(calls)
        for name, timing in times.items():
            print(f"  {name:<10}{timing.median * 1e3:8.2f} ms")
        speedup = times["plain JAX"].median / times["jaxcoll"].median
        print(f"speed-up: {speedup:.1f}x over lax collectives around an fp8 dot")
    return agrees
