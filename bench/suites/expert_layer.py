"""A whole top-2 expert layer on two ranks, forward and with its gradient, against plain JAX.

Every form gets exactly the room that this routing needs, so none drops a slot.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll
from bench import plain, ranks
from bench.ranks import AXIS
from bench.session import Session, speedup
from bench.suites.ragged import skewed_odds

RANKS, LOCAL, TOP_K = 2, 16, 2
EXPERTS = RANKS * LOCAL
TARGETS = {"forward": 2, "with gradient": 1.5}

_gather = partial(lax.all_gather, axis_name=AXIS, tiled=True)
_exchange = partial(lax.all_to_all, axis_name=AXIS, split_axis=0, concat_axis=0, tiled=True)


class Room(NamedTuple):
    """The most rows that..."""

    rank: int  # a rank receives
    expert: int  # an expert receives
    pair: int  # an expert receives from one rank


def _route(x: jax.Array, router: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
    scores, ids = lax.top_k(x.astype(jnp.float32) @ router + bias, TOP_K)
    return jax.nn.softmax(scores), ids


def _native(x: Any, up: Any, down: Any, weights: Any, ids: Any, room: Room) -> jax.Array:
    rows, routing = jaxcoll.dispatch_topk(x, ids, AXIS, num_experts=EXPERTS, capacity=room.rank)
    hidden = jax.nn.silu(jaxcoll.ragged_dot(rows, up, routing.group_sizes))
    rows = jaxcoll.ragged_dot(hidden, down, routing.group_sizes)
    return jaxcoll.combine_topk(rows, weights, routing, AXIS)


def _padded_places(ids: jax.Array, experts: int, room: int) -> jax.Array:
    """Each slot's row in (experts, room), or one past the end for another rank's expert."""
    chosen = ids.reshape(-1, 1) == jnp.arange(experts)
    rows = jnp.cumsum(chosen, axis=0) - 1 + room * jnp.arange(experts)
    return jnp.where(chosen.any(1), (rows * chosen).sum(1), experts * room).reshape(ids.shape)


def _fill(x: jax.Array, places: jax.Array, rows: int) -> jax.Array:
    tokens = jnp.zeros(rows, jnp.int32).at[places].set(jnp.arange(len(x))[:, None], mode="drop")
    return x[tokens]


def _weigh(rows: jax.Array, places: jax.Array, weights: jax.Array) -> jax.Array:
    taken = (rows.at[places[:, k]].get(mode="fill", fill_value=0) for k in range(TOP_K))
    return sum(y * weights[:, k, None] for k, y in enumerate(taken))


def _dense(rows: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return jax.nn.silu(rows @ up) @ down


def _by_all_to_all(x: Any, up: Any, down: Any, weights: Any, ids: Any, room: Room) -> jax.Array:
    places = _padded_places(ids, EXPERTS, room.pair)
    rows = _exchange(_fill(x, places, EXPERTS * room.pair)).reshape(RANKS, LOCAL, room.pair, -1)
    rows = _dense(rows.swapaxes(0, 1).reshape(LOCAL, RANKS * room.pair, -1), up, down)
    rows = rows.reshape(LOCAL, RANKS, room.pair, -1).swapaxes(0, 1)
    return _weigh(_exchange(rows.reshape(EXPERTS * room.pair, -1)), places, weights)


def _by_all_gather(
    x: Any, up: Any, down: Any, weights: Any, ids: Any, room: Room, is_ragged: bool = False
) -> jax.Array:
    x, weights, ids = _gather(x), _gather(weights), _gather(ids) - LOCAL * lax.axis_index(AXIS)
    if is_ragged:
        keys = jnp.where((ids >= 0) & (ids < LOCAL), ids, LOCAL).ravel()
        places = jnp.argsort(jnp.argsort(keys)).reshape(ids.shape)
        dot = partial(lax.ragged_dot, group_sizes=jnp.bincount(keys, length=LOCAL + 1)[:LOCAL])
        rows = dot(jax.nn.silu(dot(_fill(x, places, room.rank), up)), down)
    else:
        places = _padded_places(ids, LOCAL, room.expert)
        rows = _dense(
            _fill(x, places, LOCAL * room.expert).reshape(LOCAL, room.expert, -1), up, down
        )
    y = _weigh(rows.reshape(-1, x.shape[1]), places, weights)
    return lax.psum_scatter(y, AXIS, tiled=True)


_PLAIN = {
    "padded all_to_all": _by_all_to_all,
    "padded all_gather": _by_all_gather,
    "lax.ragged_dot": partial(_by_all_gather, is_ragged=True),
}


def _program(form: Callable[..., jax.Array], room: Room, phase: str) -> Callable[..., Any]:
    def layer(x: Any, up: Any, down: Any, router: Any, bias: Any) -> jax.Array:
        return form(x, up, down, *_route(x, router, bias), room).astype(x.dtype)

    def loss(*operands: Any) -> jax.Array:
        return jnp.sum(layer(*operands).astype(jnp.float32) ** 2)

    return layer if phase == "forward" else jax.grad(loss, (0, 1, 2, 3))


def _needed_room(ids: np.ndarray) -> Room:
    counts = np.stack([np.bincount(mine.ravel(), minlength=EXPERTS) for mine in ids])
    received = counts.sum(0).reshape(RANKS, LOCAL)
    return Room(int(received.sum(1).max()), int(received.max()), int(counts.max()))


def run(session: Session) -> None:
    tokens, width, hidden = session.pick((256, 1024, 512), check=(16, 16, 8))
    mesh, rng = ranks.line(RANKS), np.random.default_rng(0)

    def normal(deviation: float, *shape: int) -> np.ndarray:
        return (deviation * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16)

    floats = (
        normal(1, RANKS, tokens, width),
        normal(width**-0.5, RANKS, LOCAL, width, hidden),
        normal(hidden**-0.5, RANKS, LOCAL, hidden, width),
    )
    router = normal(2 * width**-0.5, width, EXPERTS).astype(np.float32)
    bias = np.log(np.concatenate([skewed_odds(LOCAL, rng) for _ in range(RANKS)]), dtype="f4")
    room = _needed_room(np.stack([_route(x, router, bias)[1] for x in floats[0]]))

    def bind(form: Callable[..., jax.Array], phase: str, dtype: Any) -> Callable[[], Any]:
        operands = *(x.astype(dtype) for x in floats), [router] * RANKS, [bias] * RANKS
        return ranks.bind(_program(form, room, phase), mesh, *operands)

    for phase, target in TARGETS.items():
        case = {"phase": phase, "tokens": (RANKS, tokens), "experts": (EXPERTS, width, hidden)}
        if not session.wants("expert-layer", case):
            continue
        calls = {
            f"{name}, {np.dtype(dtype)}": bind(form, phase, dtype)
            for dtype in session.pick([np.float32, jnp.bfloat16], check=[np.float32])
            for name, form in _PLAIN.items()
        }
        native, wanted = bind(_native, phase, jnp.bfloat16), next(iter(calls.values()))()
        for name, call in (calls | {"jaxcoll": native}).items():
            jax.tree.map(partial(ranks.check, name, tolerance=0.03), call(), wanted)
        best = plain.fastest(calls, session.compare)
        times = session.compare({"jaxcoll": native, "best JAX": calls[best]})
        case |= {"rows of the busiest expert": room.expert, "best form": best}
        session.record_times("expert-layer", case, times, speedup(times, "best JAX", target))
