"""How each dtype is held while it travels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def bits(dtype: Any) -> int:
    return jax.dtypes.itemsize_bits(dtype) if dtype != np.bool_ else 8


def is_narrow_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and bits(dtype) < 32


def unpacked(dtype: Any) -> np.dtype:
    """A type of whole bytes that holds every value of `dtype`: XLA packs the smaller ones."""
    if bits(dtype) >= 8:
        return np.dtype(dtype)
    return np.dtype(np.float32 if is_narrow_float(dtype) else np.int8)


def accumulator(dtype: Any) -> np.dtype:
    return np.dtype(np.float32) if is_narrow_float(dtype) else unpacked(dtype)


def reducible(dtype: Any) -> np.dtype:
    """What the native reductions take. They widen the 16-bit floats themselves."""
    return np.dtype(dtype) if bits(dtype) >= 16 else accumulator(dtype)


def exactly(move: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Moves arrays of one dtype with lax, which would otherwise alter NaNs of narrow floats."""
    dtype = arrays[0].dtype
    if bits(dtype) < 8:
        return move(*(x.astype(unpacked(dtype)) for x in arrays)).astype(dtype)
    if not is_narrow_float(dtype):
        return move(*arrays)
    raw = np.dtype(f"uint{bits(dtype)}")
    return lax.bitcast_convert_type(
        move(*(lax.bitcast_convert_type(x, raw) for x in arrays)), dtype
    )
