"""The primitive under the four fused matmuls, and its rules."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxcoll._src.collectives import gather
from jaxcoll._src.core import lowering, tracing
from jaxcoll._src.core.groups import Group
from jaxcoll._src.matmul import plain, scaling
from jaxcoll._src.matmul.plain import Form, Operands

_F32 = np.dtype(np.float32)
_NATIVE_RESULTS = (_F32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2)


def fused(x: Operands, group: Group, form: Form) -> list[jax.Array]:
    if not group.on_mesh:
        plain.result_shapes(x, group, form)
        return plain.expression(x, group, form)
    leaves, tree = jax.tree.flatten(tracing.vary_together(x, group.axes))
    return fused_matmul_p.bind(*leaves, tree=tree, group=group, form=form)


def _results(x: Operands, group: Group, form: Form) -> list[lowering.Result]:
    shape, gathered = plain.result_shapes(x, group, form)
    results: list[lowering.Result] = [(shape, form.out_dtype), (gathered, x.a.dtype)]
    return results[: 1 + form.return_gathered]


def _abstract(*leaves: ShapedArray, tree: Any, group: Group, form: Form) -> list[ShapedArray]:
    x = tree.unflatten(leaves)
    return [tracing.derive(x.a, *result) for result in _results(x, group, form)]


def _native(
    call: lowering.NativeCall, *leaves: jax.Array, tree: Any, group: Group, form: Form
) -> list[jax.Array]:
    x = tree.unflatten(leaves)
    params = [x.a_scale is not None, *form.a_blocks, x.b_scale is not None, *form.b_blocks]
    params += [form.transpose_b, x.bias is not None, x.result_scale is not None, form.dimension]
    params += [form.return_gathered] if form.gathers else [form.average, x.num_rows is not None]
    dtype = form.out_dtype if form.out_dtype in _NATIVE_RESULTS else _F32
    target = "all_gather_matmul" if form.gathers else "matmul_reduce_scatter"
    results = _results(x, group, replace(form, out_dtype=dtype))
    y, *gathered = call(target, leaves, results, params, detail=f"dimension={form.dimension}")
    return [y if dtype == form.out_dtype else plain.cast(y, form.out_dtype), *gathered]


def _fallback(*leaves: jax.Array, tree: Any, group: Group, form: Form) -> list[jax.Array]:
    return plain.expression(tree.unflatten(leaves), group, form)


def _total(terms: list[jax.Array]) -> Any:
    return sum(terms[1:], terms[0]) if terms else None


def _operand_tangent(
    values: jax.Array, scale: Any, d_values: Any, d_scale: Any, blocks: scaling.Blocks, rows: Any
) -> Any:
    """That of `values * scale`, or None. What lies past `rows` may be NaN, and must not count."""
    if scale is None:
        return d_values

    def everywhere(factor: jax.Array) -> jax.Array:
        return jnp.broadcast_to(scaling.spread(factor, values.shape, blocks), values.shape)

    terms = []
    if d_values is not None:
        terms.append(d_values.astype(_F32) * plain.keep_live(everywhere(scale), rows))
    if d_scale is not None:
        terms.append(plain.keep_live(values.astype(_F32), rows) * everywhere(d_scale))
    return _total(terms)


def _result_tangent(x: Operands, d: Operands, group: Group, form: Form, shape: Any) -> Any:
    wide = replace(form, out_dtype=_F32, return_gathered=False, ends_in_bf16=False)
    ends_in_bf16 = form.ends_in_bf16 or form.out_dtype == jnp.bfloat16
    term = replace(wide, ends_in_bf16=ends_in_bf16 and x.result_scale is None)
    bare = x._replace(bias=None, result_scale=None)
    d_a = _operand_tangent(x.a, x.a_scale, d.a, d.a_scale, form.a_blocks, x.num_rows)
    d_b = _operand_tangent(x.b, x.b_scale, d.b, d.b_scale, form.b_blocks, None)
    terms = []
    # The other operand stays quantized, so the backward pass reads it in 8 bits too.
    if d_a is not None:
        terms += fused(bare._replace(a=d_a, a_scale=None), group, replace(term, a_blocks=()))
    if d_b is not None:
        terms += fused(bare._replace(b=d_b, b_scale=None), group, replace(term, b_blocks=()))
    if d.bias is not None:
        bias = jnp.broadcast_to(plain.own_columns(d.bias, shape[-1], group), shape)
        terms.append(plain.keep_live_results(bias, x, group, form))
    if terms and x.result_scale is not None:
        terms = [_total(terms) * x.result_scale]
    if d.result_scale is not None:
        terms.append(fused(x._replace(result_scale=None), group, wide)[0] * d.result_scale)
    return _total(terms)


def _jvp(primals: Any, tangents: Any, *, tree: Any, group: Group, form: Form) -> Any:
    results = fused_matmul_p.bind(*primals, tree=tree, group=group, form=form)
    x = tree.unflatten(primals)
    is_zero = [isinstance(t, ad.Zero) or t.dtype == jax.dtypes.float0 for t in tangents]
    d = tree.unflatten([None if zero else t for t, zero in zip(tangents, is_zero, strict=True)])
    changes: list[Any] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if jnp.issubdtype(form.out_dtype, jnp.inexact):
        change = _result_tangent(x, d, group, form, results[0].shape)
        changes[0] = changes[0] if change is None else change.astype(form.out_dtype)
    if form.return_gathered and d.a is not None:
        changes[1] = gather.gather(d.a, group, form.dimension)
    return results, changes


def _transpose(cotangents: Any, *leaves: Any, tree: Any, group: Group, form: Form) -> list[Any]:
    """For the bare products of `_result_tangent`, each linear in one unscaled operand."""
    x = tree.unflatten(leaves)
    linear = [i for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    is_a = ad.is_undefined_primal(x.a) and x.a_scale is None
    is_b = ad.is_undefined_primal(x.b) and x.b_scale is None
    if len(linear) != 1 or not (is_a or is_b) or x.bias is not None or form.return_gathered:
        raise TypeError(f"{group.op} can be transposed only as a bare product. Use jax.vjp")
    cotangent = ad.instantiate_zeros(cotangents[0])
    fits_bf16 = form.ends_in_bf16 or cotangent.dtype == jnp.bfloat16
    cotangent = cotangent.astype(jnp.bfloat16 if fits_bf16 else _F32)
    # Factors wait for the product, since they would widen the cotangent.
    if form.average:
        factor = jnp.float32(1 / group.size)
        x = x._replace(result_scale=factor if x.result_scale is None else factor * x.result_scale)
    rule = _cotangent_of_a if is_a else _cotangent_of_b
    result = rule(cotangent, x, group.named(f"the gradient of {group.op}"), form)
    return [result if i in linear else None for i in range(len(leaves))]


def _cotangent_of_a(cotangent: jax.Array, x: Operands, group: Group, form: Form) -> jax.Array:
    """The other fused op, with the weight transposed."""
    other = Form(
        gathers=not form.gathers,
        dimension=form.dimension,
        transpose_b=not form.transpose_b,
        out_dtype=x.a.aval.dtype,
        b_blocks=form.b_blocks,
    )
    operands = Operands(cotangent, None, x.b, x.b_scale, result_scale=x.result_scale)
    (result,) = fused(operands, group, other)
    return plain.keep_live(result, x.num_rows)


def _cotangent_of_b(cotangent: jax.Array, x: Operands, group: Group, form: Form) -> jax.Array:
    a = plain.keep_live(plain.dequantize(x.a, x.a_scale, form.a_blocks), x.num_rows)
    if form.gathers:
        a = gather.gather(a, group, form.dimension)
    else:
        cotangent = gather.gather(cotangent, group, form.dimension)
    left, right = (cotangent, a) if form.transpose_b else (a, cotangent)
    rows = range(a.ndim - 1)
    result = plain.dot(left, right, rows, rows)
    return (result if x.result_scale is None else result * x.result_scale).astype(x.b.aval.dtype)


def _batch(leaves: Any, dims: Any, *, tree: Any, group: Group, form: Form) -> Any:
    x, axes = tree.unflatten(leaves), tree.unflatten(dims)
    if axes.a is None or jax.tree.leaves(axes._replace(a=None, a_scale=None)):
        return lowering.batch_in_sequence(
            fused_matmul_p, leaves, dims, tree=tree, group=group, form=form
        )
    # One weight for the whole batch, which becomes a dimension of `a`. num_rows keeps the first.
    at = int(x.num_rows is not None)
    x = x._replace(a=jnp.moveaxis(x.a, axes.a, at))
    form = replace(form, dimension=form.dimension + (form.dimension >= at))
    if x.a_scale is not None:
        if axes.a_scale is None:
            x = x._replace(a_scale=jnp.expand_dims(x.a_scale, at))
        else:
            x = x._replace(a_scale=jnp.moveaxis(x.a_scale, axes.a_scale, at))
        form = replace(form, a_blocks=(*form.a_blocks[:at], 0, *form.a_blocks[at:]))
    results = fused(x, group, form)
    return results, [at] * len(results)


fused_matmul_p = Primitive("jaxcoll_fused_matmul")
fused_matmul_p.multiple_results = True
fused_matmul_p.def_abstract_eval(_abstract)
lowering.register(fused_matmul_p, _native, _fallback)
ad.primitive_jvps[fused_matmul_p] = _jvp
ad.primitive_transposes[fused_matmul_p] = _transpose
batching.primitive_batchers[fused_matmul_p] = _batch
