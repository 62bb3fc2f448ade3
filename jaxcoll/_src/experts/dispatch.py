"""Expert parallelism: dispatch rows to their experts' ranks, and combine the results."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxcoll._src.collectives import gather, move_rows
from jaxcoll._src.core import checks, groups, storage, tracing
from jaxcoll._src.core.groups import AxisName, Group


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Routing:
    """Where a dispatch put its rows. With W ranks and E experts on each:

    Attributes:
        splits: the rows from each source for each local expert, at `expert * W + source`.
        offsets: the first of those rows, indexed alike.
        group_sizes: each local expert's rows, padding included, as `lax.ragged_dot` takes them.
    """

    splits: jax.Array
    offsets: jax.Array
    group_sizes: jax.Array
    _sent: jax.Array  # this rank's rows for each global expert
    _order: jax.Array | None  # top-k only: the slots, sorted by expert
    _kept: jax.Array | None  # top-k only: the slots that were not dropped
    _source_rows: tracing.Dim = field(metadata={"static": True})  # of x, or all slots
    _capacity: tracing.Dim = field(metadata={"static": True})

    def _source_spans(self) -> move_rows.Spans:
        return move_rows.Spans(jnp.cumsum(self._sent) - self._sent, self._sent, self._order)

    def _expert_spans(self) -> move_rows.Spans:
        experts = self.group_sizes.size
        by_source = [v.reshape(experts, -1).T.ravel() for v in (self.offsets, self.splits)]
        return move_rows.Spans(*by_source)


def dispatch(
    x: Any,
    splits: Any,
    axis_name: AxisName,
    *,
    capacity: int,
    align: int = 1,
    pad_empty: bool = False,
) -> tuple[jax.Array, Routing]:
    """Sends each row of `x`, which is sorted by global expert, to its expert's rank.

    `splits[rank * E + e]` counts the rows for each expert. The result has `capacity` rows, ordered
    by local expert and then by source. Each expert's block is padded with zeros to a multiple of
    `align`; an empty one takes no rows, or `align` with `pad_empty`.

    With one expert on each of two ranks, `[10, 11, 12]` split 2, 1 and `[20, 21, 22]` split 0, 3
    give `[10, 11, 0, 0]` and `[12, 20, 21, 22]` at capacity 4.
    """
    group = groups.resolve("dispatch", axis_name)
    x = _as_rows(group, "x", x)
    splits = tracing.as_int32(group.op, "splits", splits)
    if splits.ndim != 1 or splits.size == 0:
        raise ValueError(
            f"dispatch: splits has shape {splits.shape}; it needs a count for each expert"
        )
    tracing.divide(group.op, "splits", splits.size, group.size)
    routing = _route(group, splits, x.shape[0], capacity, align, pad_empty)
    return _send(x, routing, group, repeat=1), routing


def combine(rows: Any, routing: Routing, axis_name: AxisName) -> jax.Array:
    """Returns each row to the place that `dispatch` took it from. Spare rows come back as zeros.

    The shape of a row and the dtype may have changed in between.
    """
    group = groups.resolve("combine", axis_name)
    return _bring_back(rows, routing, group, is_topk=False)


def dispatch_topk(
    tokens: Any,
    expert_ids: Any,
    axis_name: AxisName,
    *,
    num_experts: int,
    capacity: int,
    align: int = 1,
) -> tuple[jax.Array, Routing]:
    """Like `dispatch`, for unsorted `tokens (T, D)` and their experts `expert_ids (T, k)`.

    `num_experts` counts those of all ranks. An id of -1 drops its slot. One source's rows for one
    expert stay in the order of the tokens.
    """
    group = groups.resolve("dispatch_topk", axis_name)
    tokens = _as_rows(group, "tokens", tokens)
    ids = tracing.as_int32(group.op, "expert_ids", expert_ids)
    if ids.ndim != 2:
        raise ValueError(f"dispatch_topk: expert_ids has shape {ids.shape}, not (tokens, k)")
    tracing.require_equal(
        group.op, "the length of expert_ids", ids.shape[0], "that of tokens", tokens.shape[0]
    )
    repeat = tracing.static_int(group.op, "k", ids.shape[1], minimum=1)
    num_experts = tracing.static_int(group.op, "num_experts", num_experts, minimum=1)
    tracing.divide(group.op, "num_experts", num_experts, group.size)

    slots = ids.ravel()
    keys = jnp.where(slots < 0, num_experts, slots)
    splits = jnp.zeros(num_experts, jnp.int32).at[keys].add(1, mode="drop")
    extremes = jnp.stack([slots.min(initial=0), slots.max(initial=0)])
    routing = _route(group, splits, slots.size, capacity, align, False, extremes)
    order = jnp.argsort(keys, stable=True).astype(jnp.int32)
    routing = replace(routing, _order=order, _kept=ids >= 0)
    return _send(tokens, routing, group, repeat), routing


def combine_topk(rows: Any, weights: Any, routing: Routing, axis_name: AxisName) -> jax.Array:
    """Each token's sum over its slots of `weights (T, k)` times the row that the slot became.

    Floats narrower than f32 are summed in f32, and the result has the dtype of `rows`.
    """
    group = groups.resolve("combine_topk", axis_name)
    slots = _bring_back(rows, routing, group, is_topk=True)
    assert routing._kept is not None
    weights = jnp.asarray(weights)
    if weights.shape != routing._kept.shape:
        raise ValueError(
            f"combine_topk: weights has shape {weights.shape}, "
            f"but expert_ids had {routing._kept.shape}"
        )
    is_float = jnp.issubdtype(slots.dtype, jnp.inexact)
    dtype = slots.dtype if is_float else jnp.result_type(slots, weights)
    wide = storage.accumulator(dtype)
    weights = jnp.where(routing._kept, weights.astype(wide), 0)
    weights = weights.reshape(*weights.shape, *[1] * (slots.ndim - 1))
    slots = slots.reshape(*routing._kept.shape, *slots.shape[1:])
    # Spelled out, since XLA fuses this into one pass and a reduction over k into several.
    terms = [slots[:, slot].astype(wide) * weights[:, slot] for slot in range(slots.shape[1])]
    return sum(terms[1:], terms[0]).astype(dtype)


def _as_rows(group: Group, name: str, x: Any) -> jax.Array:
    x = jnp.asarray(x)
    if x.ndim == 0:
        raise ValueError(f"{group.op}: {name} is a scalar, but needs a dimension of rows")
    return x


def _route(
    group: Group,
    splits: jax.Array,
    rows: tracing.Dim,
    capacity: tracing.Dim,
    align: int,
    pad_empty: bool,
    id_extremes: jax.Array | None = None,
) -> Routing:
    capacity = tracing.static_dim(group.op, "capacity", capacity)
    align = tracing.static_int(group.op, "align", align, minimum=1)
    ranks, experts = group.size, splits.size // group.size
    for what, count in ("capacity", capacity), ("rows", ranks * rows + experts * align):
        if tracing.surely_above(count, tracing.INT32_MAX):
            raise ValueError(f"{group.op}: {what} may reach {count}, over the limit of 2**31 - 1")

    # Every rank sees every count, so all find the same mistake.
    mine = splits if id_extremes is None else jnp.concatenate([splits, id_extremes])
    caller = group.named(f"{group.op}[capacity={capacity}, align={align}]")
    table = gather.gather(mine[None], caller, 0)
    sent, extremes = table[:, : splits.size], table[:, splits.size :]
    source = jnp.arange(ranks)[:, None]
    is_unknown = (extremes < -1) | (extremes >= splits.size)
    message = f"rank {{}} has the expert id {{}}, which is out of range for {splits.size} experts"
    zero = checks.check(group, is_unknown, message, source, extremes)
    message = "rank {} has the count {} in splits, which is out of range for the {} rows of x"
    zero += checks.check(group, (sent < 0) | (sent > rows), message, source, sent, rows)
    total = jnp.cumsum(sent + zero, axis=1)
    # Each count is in range, so an overflow would first show as a negative sum.
    is_over = ((total > rows) | (total < 0)).any(axis=1, keepdims=True)
    message = "the splits of rank {} add up to {}, but x has only {} rows"
    zero = checks.check(group, is_over, message, source, total[:, -1:], rows)

    counts = (
        (sent + zero).reshape(ranks, ranks, experts).transpose(1, 2, 0)
    )  # [rank, expert, source]
    blocks = (counts.sum(axis=2, dtype=jnp.int32) + align - 1) // align
    group_sizes = jnp.maximum(blocks, int(pad_empty)) * align
    needed = group_sizes.sum(axis=1, dtype=jnp.int32)
    message = "capacity={} is too small: rank {} needs {} rows"
    is_worst = (needed > capacity) & (needed == needed.max())
    zero = checks.check(group, is_worst, message, capacity, jnp.arange(ranks), needed)

    counts, group_sizes = counts[group.rank()] + zero, group_sizes[group.rank()] + zero
    starts = jnp.cumsum(group_sizes) - group_sizes
    offsets = starts[:, None] + jnp.cumsum(counts, axis=1) - counts
    return Routing(
        counts.ravel(), offsets.ravel(), group_sizes, splits + zero, None, None, rows, capacity
    )


def _send(x: jax.Array, routing: Routing, group: Group, repeat: int) -> jax.Array:
    send, recv = routing._source_spans(), routing._expert_spans()
    return move_rows.move_rows(x, send, recv, group, rows=routing._capacity, repeat=repeat)


def _bring_back(rows: Any, routing: Routing, group: Group, *, is_topk: bool) -> jax.Array:
    origin = "dispatch_topk" if is_topk else "dispatch"
    if not isinstance(routing, Routing) or (routing._order is not None) != is_topk:
        raise TypeError(f"{group.op}: routing must be the one that {origin} returned")
    rows = _as_rows(group, "rows", rows)
    tracing.require_equal(
        group.op, "the length of rows", rows.shape[0], "capacity", routing._capacity
    )
    if routing.splits.size != routing.group_sizes.size * group.size:
        raise ValueError(
            f"{group.op}: routing is not from a group of {group.size}; use the axis of {origin}"
        )
    send, recv = routing._expert_spans(), routing._source_spans()
    return move_rows.move_rows(rows, send, recv, group, rows=routing._source_rows)
