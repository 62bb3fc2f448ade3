"""`fused_matmul_all_reduce`, and what the fused ops share with it: quantized operands,
`compute_dtype` and `partial_dtype`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from references import BF16, E4M3, normal, rounded
from support import assert_close, assert_same_bits, fails_at_run_time, make_mesh, on_each, run

import jaxcoll
from jaxcoll import Quantized
from jaxcoll import fused_matmul_all_reduce as all_reduce

F32 = np.float32


@pytest.mark.parametrize(("ranks", "rows"), [(1, 2), (2, 1), (3, 150)])
@pytest.mark.parametrize("check_vma", [True, False])
def test_every_rank_gets_the_sum(backend, ranks, rows, check_vma):
    a, b, bias = normal(ranks, rows, 9), normal(ranks, 9, 301, seed=1), normal(ranks, 301, seed=2)

    def program(a, b, own):
        return (
            all_reduce(a, b, "x", out_dtype=BF16),
            all_reduce(a, b, "x", reduce_op="avg", bias=bias[0], num_rows=rows - 1),
            all_reduce(a, b, "x", bias=own),
        )

    plain, average, biased = run(program, make_mesh(ranks, seed=1), a, b, bias, check_vma=check_vma)
    total, live = (a.astype(float) @ b).sum(0), np.arange(rows)[:, None] < rows - 1
    for rank in range(ranks):
        assert_same_bits(plain[rank], plain[0])
        assert_close(plain[rank], total, 2**-8)
        assert_close(average[rank], (total / ranks + bias[0]) * live, 1e-6)
        assert_close(biased[rank], total + bias[rank], 1e-6)


def test_row_counts_must_agree(backend):
    mapped = on_each(lambda a, rows: all_reduce(a, a, "x", num_rows=rows), make_mesh(2))
    with fails_at_run_time("must be equal on all"):
        mapped(normal(2, 3, 3), np.array([1, 2])).block_until_ready()


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("rows", [None, 2])
def test_it_is_typed_and_differentiated_like_a_psum(check_vma, rows):
    def ours(a, b, bias):
        return all_reduce(a, b, "x", bias=bias, reduce_op="avg", num_rows=rows)

    def theirs(a, b, bias):
        return (lax.pmean(a @ b, "x") + bias) * (np.arange(3)[:, None] < (rows or 3))

    def derivatives(layer, inputs):
        specs = {"in_specs": (P("y", "x"), P("x"), P()), "out_specs": P("y")}
        mapped = jax.shard_map(layer, mesh=make_mesh(2, 2), **specs, check_vma=check_vma)
        batched = jax.vmap(mapped, (0, None, None))(jnp.stack([inputs[0]] * 2), *inputs[1:])
        gradients = jax.grad(lambda xs: jnp.sin(mapped(*xs)).sum())(inputs)
        return batched, jax.jvp(mapped, inputs, inputs)[1], *gradients

    inputs = normal(6, 8), normal(8, 5, seed=1), normal(5, seed=2)
    results = (jax.jit(partial(derivatives, layer))(inputs) for layer in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("rows", [2, 300])
def test_partial_sums_in_bf16(backend, rows):
    a, b = (np.rint(normal(2, *shape) * 30) for shape in [(rows, 9), (9, 301)])

    def program(a, b):
        options = {"partial_dtype": BF16, "bias": np.arange(301.0)}
        scattered = jaxcoll.fused_matmul_reduce_scatter(a, b, "x", **options)
        return scattered, all_reduce(a, b, "x", **options)

    scattered, whole = run(program, make_mesh(2), a, b)
    total = (a @ b).astype(BF16).astype(F32).sum(0)
    expected = (total if backend == "native" else total.astype(BF16).astype(F32)) + np.arange(301.0)
    assert not np.array_equal(total, (a @ b).sum(0))
    for result in scattered.reshape(rows, -1), *whole:
        np.testing.assert_array_equal(result, expected)


def test_partial_sums_have_one_of_two_types():
    with pytest.raises(TypeError, match="partial_dtype=float16 must be float32 or bfloat16"):
        all_reduce(normal(2, 2), normal(2, 2), (), partial_dtype=np.float16)


@pytest.mark.parametrize("dtype", [E4M3, np.int8])
def test_compute_dtype_on_each_rank(backend, dtype):
    a, b = normal(2, 4, 40, dtype=BF16), normal(2, 40, 6, seed=1)

    def program(a, b):
        gather = partial(jaxcoll.fused_all_gather_matmul, axis_name="x", compute_dtype=dtype)
        return (
            all_reduce(a, b, "x", compute_dtype=dtype),
            jaxcoll.fused_matmul_reduce_scatter(a, b, "x", compute_dtype=dtype),
            gather(a, jnp.concatenate([b, b]), gather_dimension=1),
            *gather(a, b, return_gathered=True),
        )

    whole, scattered, along_k, along_rows, gathered = run(program, make_mesh(2), a, b)
    a8, b8 = rounded(a, dtype, 2), rounded(b, dtype, 1)
    assert_close(whole[1], (a8 @ b8).sum(0), 1e-5)
    assert_close(scattered.reshape(4, 6), (a8 @ b8).sum(0), 1e-5)
    assert_close(along_k, a8.sum(0) @ b8, 1e-5)
    assert_close(along_rows, a8.reshape(8, 40) @ b8, 1e-5)
    assert_same_bits(gathered[1], a.reshape(8, 40))


@pytest.mark.parametrize(("block", "dimension"), [(None, 0), ((1, 16), 0), ((3, 16), 1)])
def test_a_gathered_operand_keeps_its_scales(backend, block, dimension):
    a, b = normal(2, 4, 40), normal(2, 40 * (1 + dimension), 6, dtype=BF16)

    def program(a, b):
        a = Quantized.of(a, block=block)
        y, whole = jaxcoll.fused_all_gather_matmul(
            a, b, "x", gather_dimension=dimension, return_gathered=True, out_dtype=F32
        )
        return y, whole.dequantize(), a.dequantize()

    y, whole, own = run(program, make_mesh(2), a, b)
    assert_same_bits(whole[1], np.concatenate(own, dimension))
    assert_close(y, whole.astype(float) @ b.astype(float), 1e-5)


def test_one_row_cannot_be_scattered():
    program = partial(jaxcoll.fused_matmul_reduce_scatter, axis_name="x")
    with pytest.raises(ValueError, match=r"fused_matmul_all_reduce.*scatter_dimension=-1"):
        run(program, make_mesh(2), normal(2, 1, 4), normal(2, 4, 4))


@pytest.mark.parametrize(
    "op",
    [
        all_reduce,
        jaxcoll.fused_matmul_reduce_scatter,
        jaxcoll.fused_all_gather_matmul,
        partial(jaxcoll.fused_scaled_matmul_reduce_scatter, a_scale=1.0, b_scale=1.0),
        partial(jaxcoll.fused_all_gather_scaled_matmul, a_scale=1.0, b_scale=1.0),
    ],
)
def test_no_axes_are_a_group_of_one(op):
    a, b = normal(2, 3, 4, dtype=E4M3), normal(2, 4, 5, dtype=E4M3)
    multiply = partial(op, axis_name=(), out_dtype=F32)
    assert "jaxcoll_v2_matmul" in jax.jit(multiply).lower(a[0], b[0]).as_text()
    assert_close(run(multiply, make_mesh(2), a, b), a.astype(F32) @ b.astype(F32), 1e-6)
