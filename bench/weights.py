"""8-bit weights for the suites that time `matmul`, with NumPy's answer."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcoll import Quantized

BLOCK = 128


def activations(rows: int, k: int, dtype: Any = jnp.bfloat16) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, k), np.float32).astype(dtype)


def weight(n: int, k: int, dtype: Any, has_blocks: bool = False) -> tuple[Quantized, np.ndarray]:
    """An (N, K) weight with a scale for each row or block, and the f32 that it stands for."""
    rng = np.random.default_rng(1)
    table = (rng.standard_normal(2**16, np.float32) * 24).astype(dtype)  # converting is slow
    picks = rng.integers(0, len(table), (n, k), np.uint16)
    block = (BLOCK, BLOCK) if has_blocks else (1, k)
    scale = rng.uniform(0.001, 0.002, (n // block[0], k // block[1])).astype(np.float32)
    exact = table.astype(np.float32)[picks].reshape(len(scale), block[0], -1, block[1])
    exact *= scale[:, None, :, None]
    return Quantized(table[picks], scale, block if has_blocks else (1, None)), exact.reshape(n, k)
