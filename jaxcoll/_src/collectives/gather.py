"""all_gather and psum_scatter, each the other's transpose."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxcoll._src.collectives import reduce
from jaxcoll._src.core import groups, lowering, storage, tracing
from jaxcoll._src.core.groups import AxisName, Group, IndexGroups


def all_gather(
    x: Any,
    axis_name: AxisName,
    *,
    axis_index_groups: IndexGroups = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Any:
    """Gives every rank all ranks' `x`, like `lax.all_gather`.

    If four ranks hold `[0]`, `[1]`, `[2]` and `[3]`, each gets `[[0], [1], [2], [3]]`, or
    `[0, 1, 2, 3]` with `tiled`. The result is contiguous whatever the layout of `x`.
    """
    group = groups.resolve("all_gather", axis_name, axis_index_groups)
    is_plain = to == "varying" or (to == "invarying" and axis_index_groups is None)
    if not group.on_mesh or not is_plain or tracing.is_deferred_sum(x):
        return lax.all_gather(
            x, group.axes, axis_index_groups=axis_index_groups, axis=axis, tiled=tiled, to=to
        )

    def gather_leaf(leaf: Any) -> jax.Array:
        dim = tracing.canonical_axis(group.op, "axis", axis, jnp.ndim(leaf) + (not tiled))

        def move(array: jax.Array) -> jax.Array:
            array = array if tiled else lax.expand_dims(array, [dim])
            return gather(array, group, dim, invariant=to == "invarying")

        return tracing.map_arrays(move, leaf)

    return jax.tree.map(gather_leaf, x)


def gather(x: jax.Array, group: Group, axis: int, invariant: bool = False) -> jax.Array:
    """Tiled, and over any axis, so that other ops can build on it."""
    if not group.on_mesh:
        return _lax_gather(x, group, axis)
    return all_gather_p.bind(
        tracing.vary(x, group.axes), group=group, axis=axis, invariant=invariant
    )


def _lax_gather(x: jax.Array, group: Group, axis: int) -> jax.Array:
    return lax.all_gather(
        x, group.axes, axis_index_groups=group.index_groups, axis=axis, tiled=True
    )


def _all_gather_abstract(x: ShapedArray, *, group: Group, axis: int, invariant: bool) -> Any:
    result = x.update(shape=tracing.resized(x.shape, axis, x.shape[axis] * group.size))
    return tracing.invariant_over(result, group.axes) if invariant else result


def _all_gather_native(
    call: lowering.NativeCall, x: jax.Array, *, group: Group, axis: int, invariant: bool
) -> jax.Array:
    shape = tracing.resized(x.shape, axis, x.shape[axis] * group.size)
    return call("exchange", [x], [(shape, x.dtype)], [-1, axis], detail=f"axis={axis}")[0]


def _all_gather_fallback(x: jax.Array, *, group: Group, axis: int, invariant: bool) -> jax.Array:
    return storage.exactly(lambda raw: _lax_gather(raw, group, axis), x)


def _all_gather_in_two_levels(
    levels: lowering.TwoLevels, x: jax.Array, *, group: Group, axis: int, invariant: bool
) -> jax.Array:
    """Each piece crosses to another host once, and that host's devices then share what they got."""
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])

    def move(raw: jax.Array) -> jax.Array:
        # Flat, since XLA copies the result of a gather along any dimension but the first.
        pieces = _lax_gather(raw.ravel(), levels.between, 0)
        pieces = pieces.reshape(-1, outer, 1, inner).swapaxes(0, 1)
        group = levels.within.group
        pieces = _all_gather_native(levels.within, pieces, group=group, axis=2, invariant=False)
        return levels.to_rank_order(pieces.reshape(outer, -1, inner), 1)

    shape = tracing.resized(x.shape, axis, x.shape[axis] * group.size)
    return storage.exactly(lambda raw: move(raw).reshape(shape), x)


def _all_gather_transpose(
    cotangent: jax.Array, x: Any, *, group: Group, axis: int, invariant: bool
) -> list[jax.Array]:
    if invariant:
        size = x.aval.shape[axis]
        return [lax.dynamic_slice_in_dim(cotangent, group.rank() * size, size, axis)]
    return [psum_scatter_p.bind(cotangent, group=group.named("psum_scatter"), axis=axis)]


def _batch(primitive: Primitive) -> None:
    def rule(operands: Any, dims: Any, *, axis: int, **params: Any) -> tuple[jax.Array, int]:
        (x,), (dim,) = operands, dims
        return primitive.bind(x, axis=axis + (dim <= axis), **params), dim

    batching.primitive_batchers[primitive] = rule


all_gather_p = Primitive("jaxcoll_all_gather")
all_gather_p.def_abstract_eval(_all_gather_abstract)
lowering.register(
    all_gather_p,
    _all_gather_native,
    _all_gather_fallback,
    in_two_levels=_all_gather_in_two_levels,
    crosses=["axis"],
)
ad.deflinear2(all_gather_p, _all_gather_transpose)
_batch(all_gather_p)


def psum_scatter(
    x: Any,
    axis_name: AxisName,
    *,
    scatter_dimension: int = 0,
    axis_index_groups: IndexGroups = None,
    tiled: bool = False,
) -> Any:
    """Sums `x` over the ranks and gives each its slice, like `lax.psum_scatter`.

    If each of four ranks holds `[0, 1, 2, 3]`, they get `0`, `4`, `8` and `12`, or `[0]`, `[4]`,
    `[8]` and `[12]` with `tiled`. The sum runs in rank order within a host, in f32 for narrower
    floats.
    """
    group = groups.resolve("psum_scatter", axis_name, axis_index_groups)
    if not group.on_mesh or tracing.is_deferred_sum(x):
        return lax.psum_scatter(
            x,
            group.axes,
            scatter_dimension=scatter_dimension,
            axis_index_groups=axis_index_groups,
            tiled=tiled,
        )

    def scatter_leaf(leaf: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        reduce.check_dtype(group.op, "sum", leaf.dtype)
        axis = tracing.canonical_axis(group.op, "scatter_dimension", scatter_dimension, leaf.ndim)
        if not tiled:
            what = f"without tiled=True, dimension {axis} of x"
            tracing.require_equal(group.op, what, leaf.shape[axis], "the group size", group.size)
        result = psum_scatter_p.bind(tracing.vary(leaf, group.axes), group=group, axis=axis)
        return result if tiled else lax.squeeze(result, [axis])

    return jax.tree.map(scatter_leaf, x)


def _scattered_shape(x: Any, group: Group, axis: int) -> tuple[tracing.Dim, ...]:
    size = tracing.divide(group.op, f"scatter_dimension {axis} of x", x.shape[axis], group.size)
    return tracing.resized(x.shape, axis, size)


def _psum_scatter_abstract(x: ShapedArray, *, group: Group, axis: int) -> ShapedArray:
    return x.update(shape=_scattered_shape(x, group, axis))


def _psum_scatter_native(
    call: lowering.NativeCall, x: jax.Array, *, group: Group, axis: int
) -> jax.Array:
    return reduce.reduce_natively(call, x, _scattered_shape(x, group, axis), axis, "sum")


def _psum_scatter_fallback(x: jax.Array, *, group: Group, axis: int) -> jax.Array:
    return lax.psum_scatter(
        x.astype(storage.accumulator(x.dtype)),
        group.axes,
        scatter_dimension=axis,
        axis_index_groups=group.index_groups,
        tiled=True,
    ).astype(x.dtype)


def _psum_scatter_in_two_levels(
    levels: lowering.TwoLevels, x: jax.Array, *, group: Group, axis: int
) -> jax.Array:
    """Each device sums its host's pieces for the ranks that have its place on their hosts."""
    outer = math.prod(x.shape[:axis])
    wide = x.astype(storage.accumulator(x.dtype)).reshape(outer, group.size, -1)
    pieces = levels.to_host_order(wide, 1)
    pieces = pieces.reshape(outer, levels.split.hosts, levels.split.per_host, -1)
    pieces = _psum_scatter_native(levels.within, pieces, group=levels.within.group, axis=2)
    own = _psum_scatter_fallback(pieces.swapaxes(0, 1).ravel(), group=levels.between, axis=0)
    return own.astype(x.dtype).reshape(_scattered_shape(x, group, axis))


def _psum_scatter_transpose(cotangent: Any, x: Any, *, group: Group, axis: int) -> list[jax.Array]:
    return [gather(cotangent, group.named("all_gather"), axis)]


psum_scatter_p = Primitive("jaxcoll_psum_scatter")
psum_scatter_p.def_abstract_eval(_psum_scatter_abstract)
lowering.register(
    psum_scatter_p,
    _psum_scatter_native,
    _psum_scatter_fallback,
    in_two_levels=_psum_scatter_in_two_levels,
    crosses=["axis"],
)
ad.deflinear2(psum_scatter_p, _psum_scatter_transpose)
_batch(psum_scatter_p)
