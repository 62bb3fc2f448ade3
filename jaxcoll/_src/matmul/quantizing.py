"""`quantize`, and the warning for a gradient that passes through it."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxcoll._src.matmul import scale_shapes, scaling


def quantize(
    x: Any, dtype: Any = jnp.float8_e4m3fn, *, block: Sequence[int | None] | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns `(values, scale)`, with each block's largest magnitude at the top of `dtype`'s range.

    `values * scale` approximates `x`. `block` has a length for each dimension, or None for all of
    it: `(1, None)` scales each row of a matrix. Without `block`, the scale is a scalar.

    The pair does not know its blocks, so prefer `Quantized.of`. To train, use `compute_dtype`.
    """
    x = jnp.asarray(x)
    if block is not None and (not isinstance(block, Sequence) or len(block) != x.ndim):
        raise ValueError(f"quantize: block={block} needs an entry for each dimension of {x.shape}")
    lengths = (None,) * x.ndim if block is None else tuple(block)
    values, scale = in_blocks(
        "quantize", x, dtype, scale_shapes.read_block("quantize", lengths, x.shape)
    )
    return values, scale.reshape(()) if block is None else scale


def in_blocks(
    op: str, x: jax.Array, dtype: Any, block: scale_shapes.Block
) -> tuple[jax.Array, jax.Array]:
    dtype = scaling.eight_bit_type(op, "dtype", dtype)
    if jnp.iscomplexobj(x):
        raise TypeError(f"{op}: x has dtype {x.dtype}, but must be real")
    values, scale = scaling.quantize_blocks(x, dtype, tuple(length or 0 for length in block))
    if jnp.issubdtype(dtype, jnp.floating):
        values = _watched(op, values)
    return values, _watched(op, scale)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _watched(op: str, x: jax.Array) -> jax.Array:
    return x


@_watched.defjvp
def _watched_jvp(op: str, primals: Any, tangents: Any) -> Any:
    return primals[0], _tangent_p.bind(tangents[0], op=op)


def _warn(cotangent: jax.Array, _: Any, *, op: str) -> list[jax.Array]:
    warnings.warn(
        f"{op}: a gradient through it is rounded to 8 bits, and most of it becomes zero. To train, "
        "give the matmul plain floats and compute_dtype. For a frozen array, use lax.stop_gradient",
        stacklevel=2,
    )
    return [cotangent]


# The identity. JAX transposes it only if a cotangent arrives.
_tangent_p = Primitive("jaxcoll_quantized_tangent")
_tangent_p.def_impl(lambda x, op: x)
_tangent_p.def_abstract_eval(lambda x, op: x)
mlir.register_lowering(_tangent_p, lambda ctx, x, op: [x])
ad.deflinear2(_tangent_p, _warn)
batching.defvectorized(_tangent_p)
