"""What the cases share. worker.py runs them, on GPUs or on the stand-ins."""

import contextlib
import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcoll._src.cuda import extension

E4M3, E5M2, BF16 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16


def ring():
    """The devices in reverse, so that no rank is its device's id."""
    return jax.sharding.Mesh(np.array(jax.devices()[::-1]), "x")


def rank():
    return lax.axis_index("x")


def shard(x, mesh):
    x = np.asarray(x)
    sharding = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


def compiled(function, mesh):
    spec = jax.P(mesh.axis_names)
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )


def run(function, *arrays, mesh=None):
    """The first dimension of the arrays, and of the results, counts the devices."""
    mesh = mesh or ring()

    def on_device(*blocks):
        return jax.tree.map(lambda y: y[None], function(*(block[0] for block in blocks)))

    return jax.block_until_ready(compiled(on_device, mesh)(*(shard(x, mesh) for x in arrays)))


def expect(result, wanted, tolerance=0):
    """Compares the shards of this process: bit for bit, or relative to the largest value."""
    wanted = np.asarray(wanted)
    assert result.shape == wanted.shape, (result.shape, wanted.shape)
    for piece in result.addressable_shards:
        actual, part = np.asarray(piece.data), wanted[piece.index]
        if tolerance:
            limit = tolerance * np.abs(wanted.astype(float)).max()
            np.testing.assert_allclose(actual.astype(float), part.astype(float), 0, limit)
        else:
            assert actual.tobytes() == part.astype(actual.dtype).tobytes(), (actual, part)


@contextlib.contextmanager
def failure(pattern):
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        message = str(error)
    else:
        message = "nothing failed"
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    jax._src.dispatch.runtime_tokens.clear()  # or JAX raises it again at exit
    assert re.search(f"(?s)jaxcoll: .*{pattern}", message), message


def integers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def to_all(x):
    return np.broadcast_to(x, (jax.device_count(), *x.shape))


@contextlib.contextmanager
def settings(**values):
    """For programs that are compiled already, too."""
    given = {f"JAXCOLL_{name.upper()}": str(value) for name, value in values.items()}
    with mock.patch.dict(os.environ, given):
        extension.configure()
        yield
    extension.configure()
