"""Meshes, inputs and comparisons that the tests share."""

import contextlib
import math

import jax
import jax.numpy as jnp
import launches
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P


def devices():
    return np.array(jax.devices())


def make_mesh(*sizes, seed=None, axis_types=None):
    """Axes x, y and z. With a seed, of devices in a random order."""
    order = devices() if seed is None else np.random.default_rng(seed).permutation(devices())
    names = ("x", "y", "z")[: len(sizes)]
    return Mesh(order[: math.prod(sizes)].reshape(sizes), names, axis_types=axis_types)


def on_each(function, mesh, *, jit=True, check_vma=True):
    """Maps `function` over arguments and results whose first dimension counts the devices."""

    def per_device(*arguments):
        results = function(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda y: jnp.asarray(y)[None], results)

    spec = P(mesh.axis_names)
    mapped = jax.shard_map(
        per_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma
    )
    return jax.jit(mapped) if jit else mapped


def run(function, mesh, *arguments, **options):
    return jax.tree.map(np.asarray, on_each(function, mesh, **options)(*arguments))


def distinct(*shape, dtype=np.float32):
    return np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)


def small_integers(shape, dtype, seed=0, high=4):
    """Sums of these are exact in every dtype but the narrowest."""
    rng = np.random.default_rng(seed)
    values = rng.integers(0, high, shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.integers(0, high, shape)
    return values.astype(dtype)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes(), f"{actual}\n!=\n{expected}"


def assert_close(actual, expected, tolerance):
    """Relative to the largest expected value, since sums cancel."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


@contextlib.contextmanager
def fails_at_run_time(pattern):
    pattern = f"(?s)jaxcoll: .*{pattern}"
    # Once a jitted function is warm, JAX raises the error of an inline launch as a ValueError.
    errors = jax.errors.JaxRuntimeError, ValueError
    with launches.awaiting(pattern), pytest.raises(errors, match=pattern) as caught:
        yield caught
