"""`dispatch` and `combine` at capacity factor 2, against the best of six padded `all_to_all`s."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll
from bench import plain, ranks
from bench.ranks import AXIS
from bench.session import Session, speedup

RANKS, EXPERTS, CAPACITY_FACTOR, TARGET = 2, 8, 2, 2

_exchange = partial(lax.all_to_all, axis_name=AXIS, split_axis=0, concat_axis=0, tiled=True)


def _native(x: jax.Array, splits: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows, routing = jaxcoll.dispatch(x, splits, AXIS, capacity=CAPACITY_FACTOR * len(x))
    return rows, jaxcoll.combine(rows, routing, AXIS)


def _by_gather(x: jax.Array, splits: jax.Array, slots: int) -> tuple[jax.Array, jax.Array]:
    ends, index = jnp.cumsum(splits), jnp.arange(len(x))
    starts = ends - splits
    sources = jnp.where(
        jnp.arange(slots) < splits[:, None], starts[:, None] + index[:slots], len(x)
    )
    rows = _exchange(x.at[sources.ravel()].get(mode="fill", fill_value=0))
    expert = (index[:, None] >= ends).sum(1)
    return rows, _exchange(rows).at[expert * slots + index - starts[expert]].get(mode="clip")


def _by_slices(x: jax.Array, splits: jax.Array, slots: int) -> tuple[jax.Array, jax.Array]:
    """Whole blocks of rows move at once. The padding is not even cleared."""
    starts = jnp.cumsum(splits) - splits
    longer = jnp.pad(x, [(0, slots), (0, 0)])
    rows = _exchange(jnp.concatenate([lax.dynamic_slice_in_dim(longer, s, slots) for s in starts]))
    for start, block in zip(starts, _exchange(rows).reshape(EXPERTS, slots, -1), strict=True):
        longer = lax.dynamic_update_slice_in_dim(longer, block, start, 0)
    return rows, longer[: len(x)]


def _padded(method: Callable[..., Any], x: jax.Array, splits: jax.Array) -> Any:
    return method(x, splits, CAPACITY_FACTOR * len(x) // EXPERTS)


def _check(name: str, results: Any, x: np.ndarray, splits: np.ndarray, is_padded: bool) -> None:
    """Both the rows at the experts, and those that come back."""
    rows, back = (np.asarray(y).view(x.dtype).reshape(RANKS, -1, x.shape[2]) for y in results)
    ranks.check(name, back, x)
    sent = [np.split(mine, np.cumsum(counts)[:-1]) for mine, counts in zip(x, splits, strict=True)]
    for rank, experts in enumerate(np.arange(EXPERTS).reshape(RANKS, -1)):
        at = 0
        for local, expert in enumerate(experts):
            for source in range(RANKS):
                if is_padded:
                    at = (source * len(experts) + local) * rows.shape[1] // EXPERTS
                block = sent[source][expert]
                ranks.check(f"{name}, expert {expert}", rows[rank, at : at + len(block)], block)
                at += len(block)


def run(session: Session) -> None:
    count, width = session.pick((4096, 1024), check=(256, 16))
    case = {"bf16 rows": (count, width), "experts": EXPERTS}
    if not session.wants("experts", case):
        return
    mesh, rng = ranks.line(RANKS), np.random.default_rng(0)
    x = rng.standard_normal((RANKS, count, width), np.float32).astype(jnp.bfloat16)
    shares = np.linspace(0.7, 1.3, EXPERTS) / EXPERTS
    splits = rng.multinomial(count, shares, RANKS).astype(np.int32)

    def checked(name: str, function: Callable[..., Any], dtype: Any) -> Callable[[], Any]:
        call = ranks.bind(function, mesh, x.view(dtype), splits)
        _check(name, call(), x, splits, is_padded=function is not _native)
        return call

    # XLA widens bf16 to move it, so the padded versions also get the same bits as integers.
    padded = {
        f"{how}, as {dtype}": checked(how, partial(_padded, method), dtype)
        for how, method in [("gather", _by_gather), ("slices", _by_slices)]
        for dtype in (x.dtype, np.dtype(np.uint16), np.dtype(np.uint32))
    }
    best = plain.fastest(padded, session.compare)
    times = session.compare({"jaxcoll": checked("jaxcoll", _native, x.dtype), "lax": padded[best]})
    ratio = speedup(times, "lax", TARGET)
    session.record_times("experts", case | {"best padded form": best}, times, ratio)
