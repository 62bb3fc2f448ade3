"""The four fused matmuls, and the checks of their arguments.

`a` is `(..., K)`. `b` is `(K, N)`, or `(N, K)` with `transpose_b`. Everything is computed in f32
and rounded once, to `out_dtype`; 8-bit floats saturate.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcoll._src.core import groups, tracing
from jaxcoll._src.core.groups import AxisName, Group
from jaxcoll._src.matmul import rules, scaling
from jaxcoll._src.matmul.plain import Form, Operands

_UNSCALED = tuple(np.dtype(t) for t in (jnp.float32, jnp.bfloat16, jnp.float16))


def fused_scaled_matmul_reduce_scatter(
    a: Any,
    b: Any,
    a_scale: Any,
    b_scale: Any,
    axis_name: AxisName,
    *,
    scatter_dimension: int = 0,
    reduce_op: str = "sum",
    bias: Any = None,
    result_scale: Any = None,
    out_dtype: Any = jnp.bfloat16,
    transpose_b: bool = False,
    block_size: int | None = None,
    num_rows: Any = None,
) -> jax.Array:
    """Multiplies fp8 or int8 operands, sums over the ranks and gives each its slice:

        y = lax.psum_scatter((a * a_scale) @ (b * b_scale), axis_name, tiled=True)
        y = ((y + bias) * result_scale).astype(out_dtype)

    On two ranks, `ones((4, 3))` times `full((3, 6), 2)` gives each `full((2, 6), 12)`.

    Args:
        a_scale, b_scale: scalars, or arrays with their operand's number of dimensions that cut it
            into equal blocks: `(M, 1)` scales rows, `(1, N)` columns.
        reduce_op: "sum", or "avg" to divide by the group size.
        bias: of shape `(N,)`, added once.
        block_size: the length of the blocks, where the last one is shorter.
        num_rows: a traced count, equal on all ranks. Entries of `a`'s first dimension from there on
            are not read, and give zeros.
    """
    group = groups.resolve("fused_scaled_matmul_reduce_scatter", axis_name)
    x = _operands(group, a, b, scaling.QUANTIZED, bias, result_scale, transpose_b)
    form = _form(group, x, False, scatter_dimension, transpose_b, out_dtype)
    x, form = _with_scales(group, x, form, a_scale, b_scale, block_size)
    return _reduce_scatter(group, x, form, reduce_op, num_rows)


def fused_matmul_reduce_scatter(
    a: Any,
    b: Any,
    axis_name: AxisName,
    *,
    scatter_dimension: int = 0,
    reduce_op: str = "sum",
    bias: Any = None,
    out_dtype: Any = None,
    transpose_b: bool = False,
    num_rows: Any = None,
) -> jax.Array:
    """`fused_scaled_matmul_reduce_scatter` for f32, bf16 and f16 operands, which have no scales.

    `out_dtype=None` means the operands' promoted type.
    """
    group = groups.resolve("fused_matmul_reduce_scatter", axis_name)
    x = _operands(group, a, b, _UNSCALED, bias, None, transpose_b)
    form = _form(group, x, False, scatter_dimension, transpose_b, out_dtype)
    return _reduce_scatter(group, x, form, reduce_op, num_rows)


def fused_all_gather_scaled_matmul(
    a: Any,
    b: Any,
    a_scale: Any,
    b_scale: Any,
    axis_name: AxisName,
    *,
    gather_dimension: int = 0,
    bias: Any = None,
    result_scale: Any = None,
    out_dtype: Any = jnp.bfloat16,
    transpose_b: bool = False,
    block_size: int | None = None,
    return_gathered: bool = False,
) -> Any:
    """Gathers the fp8 or int8 `a` from all ranks and multiplies it with this rank's `b`:

        y = lax.all_gather(a * a_scale, axis_name, tiled=True) @ (b * b_scale)
        y = ((y + bias) * result_scale).astype(out_dtype)

    Each shard keeps its own rank's scale and travels in 8 bits. `return_gathered` gives
    `(y, gathered a)`, the latter without its scales. The other arguments are as for
    `fused_scaled_matmul_reduce_scatter`.
    """
    group = groups.resolve("fused_all_gather_scaled_matmul", axis_name)
    x = _operands(group, a, b, scaling.QUANTIZED, bias, result_scale, transpose_b)
    form = _form(group, x, True, gather_dimension, transpose_b, out_dtype)
    x, form = _with_scales(group, x, form, a_scale, b_scale, block_size)
    return _all_gather(group, x, form, return_gathered)


def fused_all_gather_matmul(
    a: Any,
    b: Any,
    axis_name: AxisName,
    *,
    gather_dimension: int = 0,
    bias: Any = None,
    out_dtype: Any = None,
    transpose_b: bool = False,
    return_gathered: bool = False,
) -> Any:
    """`fused_all_gather_scaled_matmul` for f32, bf16 and f16 operands, which have no scales.

    `out_dtype=None` means the operands' promoted type.
    """
    group = groups.resolve("fused_all_gather_matmul", axis_name)
    x = _operands(group, a, b, _UNSCALED, bias, None, transpose_b)
    form = _form(group, x, True, gather_dimension, transpose_b, out_dtype)
    return _all_gather(group, x, form, return_gathered)


def _operands(
    group: Group, a: Any, b: Any, dtypes: Any, bias: Any, result_scale: Any, transpose_b: bool
) -> Operands:
    op = group.op
    a, b = jnp.asarray(a), jnp.asarray(b)
    for name, operand in ("a", a), ("b", b):
        if operand.dtype not in dtypes:
            remedy = "jaxcoll.quantize makes those" if dtypes != _UNSCALED else "Convert it"
            raise TypeError(
                f"{op}: {name} has dtype {operand.dtype}, but must be one of "
                f"{', '.join(map(str, dtypes))}. {remedy}, or use the op "
                f"{'without' if dtypes != _UNSCALED else 'with'} scales"
            )
    if a.ndim < 2 or b.ndim != 2:
        raise ValueError(
            f"{op}: a has shape {a.shape} and b {b.shape}, but a needs two or more dimensions "
            "and b two"
        )
    if bias is not None:
        bias = _as_f32(op, "bias", bias)
        wanted = (b.shape[0 if transpose_b else 1],)
        if bias.shape != wanted:
            raise ValueError(f"{op}: bias has shape {bias.shape}, but must be (N,), here {wanted}")
    if result_scale is not None:
        result_scale = _as_f32(op, "result_scale", result_scale)
        if result_scale.size != 1:
            raise ValueError(f"{op}: result_scale has shape {result_scale.shape}, not a scalar's")
        result_scale = result_scale.reshape(())
    return Operands(a, None, b, None, bias, result_scale)


def _as_f32(op: str, name: str, x: Any) -> jax.Array:
    if jnp.iscomplexobj(x):
        raise TypeError(f"{op}: {name} is complex, but must be real")
    return jnp.asarray(x).astype(jnp.float32)


def _form(
    group: Group, x: Operands, gathers: bool, dimension: int, transpose_b: bool, out_dtype: Any
) -> Form:
    if out_dtype is None:
        out_dtype = jnp.result_type(x.a, x.b) if x.a.dtype in _UNSCALED else jnp.bfloat16
    out_dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    if not any(jnp.issubdtype(out_dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{group.op}: out_dtype={out_dtype} must be a float or an integer type")
    name = "gather_dimension" if gathers else "scatter_dimension"
    dimension = tracing.canonical_axis(group.op, name, dimension, x.a.ndim)
    return Form(gathers, dimension, bool(transpose_b), out_dtype)


def _with_scales(
    group: Group, x: Operands, form: Form, a_scale: Any, b_scale: Any, block_size: int | None
) -> tuple[Operands, Form]:
    if block_size is not None:
        block_size = tracing.static_int(group.op, "block_size", block_size, minimum=1)
    a_scale, a_blocks = scaling.normalize(group.op, "a", a_scale, x.a.shape, block_size)
    b_scale, b_blocks = scaling.normalize(group.op, "b", b_scale, x.b.shape, block_size)
    x = x._replace(a_scale=a_scale, b_scale=b_scale)
    return x, replace(form, a_blocks=a_blocks, b_blocks=b_blocks)


def _reduce_scatter(
    group: Group, x: Operands, form: Form, reduce_op: str, num_rows: Any
) -> jax.Array:
    if reduce_op not in ("sum", "avg"):
        raise ValueError(f"{group.op}: reduce_op={reduce_op!r} must be 'sum' or 'avg'")
    if num_rows is not None:
        x = x._replace(num_rows=tracing.as_index(group.op, "num_rows", num_rows, x.a.shape[0] + 1))
    return rules.fused(x, group, replace(form, average=reduce_op == "avg"))[0]


def _all_gather(group: Group, x: Operands, form: Form, return_gathered: bool) -> Any:
    results = rules.fused(x, group, replace(form, return_gathered=bool(return_gathered)))
    return tuple(results) if return_gathered else results[0]
