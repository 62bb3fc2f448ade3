"""Turns every rank's counts of rows into the plan of a dispatch, which is the same on all."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxcoll._src.collectives import gather, move_rows
from jaxcoll._src.core import checks, tracing
from jaxcoll._src.core.groups import Group


@dataclass(frozen=True)
class Room:
    """How a rank lays out the rows that it receives."""

    capacity: tracing.Dim
    align: int
    pad_empty: bool
    drops: bool


def checked_room(op: str, capacity: Any, align: Any, pad_empty: bool, overflow: str) -> Room:
    capacity = tracing.static_dim(op, "capacity", capacity)
    align = tracing.static_int(op, "align", align, minimum=1)
    if overflow not in ("error", "drop"):
        raise ValueError(f"{op}: overflow={overflow!r} must be 'error' or 'drop'")
    if overflow == "drop":
        what = "with overflow='drop', capacity must be a multiple of align: it"
        tracing.divide(op, what, capacity, align, "align")
    return Room(capacity, align, bool(pad_empty), overflow == "drop")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Routing:
    """Where a dispatch put the rows that it kept. With W ranks and E experts on each:

    Attributes:
        splits: the rows from each source for each local expert, at `expert * W + source`.
        offsets: the first of those rows, indexed alike.
        group_sizes: each local expert's rows, padding included, as `ragged_dot` takes them.
    """

    splits: jax.Array
    offsets: jax.Array
    group_sizes: jax.Array
    _dropped: jax.Array  # of shape (1,), so that one `out_specs` serves every field
    _starts: jax.Array  # this rank's first row for each global expert
    _sent: jax.Array  # how many of those rows were kept
    _order: jax.Array | None  # top-k only: the slots, sorted by expert
    _kept: jax.Array | None  # top-k only: the slots that were not dropped
    _source_rows: tracing.Dim = field(metadata={"static": True})  # of x, or all slots
    _capacity: tracing.Dim = field(metadata={"static": True})

    @property
    def dropped(self) -> jax.Array:
        """The rows, padding aside, that this rank had no room for."""
        return self._dropped.sum(-1, dtype=jnp.int32)

    def _source_spans(self) -> move_rows.Spans:
        return move_rows.Spans(self._starts, self._sent, self._order)

    def _expert_spans(self) -> move_rows.Spans:
        experts = self.group_sizes.size
        by_source = [v.reshape(experts, -1).T.ravel() for v in (self.offsets, self.splits)]
        return move_rows.Spans(*by_source)


def _starts(sizes: jax.Array) -> jax.Array:
    return jnp.cumsum(sizes, axis=-1) - sizes


def route(
    group: Group,
    splits: jax.Array,
    rows: tracing.Dim,
    room: Room,
    id_extremes: jax.Array | None = None,
) -> Routing:
    capacity, align = room.capacity, room.align
    ranks, experts = group.size, splits.size // group.size
    for what, count in ("capacity", capacity), ("rows", ranks * rows + experts * align):
        if tracing.surely_above(count, tracing.INT32_MAX):
            raise ValueError(f"{group.op}: {what} may reach {count}, over the limit of 2**31 - 1")

    sent = _everybodys_splits(group, splits, rows, room, id_extremes)
    counts = sent.reshape(ranks, ranks, experts).transpose(1, 2, 0)  # [rank, expert, source]
    blocks = (counts.sum(axis=2, dtype=jnp.int32) + align - 1) // align
    sizes = jnp.maximum(blocks, int(room.pad_empty)) * align
    offsets = _starts(sizes)[..., None] + _starts(counts)
    if room.drops:
        kept = jnp.clip(capacity - offsets, 0, counts)
        sizes = jnp.clip(capacity - _starts(sizes), 0, sizes)
        offsets = jnp.minimum(offsets, capacity)
    else:
        needed = sizes.sum(axis=1, dtype=jnp.int32)
        message = (
            "capacity={} is too small: rank {} needs {} rows. Raise it, or use overflow='drop'"
        )
        is_worst = (needed > capacity) & (needed == needed.max())
        zero = checks.check(group, is_worst, message, capacity, jnp.arange(ranks), needed)
        kept, sizes, offsets = counts + zero, sizes + zero, offsets + zero

    me = group.rank()
    return Routing(
        splits=kept[me].ravel(),
        offsets=offsets[me].ravel(),
        group_sizes=sizes[me],
        _dropped=(counts - kept)[me].sum(dtype=jnp.int32)[None],
        _starts=_starts(splits),
        _sent=kept[:, :, me].ravel(),
        _order=None,
        _kept=None,
        _source_rows=rows,
        _capacity=capacity,
    )


def _everybodys_splits(
    group: Group, splits: jax.Array, rows: tracing.Dim, room: Room, id_extremes: jax.Array | None
) -> jax.Array:
    """Every rank sees every count, so all find the same mistake."""
    mine = splits if id_extremes is None else jnp.concatenate([splits, id_extremes])
    overflow = ", overflow='drop'" if room.drops else ""
    caller = group.named(f"{group.op}[capacity={room.capacity}, align={room.align}{overflow}]")
    table = gather.gather(mine[None], caller, 0)
    sent, extremes = table[:, : splits.size], table[:, splits.size :]
    source = jnp.arange(group.size)[:, None]
    is_unknown = (extremes < -1) | (extremes >= splits.size)
    message = f"rank {{}} has the expert id {{}}, which is out of range for {splits.size} experts"
    zero = checks.check(group, is_unknown, message, source, extremes)
    message = "rank {} has the count {} in splits, which is out of range for the {} rows of x"
    zero += checks.check(group, (sent < 0) | (sent > rows), message, source, sent, rows)
    total = jnp.cumsum(sent + zero, axis=1)
    # Each count is in range, so an overflow would first show as a negative sum.
    is_over = ((total > rows) | (total < 0)).any(axis=1, keepdims=True)
    message = "the splits of rank {} add up to {}, but x has only {} rows"
    return sent + checks.check(group, is_over, message, source, total[:, -1:], rows)
