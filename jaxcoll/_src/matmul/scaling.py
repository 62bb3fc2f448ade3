"""Block scales: making them, checking them against an operand, and spreading them over it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcoll._src.core import tracing

QUANTIZED = tuple(np.dtype(t) for t in (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8))

# The length of the blocks in each dimension. 0: the scales cut it into equal blocks.
Blocks = tuple[int, ...]


def quantize(
    x: Any, dtype: Any = jnp.float8_e4m3fn, *, block: Sequence[int | None] | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns `(values, scale)`, with each block's largest magnitude at the top of `dtype`'s range.

    `values * scale` approximates `x`. `block` has a length for each dimension, or None for all of
    it: `(1, None)` scales each row of a matrix. Without `block`, the scale is a scalar.

    If a length does not divide its dimension, the last block is shorter, and the fused ops need
    that length as `block_size`.
    """
    x = jnp.asarray(x)
    dtype = np.dtype(dtype)
    if dtype not in QUANTIZED:
        raise TypeError(f"quantize: dtype={dtype} is not float8_e4m3fn, float8_e5m2 or int8")
    if jnp.iscomplexobj(x):
        raise TypeError(f"quantize: x has dtype {x.dtype}, but must be real")
    if block is not None and (not isinstance(block, Sequence) or len(block) != x.ndim):
        raise ValueError(f"quantize: block={block} needs an entry for each dimension of {x.shape}")
    blocks = tuple(
        0 if length is None else tracing.static_int("quantize", "each length in block", length, 1)
        for length in block or [None] * x.ndim
    )
    x = x.astype(jnp.float32)
    largest = _block_maxima(jnp.abs(x), blocks)
    top = float(jnp.iinfo(dtype).max if dtype == np.int8 else jnp.finfo(dtype).max)
    # A subnormal scale would be flushed to zero.
    scale = jnp.where(largest == 0, 1, jnp.maximum(largest / top, np.finfo(np.float32).tiny))
    values = jnp.clip(x / spread(scale, x.shape, blocks), -top, top)
    values = (jnp.round(values) if dtype == np.int8 else values).astype(dtype)
    return values, scale.reshape(()) if block is None else scale


def _block_maxima(x: jax.Array, blocks: Blocks) -> jax.Array:
    padding, shape = [], []
    for size, length in zip(x.shape, blocks, strict=True):
        count = (size + length - 1) // length if length else 1
        padding.append((0, count * length - size if length else 0))
        shape += [count, length or size]
    return jnp.pad(x, padding or 0).reshape(shape).max(range(1, 2 * x.ndim, 2), initial=0)


def normalize(
    op: str, name: str, scale: Any, shape: Sequence[tracing.Dim], block_size: int | None
) -> tuple[jax.Array, Blocks]:
    """An f32 scale with the dimensions of the operand `name`, and the blocks that it stands for."""
    if scale is None:
        raise TypeError(f"{op}: {name}_scale is None. Pass 1.0 for no scaling")
    scale = jnp.asarray(scale)
    if jnp.iscomplexobj(scale) or scale.dtype == bool:
        raise TypeError(f"{op}: {name}_scale has dtype {scale.dtype}, but must be real")
    if scale.ndim not in (0, len(shape)):
        raise ValueError(
            f"{op}: {name}_scale has shape {scale.shape}, but must be a scalar or have the "
            f"{len(shape)} dimensions of {name}, which is {tuple(shape)}. "
            "(M, 1) scales rows and (1, N) columns"
        )
    scale = scale.astype(jnp.float32).reshape(scale.shape or (1,) * len(shape))
    blocks = []
    for axis, (size, count) in enumerate(zip(shape, scale.shape, strict=True)):
        is_blocked = count not in (1, size)
        if is_blocked and block_size and count == (size + block_size - 1) // block_size:
            blocks.append(block_size)
            continue
        if count == 0 and size != 0:
            raise ValueError(f"{op}: {name}_scale has shape {scale.shape}, which is empty")
        if is_blocked:
            by = f"(unless block_size gives the blocks' length) that of {name}_scale {scale.shape}"
            tracing.divide(op, f"dimension {axis} of {name}", size, count, by)
        blocks.append(0)
    return scale, tuple(blocks)


def spread(scale: jax.Array, shape: Sequence[tracing.Dim], blocks: Blocks) -> jax.Array:
    """The scale of each element, in a form that broadcasts to `shape`."""
    for axis, (size, length) in enumerate(zip(shape, blocks, strict=True)):
        count = scale.shape[axis]
        if count in (1, size):
            continue
        length = length or size // count
        repeated = jnp.broadcast_to(
            jnp.expand_dims(scale, axis + 1),
            (*scale.shape[: axis + 1], length, *scale.shape[axis + 1 :]),
        ).reshape(tracing.resized(scale.shape, axis, count * length))
        scale = jax.lax.dynamic_slice_in_dim(repeated, 0, size, axis) if blocks[axis] else repeated
    return scale
