"""`ragged_dot` on one device with both cores. Dense is plain dots over the same rows, dealt evenly
to the experts; reading is one pass over as many bytes as the active experts have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll
from bench import machine, plain, ranks
from bench.session import Session, speedup

EXPERTS = 16


def skewed_odds(experts: int, rng: np.random.Generator) -> np.ndarray:
    """Zipf's law, flattened so that of 16 experts the busiest gets six times the idlest's share."""
    odds = rng.permutation(1 / np.arange(3, 3 + experts))
    return odds / odds.sum()


def _bound(function: Callable[..., Any], *operands: Any) -> Callable[[], Any]:
    return partial(jax.jit(function), *jax.device_put(operands))


def _check(name: str, y: jax.Array, x: np.ndarray, w: np.ndarray, sizes: np.ndarray) -> None:
    groups = np.split(x.astype(np.float32), np.cumsum(sizes)[:-1])
    wanted = [rows @ weight.astype(np.float32) for rows, weight in zip(groups, w, strict=True)]
    ranks.check(name, y, np.concatenate(wanted), 1e-2)


def _dense_forms(x: np.ndarray, w: np.ndarray) -> dict[str, Callable[[], Any]]:
    """The same rows, dealt evenly to the experts: as if no padding were needed at all."""
    forms = {}
    for dtype in x.dtype, np.dtype(np.float32):
        rows, stack = x.astype(dtype).reshape(EXPERTS, -1, x.shape[1]), w.astype(dtype)
        forms[f"batched, {dtype}"] = _bound(jnp.matmul, rows, stack)
        one_by_one = partial(jax.tree.map, jnp.matmul)
        forms[f"one by one, {dtype}"] = _bound(one_by_one, list(rows), list(stack))
    even = np.full(EXPERTS, len(x) // EXPERTS)
    for name, form in forms.items():
        _check(name, np.concatenate(form()), x, w, even)
    return forms


def _many_rows(session: Session, x: np.ndarray, w: np.ndarray, sizes: np.ndarray) -> None:
    case = {"rows": len(x), "weights": w.shape, "type": "bf16"}
    if not session.wants("ragged-dot", case):
        return
    calls = {
        "jaxcoll": _bound(jaxcoll.ragged_dot, x, w, sizes),
        "lax": _bound(lax.ragged_dot, x, w, sizes),
    }
    for name, call in calls.items():
        _check(name, call(), x, w, sizes)
    dense = _dense_forms(x, w)
    best = plain.fastest(dense, session.compare)
    times = session.compare(calls | {"dense": dense[best]})
    ratios = speedup(times, "lax", 8), speedup(times, "dense", 1)
    session.record_times("ragged-dot", case | {"best dense form": best}, times, *ratios)


def _few_rows(session: Session, x: np.ndarray, w: np.ndarray, sizes: np.ndarray) -> None:
    for layout in "KN", "NK":
        case = {"rows": len(x), "weights": w.shape, "type": "fp8", "layout": layout}
        if not session.wants("ragged-dot-few-rows", case):
            continue
        flip = layout == "NK"
        block = (1, 1, None) if flip else (1, None, 1)
        stored = jaxcoll.Quantized.of(w.swapaxes(1, 2) if flip else w, block=block)
        call = _bound(partial(jaxcoll.ragged_dot, transpose_rhs=flip), x, stored, sizes)
        exact = np.asarray(stored.dequantize())
        _check("jaxcoll", call(), x, exact.swapaxes(1, 2) if flip else exact, sizes)
        active = np.count_nonzero(sizes)
        times = session.compare({"jaxcoll": call, "reading": machine.reader(active * w[0].size)})
        case |= {"active experts": int(active)}
        session.record_times("ragged-dot-few-rows", case, times, speedup(times, "reading", 1 / 1.5))


def run(session: Session) -> None:
    rows, k, n = session.pick((512, 2048, 1408), check=(32, 32, 24))
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, k), np.float32).astype(jnp.bfloat16)
    w = rng.standard_normal((EXPERTS, k, n), np.float32).astype(jnp.bfloat16)
    odds = skewed_odds(EXPERTS, rng)
    _many_rows(session, x, w, rng.multinomial(rows, odds).astype(np.int32))
    _few_rows(session, x[:8], w, rng.multinomial(8, odds).astype(np.int32))
