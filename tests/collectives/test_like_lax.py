"""Seeded random uses of each collective, compared with lax."""

import math
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from support import assert_same_bits, make_mesh, on_each, small_integers

import jaxcoll

MESHES = [
    ((1,), "x"),
    ((2,), "x"),
    ((3,), "x"),
    ((4,), ("x",)),
    ((2, 2), "y"),
    ((2, 3), "x"),
    ((2, 2), ("y", "x")),
    ((2, 1, 2), ("x", "z")),
]
REAL = [np.float32, jnp.bfloat16, np.float16]
DTYPES = [*REAL, np.int8, np.uint16, np.int32, np.complex64, jnp.float8_e4m3fn, jnp.int4, bool]
OPS = ["all_gather", "psum_scatter", "psum", "pmean", "pmax", "pmin", "all_to_all", "ppermute"]


def twice(f):
    return lambda x: lax.scan(lambda _, row: (None, f(row)), None, jnp.stack([x, x]))[1]


def in_while(f):
    def looped(x):
        first = jax.tree.map(jnp.zeros_like, f(x))
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(x)), (0, first))[1]

    return looped


def pullback(f):
    def gradient(x):
        y, back = jax.vjp(f, x)
        return back(y)[0]

    return gradient


TRANSFORMS = {
    "plain": lambda f: f,
    "scan": twice,
    "while": in_while,
    "cond": lambda f: lambda x: lax.cond(True, f, lambda x: jnp.zeros_like(f(x)), x),
    "vmap": lambda f: lambda x: jax.vmap(f, in_axes=-1)(jnp.stack([x, jnp.zeros_like(x)], -1)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x + 1,))[1],
    "grad": pullback,
    "remat": lambda f: pullback(jax.checkpoint(lambda x: f(x * x))),
}
DIFFERENTIATING = ("jvp", "grad", "remat")


@st.composite
def arguments(draw, op, size, can_group):
    """A shape, and the arguments after the axis name."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 0]), min_size=1, max_size=3))
    options = {}
    if op != "ppermute" and can_group and size % 2 == 0 and draw(st.booleans()):
        order = draw(st.permutations(range(size)))
        size //= 2
        options["axis_index_groups"] = [order[:size], order[size:]]
    axis, other = (draw(st.integers(0, len(shape) - 1)) for _ in range(2))
    tiled = draw(st.booleans())
    if op in ("psum_scatter", "all_to_all"):
        shape[axis] = shape[axis] * size if tiled else size
    if op == "ppermute":
        pairs = list(enumerate(draw(st.permutations(range(size)))))
        options["perm"] = pairs[: draw(st.integers(1, size))]
    by_op = {
        "all_gather": {"axis": axis - draw(st.sampled_from([0, len(shape)])), "tiled": tiled},
        "psum_scatter": {"scatter_dimension": axis, "tiled": tiled},
        "all_to_all": {"split_axis": axis, "concat_axis": other, "tiled": tiled},
    }
    if op == "all_gather" and not options and draw(st.booleans()):
        options["to"] = "invarying"
    return shape, options | by_op.get(op, {})


def dtypes_for(op, transform):
    if transform in DIFFERENTIATING:
        return [np.float32]
    if op == "pmean":
        return [*REAL, np.int32]
    refused = {"pmax": [np.complex64], "pmin": [np.complex64], "psum_scatter": [bool]}
    return [dtype for dtype in DTYPES if dtype not in refused.get(op, [])]


@pytest.mark.parametrize("op", OPS)
@given(data=st.data())
def test_collective_agrees_with_lax(op, data):
    sizes, axis_name = data.draw(st.sampled_from(MESHES))
    mesh = make_mesh(*sizes, seed=data.draw(st.integers(0, 3)))
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    check_vma = data.draw(st.booleans())
    # lax has no typed reductions over index groups.
    can_group = not check_vma or op in ("all_gather", "psum_scatter", "all_to_all")
    size = math.prod(mesh.shape[name] for name in names)
    shape, options = data.draw(arguments(op, size, can_group))
    usable = [t for t in TRANSFORMS if op not in ("pmax", "pmin") or t not in DIFFERENTIATING]
    transform = data.draw(st.sampled_from(usable))
    needs_tiles = op == "all_to_all" or "to" in options
    if needs_tiles and not options["tiled"] and transform in ("grad", "remat"):
        transform = "jvp"  # lax's own transposes fail without them
    dtype = data.draw(st.sampled_from(dtypes_for(op, transform)))
    is_transposed = data.draw(st.booleans())
    jit = transform != "plain" or data.draw(st.integers(0, 4)) > 0
    # JAX cannot pass empty arrays into or out of a shard_map reliably, so they arise inside.
    padded = [max(size, 1) for size in shape]
    high = (
        2 if dtype not in (np.float32, np.int32, np.uint16) else 9 if transform == "remat" else 999
    )
    x = small_integers((mesh.size, *(padded[::-1] if is_transposed else padded)), dtype, high=high)

    def using(library):
        def collective(x):
            y = getattr(library, op)(x, axis_name, **options)
            types.append((y.shape, jax.typeof(y).mat))
            return y

        def per_device(x):
            x = (x.T if is_transposed else x)[tuple(map(slice, shape))]
            if library is lax and transform == "vmap":  # some of its batching rules are faulty
                y = lax.map(collective, jnp.stack([x, jnp.zeros_like(x)]))
            else:
                y = TRANSFORMS[transform](collective)(x)
            return y if y.size else jnp.zeros((), y.dtype)

        types = []
        return on_each(per_device, mesh, jit=jit or 0 in shape, check_vma=check_vma), types

    # XLA's CPU collectives lack these types, but the small values survive in wider ones.
    wide = {jnp.int4: np.int8, jnp.float8_e4m3fn: np.float32}.get(dtype, dtype)
    mapped, expected_types = using(lax)
    if 0 in shape:  # and some of them refuse empty arrays
        expected = np.zeros(mesh.size, jax.eval_shape(mapped, x.astype(wide)).dtype)
    else:
        expected = np.asarray(mapped(x.astype(wide)))
    expected = expected.astype(dtype) if wide is not dtype else expected
    for backend in "native", "lax":
        with mock.patch.dict(os.environ, JAXCOLL_BACKEND=backend):
            mapped, types = using(jaxcoll)
            result = mapped(x)
        if op == "pmean":
            np.testing.assert_allclose(np.asarray(result, float), expected.astype(float), rtol=1e-5)
            assert result.dtype == expected.dtype
        else:
            assert_same_bits(result, expected)
        assert types[0] == expected_types[0]


@pytest.mark.parametrize("op", OPS)
def test_vmap_over_the_named_axis(op):
    options = {
        "all_to_all": {"split_axis": 0, "concat_axis": 1},
        "ppermute": {"perm": [(0, 1), (1, 2), (2, 0)]},
    }.get(op, {})
    x = small_integers((2, 3, 3, 4), np.float32, high=99)

    def using(library):
        inner = jax.vmap(lambda x: getattr(library, op)(x, "i", **options), axis_name="i")
        # With varying axes tracked, lax itself cannot do this inside a shard_map.
        nested = on_each(lambda x: library.psum(inner(x), "x"), make_mesh(2), check_vma=False)
        return inner(x[0]), nested(x)

    jax.tree.map(assert_same_bits, using(jaxcoll), using(lax))


def test_one_sum_over_a_mesh_axis_and_a_vmap_axis():
    x = small_integers((2, 3, 4), np.float32, high=99)
    inner = jax.vmap(lambda x: jaxcoll.psum(x, ("i", "x")), axis_name="i")
    result = on_each(inner, make_mesh(2), check_vma=False)(x)
    np.testing.assert_array_equal(result, np.broadcast_to(x.sum((0, 1)), x.shape))


def test_untiled_transposes_undo_the_movement(backend):
    def there_and_back(x):
        moved = pullback(lambda x: jaxcoll.all_to_all(x, "x", 2, 0))(x)
        return moved, pullback(lambda x: jaxcoll.all_gather(x, "x", axis=1, to="invarying"))(x)

    x = small_integers((2, 3, 5, 2), np.float32, high=999)
    for result in on_each(there_and_back, make_mesh(2))(x):
        assert_same_bits(result, x)
