"""Which dots go to the GEMM, what it reads, and what it is fused with."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from programs.sharded_programs import table_of
from support import make_mesh, small_integers

from jaxcoll._src.hlo import graph
from jaxcoll._src.rewrite import gains

BF16, F32 = jnp.bfloat16, jnp.float32


def exact(x):
    return np.asarray(x).astype(np.float64)


def checked(function, reference, *arguments, **options):
    """The rows of the explanation. `reference` is in NumPy."""
    expected = reference(*map(exact, arguments))
    arrays = [jnp.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
    compiled = jax.jit(function, **options).lower(*arrays).compile()
    for ours, wanted in zip(*map(jax.tree.leaves, (compiled(*arrays), expected)), strict=True):
        np.testing.assert_array_equal(exact(ours), exact(wanted.astype(ours.dtype)))
    return compiled, [(op, operands, route) for op, operands, _, route, _ in table_of(compiled)]


@pytest.mark.parametrize("dtype", [BF16, jnp.float16, jnp.int8, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_a_narrow_weight_is_read_as_it_is_stored(dtype, enabled):
    x, w = small_integers((2, 256), F32), small_integers((512, 256), dtype)
    compiled, rows = checked(lambda x, w: x @ w.astype(F32).T, lambda x, w: x @ w.T, x, w)
    assert [route for _, _, route in rows] == ["jaxcoll"]
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes


def test_a_rounding_on_the_way_is_kept(every_dot):
    x, w = np.full((2, 64), 257, np.float32), small_integers((64, 64), F32)
    _, rows = checked(
        lambda x, w: jnp.dot(x.astype(BF16), w.astype(BF16), preferred_element_type=F32),
        lambda x, w: (x - 1) @ w,
        x,
        w,
    )
    assert rows == [("dot", "bf16[2,64] bf16[64,64]", "jaxcoll")]


@pytest.mark.parametrize("form", ["k,kn->n", "nk,k->n", "nk,kb->nb", "abk,kcd->abcd", "ka,nk->na"])
def test_forms(form, every_dot):
    sizes = {"k": 48, "n": 80, "a": 2, "b": 3, "c": 5, "d": 8}
    names = form.partition("->")[0].split(",")
    x, w = (small_integers([sizes[d] for d in name], BF16, seed=len(name)) for name in names)
    _, rows = checked(
        lambda x, w: jnp.einsum(form, x, w) + 1,
        lambda x, w: exact(np.einsum(form, x, w).astype(BF16)) + 1,
        x,
        w,
    )
    assert [route for _, _, route in rows] == ["jaxcoll"]


def test_loops_read_a_stack_of_weights_in_place(enabled):
    def layers(x, stack):
        layer = lambda x, w: ((x @ w) % 3, None)  # noqa: E731
        return lax.fori_loop(0, 2, lambda _, x: lax.scan(layer, x, stack, reverse=True)[0], x)

    def reference(x, stack):
        for w in [*stack[::-1]] * 2:
            x = exact((x @ w).astype(BF16)) % 3
        return x

    x, stack = small_integers((2, 256), BF16), small_integers((3, 256, 256), BF16)
    compiled, rows = checked(layers, reference, x, stack)
    assert rows == [("dot", "bf16[2,256] bf16[3,256,256]", "jaxcoll")]
    assert compiled.memory_analysis().temp_size_in_bytes < stack[0].nbytes


@pytest.mark.parametrize("is_wide", [False, True])
def test_an_index_out_of_range_is_clamped(is_wide, every_dot):
    x, stack = small_integers((2, 64), BF16), small_integers((3, 64, 64), BF16)
    with jax.enable_x64(is_wide):
        pick = jax.jit(lambda x, stack, i: x @ lax.dynamic_index_in_dim(stack, i, keepdims=False))
        assert table_of(pick.lower(x, stack, 0).compile())[0][1].endswith("[3,64,64]")
        for given, meant in (1, 1), (2 ** (32 if is_wide else 30), 2), (-9, 0):
            wanted = (exact(x) @ exact(stack[meant])).astype(BF16)
            np.testing.assert_array_equal(pick(x, stack, given), wanted)


def overwrite(x, w, use):
    """XLA's dots read a widened copy, so it lets `w` be overwritten before the second."""
    wide = w.astype(F32)
    changed = lax.dynamic_update_slice(w, (x @ wide)[:1].astype(w.dtype) % 2, (0, 0))
    return (x + use(changed)[0].astype(F32)) @ wide, changed


def overwrite_first(x, w):
    return overwrite(x, w, jnp.sort)  # which waits for the update


def overwrite_at_any_time(x, w):
    return overwrite(x, w, lambda w: w)  # which XLA computes again, inside a fusion


@pytest.mark.parametrize("step", [overwrite_first, overwrite_at_any_time])
@pytest.mark.parametrize("where", ["donated", "loop", "branch"])
def test_a_weight_is_not_read_after_it_is_overwritten(step, where, request):
    def program(x, w):
        if where == "loop":
            return lax.fori_loop(0, 2, lambda _, state: step(state[0] % 3, state[1]), (x, w))
        if where == "branch":
            return lax.cond(x[0, 0] >= 0, step, lambda *state: state, x, w)
        return step(x, w)

    x, w = small_integers((2, 64), F32), small_integers((64, 64), jnp.int8)
    expected = jax.tree.map(exact, jax.jit(program)(x, w))
    request.getfixturevalue("every_dot")
    _, rows = checked(program, lambda *_: expected, x, w, donate_argnums=1)
    assert [route for _, _, route in rows] == ["jaxcoll"] * 2


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_dot_is_fused_with_the_collective_beside_it(dim, dtype, every_dot):
    mesh, cut = make_mesh(2, seed=2), P(*[None] * dim, "x")

    def program(x, w):
        scatter = lambda x, w: lax.psum_scatter(x @ w, "x", scatter_dimension=dim, tiled=True)  # noqa: E731
        gather = lambda x, w: lax.all_gather(x, "x", axis=dim, tiled=True) @ w  # noqa: E731
        by_k, by_n = (P(None, None, "x"), P("x")), (cut, P(None, "x"))
        return (
            jax.shard_map(scatter, mesh=mesh, in_specs=by_k, out_specs=cut)(x, w),
            jax.shard_map(gather, mesh=mesh, in_specs=by_n, out_specs=by_k[0])(x, w),
            jax.shard_map(
                lambda x, w: lax.psum(-x @ w, "x"), mesh=mesh, in_specs=by_k, out_specs=P()
            )(x, w),
        )

    x, w = small_integers((4, 6, 32), dtype, high=3), small_integers((32, 64), dtype, high=3)
    _, rows = checked(program, lambda x, w: (x @ w, x @ w, -x @ w), x, w)
    fused = {op for op, _, _ in rows if "+" in op}
    # For an inner dimension XLA transposes the array between the two.
    assert fused >= {"dot + all-reduce", *["dot + reduce-scatter", "all-gather + dot"] * (dim == 0)}
    assert {route for _, _, route in rows} == {"jaxcoll"}


@pytest.mark.parametrize(
    ("shapes", "dtype", "reason"),
    [
        (((2, 4, 512), (2, 512, 512)), BF16, "it is batched"),
        (((4, 512), (512, 512)), jnp.int32, "the GEMM does not take its types"),
        (((512, 1024), (1024, 1024)), F32, "XLA is as fast with this many rows"),
        (((4, 8), (8, 8)), BF16, "it is too small to gain"),
    ],
)
def test_other_dots_stay(shapes, dtype, reason, enabled):
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    compiled = jax.jit(jnp.matmul).lower(*arguments).compile()
    assert [row[3:] for row in table_of(compiled)] == [["XLA", reason]]


def test_a_thin_f32_weight_is_taken_only_where_that_was_measured():
    flags = {"transpose_a": True, "transpose_b": False, "transpose_result": True}
    flags |= {"is_b_sliced": False, "is_b_invariant": False}
    problem = gains.Problem(4, 256, 8192, "f32", "f32", "f32", **flags, path="avx2")
    assert gains.judge(problem) == "it has few rows"
    for change in {"path": "x86"}, {"m": 1}, {"m": 5}, {"n": 64}, {"transpose_b": True}:
        with pytest.raises(graph.LeftAlone):
            gains.judge(replace(problem, **change))


def test_many_rows_of_bf16_need_a_cpu_that_multiplies_it():
    flags = dict.fromkeys(
        ["transpose_a", "transpose_b", "transpose_result", "is_b_invariant"], False
    )
    types = {"a_type": "bf16", "b_type": "bf16", "xla_type": "bf16"}
    problem = gains.Problem(512, 512, 512, **types, **flags, is_b_sliced=False, path="amx")
    assert "bf16" in gains.judge(problem)
    assert "bf16" in gains.judge(replace(problem, path="avx512bf16", xla_type="f32"))
    for other in replace(problem, path="avx512bf16"), replace(problem, path="avx2", xla_type="f32"):
        with pytest.raises(graph.LeftAlone, match="XLA is as fast"):
            gains.judge(other)
