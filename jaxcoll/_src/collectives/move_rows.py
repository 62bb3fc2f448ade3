"""The ragged exchange of rows, for ragged_all_to_all, dispatch and combine."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxcoll._src.collectives import permute
from jaxcoll._src.core import checks, lowering, storage, tracing
from jaxcoll._src.core.groups import Group


class Spans(NamedTuple):
    """One side's ranges of rows: the same number for each rank, in rank order."""

    offsets: jax.Array
    sizes: jax.Array
    # If given, the ranges are of this list of rows instead.
    listed: jax.Array | None = None


class _Operands(NamedTuple):
    x: jax.Array
    send: Spans
    recv: Spans
    base: jax.Array | None


def move_rows(
    x: jax.Array,
    send: Spans,
    recv: Spans,
    group: Group,
    *,
    rows: tracing.Dim,
    base: jax.Array | None = None,
    repeat: int = 1,
    detail: str = "",
) -> jax.Array:
    """Moves rows of `x` into `base`, or into `rows` rows of zeros.

    `send.listed` counts rows as if `x` had each of its rows `repeat` times.
    """
    operands = _Operands(x, send, recv, base)
    if not group.on_mesh:
        return _with_lax(operands, group, rows, repeat)
    leaves, tree = jax.tree.flatten(tracing.vary_together(operands, group.axes))
    return move_rows_p.bind(
        *leaves, tree=tree, group=group, rows=rows, repeat=repeat, detail=detail
    )


def _abstract(x: ShapedArray, *_: ShapedArray, rows: tracing.Dim, **params: Any) -> ShapedArray:
    return tracing.derive(x, (rows, *x.shape[1:]), x.dtype)


def _native(
    call: lowering.NativeCall,
    *leaves: jax.Array,
    tree: Any,
    group: Group,
    rows: tracing.Dim,
    repeat: int,
    detail: str,
) -> jax.Array:
    x, send, recv, base = tree.unflatten(leaves)
    segments = send.sizes.size // group.size
    params = [
        segments,
        0 if send.listed is None else repeat,
        recv.listed is not None,
        base is not None,
    ]
    result = ((rows, *x.shape[1:]), x.dtype)
    aliases = {len(leaves) - 1: 0} if base is not None else {}
    return call("move_rows", leaves, [result], params, detail=detail, aliases=aliases)[0]


def _streams(spans: Spans, ranks: int, length: tracing.Dim, nowhere: tracing.Dim) -> jax.Array:
    """For each rank, the rows that go to it or come from it, padded with `nowhere`."""
    steps = jnp.arange(length, dtype=jnp.int32)

    def stream(offsets: jax.Array, sizes: jax.Array) -> jax.Array:
        ends = jnp.cumsum(sizes)
        rows = (offsets - ends + sizes)[jnp.searchsorted(ends, steps, side="right")] + steps
        if spans.listed is not None:
            rows = spans.listed[rows]
        return jnp.where(steps < ends[-1], rows, nowhere)

    return jax.vmap(stream)(spans.offsets.reshape(ranks, -1), spans.sizes.reshape(ranks, -1))


def _with_lax(operands: _Operands, group: Group, rows: tracing.Dim, repeat: int) -> jax.Array:
    """Pads each rank's share to the most that it could be."""
    x, send, recv, base = operands
    sendable = x.shape[0] * repeat
    out = jnp.zeros((rows, *x.shape[1:]), x.dtype) if base is None else base
    if sendable == 0 or rows == 0:
        return out
    # Only ragged_all_to_all, which has a base, may send a row to one rank twice.
    length = jax.core.min_dim(sendable, rows) if base is None else rows
    sources = _streams(send, group.size, length, 0) // repeat
    targets = _streams(recv, group.size, length, rows)
    writes = jnp.zeros(rows, jnp.int32).at[targets].add(1, mode="drop")
    if group.axes:
        writes = jax.lax.pmax(writes, group.axes, axis_index_groups=group.index_groups)
    message = "row {} of the output would be written twice"
    targets += checks.check(group, writes > 1, message, jnp.arange(rows))
    return out.at[targets].set(permute.lax_exchange(x[sources], group, 0, 0), mode="drop")


def _fallback(
    *leaves: jax.Array, tree: Any, group: Group, rows: tracing.Dim, repeat: int, detail: str
) -> jax.Array:
    x, send, recv, base = tree.unflatten(leaves)

    def move(raw: jax.Array, raw_base: jax.Array | None = None) -> jax.Array:
        return _with_lax(_Operands(raw, send, recv, raw_base), group, rows, repeat)

    return storage.exactly(move, *([x] if base is None else [x, base]))


def _jvp(primals: Any, tangents: Any, *, tree: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    operands, change = tree.unflatten(primals), tree.unflatten(tangents)
    base = None if change.base is None else ad.instantiate_zeros(change.base)
    tangent = move_rows(
        ad.instantiate_zeros(change.x), operands.send, operands.recv, base=base, **params
    )
    return move_rows_p.bind(*primals, tree=tree, **params), tangent


def _transpose(
    cotangent: Any,
    *leaves: Any,
    tree: Any,
    group: Group,
    rows: tracing.Dim,
    repeat: int,
    detail: str,
) -> list[Any]:
    x, send, recv, base = tree.unflatten(leaves)
    cotangent = ad.instantiate_zeros(cotangent)
    results: list[Any] = [None] * len(leaves)
    if ad.is_undefined_primal(x):
        count, *row = x.aval.shape
        back = group.named(f"the gradient of {group.op}")
        results[0] = move_rows(cotangent, recv, send, back, rows=count * repeat)
        if repeat > 1:
            results[0] = results[0].reshape(count, repeat, *row).sum(1)
    if ad.is_undefined_primal(base):
        edges = jnp.zeros(rows + 1, jnp.int32)
        edges = edges.at[recv.offsets].add(1).at[recv.offsets + recv.sizes].add(-1)
        written = (jnp.cumsum(edges)[:rows] > 0).reshape(rows, *[1] * (cotangent.ndim - 1))
        results[-1] = jnp.where(written, jnp.zeros_like(cotangent), cotangent)
    return results


def _batch(leaves: Any, dims: Any, *, tree: Any, **params: Any) -> tuple[jax.Array, int]:
    operands, axes = tree.unflatten(leaves), tree.unflatten(dims)
    if jax.tree.leaves((axes.send, axes.recv)) or operands.base is not None:
        return lowering.batch_in_sequence(move_rows_p, leaves, dims, tree=tree, **params)
    # With one routing for the whole batch, the batch is part of each row.
    x = jnp.moveaxis(operands.x, axes.x, 1)
    return move_rows(x, operands.send, operands.recv, **params), 1


move_rows_p = Primitive("jaxcoll_move_rows")
move_rows_p.def_abstract_eval(_abstract)
lowering.register(move_rows_p, _native, _fallback)
ad.primitive_jvps[move_rows_p] = _jvp
ad.primitive_transposes[move_rows_p] = _transpose
batching.primitive_batchers[move_rows_p] = _batch
