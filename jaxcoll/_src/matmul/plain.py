"""What the fused matmuls mean: their operands, and the plain expressions that they equal."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcoll._src.collectives import gather
from jaxcoll._src.core import checks, storage, tracing
from jaxcoll._src.core.groups import Group
from jaxcoll._src.matmul import scaling


class Operands(NamedTuple):
    """In the order that the handlers read them. All but `a` and `b` may be None."""

    a: Any
    a_scale: Any
    b: Any
    b_scale: Any
    bias: Any = None
    result_scale: Any = None
    num_rows: Any = None


@dataclass(frozen=True)
class Form:
    gathers: bool  # all-gather + matmul; otherwise matmul + reduce-scatter
    dimension: int  # to gather or scatter
    transpose_b: bool
    out_dtype: np.dtype
    a_blocks: scaling.Blocks = ()
    b_blocks: scaling.Blocks = ()
    average: bool = False
    return_gathered: bool = False
    # The result is a tangent that ends up rounded to bf16, so its cotangent fits that type.
    ends_in_bf16: bool = False


def result_shapes(x: Operands, group: Group, form: Form) -> tuple[tuple[tracing.Dim, ...], ...]:
    """Those of the result, and of the `a` that is multiplied."""
    a, axis = x.a.shape, form.dimension
    if form.gathers:
        a = tracing.resized(a, axis, a[axis] * group.size)
    k, n = x.b.shape[::-1] if form.transpose_b else x.b.shape
    what = f"K, the last dimension of {'the gathered ' if form.gathers else ''}a {a},"
    other = f"that of b {x.b.shape} with transpose_b={form.transpose_b}"
    tracing.require_equal(group.op, what, a[-1], other, k)
    product = (*a[:-1], n)
    if form.gathers:
        return product, a
    what = f"scatter_dimension {axis} of the product {product}"
    return tracing.resized(
        product, axis, tracing.divide(group.op, what, product[axis], group.size)
    ), a


def keep_live(x: jax.Array, num_rows: Any, first_row: Any = 0) -> jax.Array:
    """Zeroes the entries of the first dimension from `num_rows` on."""
    if num_rows is None:
        return x
    rows = lax.broadcasted_iota(jnp.int32, (x.shape[0], *[1] * (x.ndim - 1)), 0) + first_row
    return jnp.where(rows < num_rows, x, jnp.zeros_like(x))


def keep_live_results(y: jax.Array, x: Operands, group: Group, form: Form) -> jax.Array:
    if x.num_rows is None or form.dimension != 0:
        return keep_live(y, x.num_rows)
    return keep_live(y, x.num_rows, group.rank() * y.shape[0])


def own_columns(bias: jax.Array, columns: tracing.Dim, group: Group) -> jax.Array:
    if bias.shape[0] == columns:
        return bias
    return lax.dynamic_slice_in_dim(bias, group.rank() * columns, columns)


def dequantize(values: jax.Array, scale: Any, blocks: scaling.Blocks) -> jax.Array:
    if scale is None:
        return values
    return values.astype(jnp.float32) * scaling.spread(scale, values.shape, blocks)


def dot(a: jax.Array, b: jax.Array, a_axes: Any, b_axes: Any) -> jax.Array:
    if a.dtype != b.dtype:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    dimensions = ((tuple(a_axes), tuple(b_axes)), ((), ()))
    return lax.dot_general(a, b, dimensions, lax.Precision.HIGHEST, jnp.float32)


def cast(y: jax.Array, dtype: np.dtype) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.floating) and storage.bits(dtype) <= 8:
        top = float(jnp.finfo(dtype).max)
        y = jnp.clip(y, -top, top)
    return y.astype(dtype)


def _product(x: Operands, form: Form) -> jax.Array:
    k_of_b = int(form.transpose_b)
    scales = (x.a_scale, x.b_scale)
    if any(s is None for s in scales) or (x.a_scale.shape[-1], x.b_scale.shape[k_of_b]) != (1, 1):
        a = dequantize(x.a, x.a_scale, form.a_blocks)
        return dot(a, dequantize(x.b, x.b_scale, form.b_blocks), [a.ndim - 1], [k_of_b])
    # The scales can wait, and bf16 holds every 8-bit value: much faster on accelerators.
    y = dot(x.a.astype(jnp.bfloat16), x.b.astype(jnp.bfloat16), [x.a.ndim - 1], [k_of_b])
    b_scale = scaling.spread(x.b_scale, x.b.shape, form.b_blocks).reshape(-1)
    return y * scaling.spread(x.a_scale, x.a.shape, form.a_blocks) * b_scale


def _gathered(x: Operands, group: Group, form: Form) -> Operands:
    axis, scale = form.dimension, x.a_scale
    if scale is not None:
        scale = scaling.spread(scale, x.a.shape, form.a_blocks)
        scale = jnp.broadcast_to(scale, tracing.resized(scale.shape, axis, x.a.shape[axis]))
        scale = gather.gather(scale, group, axis)
    return x._replace(a=gather.gather(x.a, group, axis), a_scale=scale)


def _checked_rows(x: Operands, group: Group) -> jax.Array:
    counts = gather.gather(x.num_rows[None], group, 0)
    message = "num_rows={} is out of range: a has {} rows"
    zero = checks.check(
        group, (counts < 0) | (counts > x.a.shape[0]), message, counts, x.a.shape[0]
    )
    message = "num_rows is {} on rank 0 but {} on rank {}; it must be equal on all ranks"
    zero += checks.check(
        group, counts != counts[0], message, counts[0], counts, jnp.arange(group.size)
    )
    return x.num_rows + zero


def expression(x: Operands, group: Group, form: Form) -> list[jax.Array]:
    if x.num_rows is not None:
        x = x._replace(num_rows=_checked_rows(x, group))
    if form.gathers:
        x = _gathered(x, group, form)
    y = _product(x, form)
    if not form.gathers:
        y = lax.psum_scatter(y, group.axes, scatter_dimension=form.dimension, tiled=True)
    if form.average:
        y /= group.size
    if x.bias is not None:
        y += own_columns(x.bias, y.shape[-1], group)
    if x.result_scale is not None:
        y *= x.result_scale
    y = cast(keep_live_results(y, x, group, form), form.out_dtype)
    return [y, x.a] if form.return_gathered else [y]
