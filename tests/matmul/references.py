"""Inputs and NumPy's answers for the tests of quantized arrays."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

E4M3, E5M2, BF16 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def codes(*shape, dtype=E4M3, seed=1):
    return (normal(*shape, seed=seed) * 20).astype(dtype)


def scales(*shape, seed=2):
    return np.random.default_rng(seed).uniform(0.01, 0.1, shape).astype(np.float32)


def dequantized(values, scale, block):
    """`scale` and `block` have an entry for each dimension."""
    scale = np.asarray(scale).astype(float)
    for axis, (size, length) in enumerate(zip(values.shape, block, strict=True)):
        scale = np.take(scale, np.arange(size) // (length or size), axis)
    return np.asarray(values).astype(float) * scale


def rounded(x, dtype, axis):
    """What `compute_dtype` makes of `x`, where `axis` is contracted."""
    x = np.asarray(x).astype(np.float32)
    top = np.float32(127 if dtype == np.int8 else ml_dtypes.finfo(dtype).max)
    scale = np.abs(x).max(axis, keepdims=True) / top
    scale[scale == 0] = 1
    values = np.clip(x * (1 / scale), -top, top)
    return (np.rint(values) if dtype == np.int8 else values.astype(dtype)).astype(float) * scale
