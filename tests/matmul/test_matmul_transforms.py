"""Gradients, forward mode and vmap of the fused ops, against JAX's on the plain expressions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P
from matmul_cases import cases
from support import assert_close, distinct, make_mesh, on_each, run

import jaxcoll


@given(cases(smooth=True), st.booleans())
def test_derivatives(case, check_vma):
    floats = {name: x for name, x in case.inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    mapped = on_each(case.fused, make_mesh(case.ranks), check_vma=check_vma)

    def derivatives(function):
        def of_floats(floats):
            return function(case.inputs | floats)

        y, pullback = jax.vjp(of_floats, floats)
        weights = jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape)
        return {"jvp": jax.jvp(of_floats, (floats,), (floats,))[1], **pullback(weights)[0]}

    actual = jax.jit(lambda: derivatives(mapped))()
    expected = jax.jit(lambda: derivatives(lambda xs: case.reference(jnp, np.float32, xs)))()
    for name, wanted in expected.items():
        assert actual[name].dtype == wanted.dtype
        assert_close(actual[name], wanted, max(2e-3, float(jnp.finfo(wanted.dtype).eps)))


@given(
    cases(smooth=True), st.sampled_from([["a"], ["a", "a_scale"], ["b"], ["a_scale", "bias", "a"]])
)
def test_vmap(case, names):
    names = [name for name in names if name in case.inputs]
    second = case.inputs | {name: case.inputs[name][..., ::-1] for name in names}
    batch = {name: np.stack([case.inputs[name], second[name]], -1) for name in names}
    axes = {name: -1 if name in names else None for name in case.inputs}
    result = run(jax.vmap(case.fused, (axes,)), make_mesh(case.ranks), case.inputs | batch)
    for i, inputs in enumerate([case.inputs, second]):
        expected = case.reference(np, float, inputs)
        np.testing.assert_allclose(result[:, i], expected, atol=1e-4 * case.magnitude())


def test_over_an_axis_of_vmap():
    a, b = distinct(2, 4, 3), distinct(2, 3, 5)
    result = jax.vmap(lambda a, b: jaxcoll.fused_matmul_reduce_scatter(a, b, "i"), axis_name="i")(
        a, b
    )
    np.testing.assert_array_equal(result.reshape(4, 5), (a @ b).sum(0))


def mlp(x, up, down, bias):
    hidden = jnp.tanh(jaxcoll.fused_all_gather_matmul(x, up, "x"))
    return jaxcoll.fused_matmul_reduce_scatter(hidden, down, "x", bias=bias)


def plain_mlp(x, up, down, bias):
    hidden = jnp.tanh(lax.all_gather(x, "x", tiled=True) @ up)
    return lax.psum_scatter(hidden @ down, "x", tiled=True) + bias


def gradient_of(layer, in_specs, check_vma=True):
    mapped = jax.shard_map(
        layer, mesh=make_mesh(2, 2), in_specs=in_specs, out_specs=P(("y", "x")), check_vma=check_vma
    )
    return jax.jit(jax.grad(lambda inputs: jnp.square(mapped(*inputs)).sum()))


INPUTS = [np.sin(distinct(*shape)) for shape in [(8, 6), (6, 4), (4, 6), (6,)]]
SHARDED = P(("y", "x")), P(None, "x"), P("x"), P()


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("in_specs", [SHARDED, (P("y"), P(), P(), P())])
def test_gradients_of_replicated_operands(backend, in_specs, check_vma):
    ours, theirs = (gradient_of(layer, in_specs, check_vma)(INPUTS) for layer in (mlp, plain_mlp))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected, 1e-5)


def test_second_derivatives():
    def curvature(layer):
        gradient = gradient_of(jax.checkpoint(layer), SHARDED)
        return jax.grad(lambda inputs: sum(jnp.square(g).sum() for g in gradient(inputs)))(INPUTS)

    for actual, expected in zip(curvature(mlp), curvature(plain_mlp), strict=True):
        assert_close(actual, expected, 1e-4)


def test_the_backward_pass_is_fused():
    text = gradient_of(mlp, SHARDED).lower(INPUTS).as_text()
    assert text.count('collective = "all_gather"') == 2
    assert text.count('collective = "reduce_scatter"') == 2
    assert "stablehlo.all_gather" not in text
    assert "stablehlo.reduce_scatter" not in text


@pytest.mark.parametrize("reduce_op", ["sum", "avg"])
@pytest.mark.parametrize("out_dtype", [jnp.bfloat16, np.float32])
def test_the_backward_pass_multiplies_in_the_type_of_the_result(reduce_op, out_dtype):
    def layer(a, b):
        return jaxcoll.fused_matmul_reduce_scatter(
            a, b, "x", reduce_op=reduce_op, out_dtype=out_dtype
        )

    a, b = (np.sin(distinct(3, *shape)).astype(jnp.bfloat16) for shape in [(6, 5), (5, 4)])
    weights = np.cos(distinct(3, 2, 4)).astype(out_dtype)
    mapped = on_each(layer, make_mesh(3))
    backward = jax.jit(lambda a, b, weights: jax.vjp(mapped, a, b)[1](weights))

    lines = backward.lower(a, b, weights).as_text().splitlines()
    products = [line for line in lines if "v2_matmul(" in line or "dot_general" in line]
    assert len(products) == 2
    for line in products:
        operand_types = line.rsplit(" : ", 1)[1].split("->")[0]
        assert ("x4xf32" not in operand_types) == (out_dtype == jnp.bfloat16)

    whole = weights.astype(float).reshape(6, 4) / (3 if reduce_op == "avg" else 1)
    expected = whole @ b.astype(float).swapaxes(1, 2), a.astype(float).swapaxes(1, 2) @ whole
    for actual, wanted in zip(backward(a, b, weights), expected, strict=True):
        assert_close(actual, wanted, 2**-8)


def test_dead_rows_do_not_reach_gradients(backend):
    a = np.where(np.arange(4)[:, None] < 3, distinct(2, 4, 2), np.nan).astype(jnp.float8_e4m3fn)
    a_scale = np.abs(a[..., :1].astype(np.float32))

    def program(*operands):
        return jaxcoll.fused_scaled_matmul_reduce_scatter(*operands, "x", num_rows=3)

    mapped = on_each(program, make_mesh(2))
    inputs = a, np.ones((2, 2, 3), a.dtype), a_scale, np.ones(2, np.float32) / 8
    gradients = jax.grad(lambda inputs: mapped(*inputs).astype(float).mean())(inputs)
    assert all(np.isfinite(np.asarray(gradient, float)).all() for gradient in gradients)
    assert not np.asarray(gradients[0], float)[:, 3].any()


def test_gradient_through_the_gathered_operand(backend):
    def program(a, b):
        y, gathered = jaxcoll.fused_all_gather_matmul(a, b, "x", return_gathered=True)
        return y.sum() + 10 * gathered.sum()

    mapped = on_each(program, make_mesh(2))
    gradient = jax.grad(lambda a: mapped(a, np.ones((2, 3, 2), np.float32)).sum())(
        distinct(2, 1, 3)
    )
    np.testing.assert_array_equal(gradient, np.full((2, 1, 3), 24))
