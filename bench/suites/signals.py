"""A round trip by put and signal, against one by two `lax.ppermute`s."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll
from bench import loops, ranks
from bench.collectives import KIB
from bench.ranks import AXIS
from bench.session import Session, speedup
from jaxcoll import SymmetricBuffer

TARGET = 4


def reply(x: jax.Array) -> jax.Array:
    """What rank 1 returns to rank 0, so that the data counts the trips."""
    return x + jnp.arange(1, len(x) + 1)


def _serve(buf: SymmetricBuffer) -> SymmetricBuffer:
    buf, x = jaxcoll.get(buf, 0, AXIS)
    return jaxcoll.wait(jaxcoll.put(buf, x, 1, AXIS, signal=0), 1, AXIS)


def _answer(buf: SymmetricBuffer) -> SymmetricBuffer:
    buf, x = jaxcoll.get(jaxcoll.wait(buf, 0, AXIS), 1, AXIS)
    return jaxcoll.put(buf, reply(x), 0, AXIS, signal=0)


def _put_and_signal(buf: SymmetricBuffer) -> SymmetricBuffer:
    return lax.cond(lax.axis_index(AXIS) == 0, _serve, _answer, buf)


def two_ppermutes(x: jax.Array) -> jax.Array:
    return lax.ppermute(reply(lax.ppermute(x, AXIS, [(0, 1)])), AXIS, [(1, 0)])


def run(session: Session) -> None:
    mesh = ranks.line(2)
    for size in 64, KIB:
        case, count = {"bytes": size}, size // 4
        if not session.wants("signals", case):
            continue
        # Its ops are in the branches of a conditional, and their side effects keep them there.
        buf = jaxcoll.symmetric_zeros(count, np.int32, mesh)
        native = loops.Loop.of("put and signal", _put_and_signal, buf, mesh, collectives=0)
        zeros = ranks.distribute(np.zeros((2, count), np.int32), mesh)
        plain = loops.Loop.of("two ppermutes", two_ppermutes, zeros, mesh, collectives=2)
        wanted = 3 * np.arange(1, count + 1)
        ranks.check("put and signal", np.asarray(native(3).to_array())[0], wanted)
        ranks.check("two ppermutes", np.asarray(plain(3))[:count], wanted)
        times = loops.compare_loops(session, {"jaxcoll": native, "lax": plain})
        session.record_times("signals", case, times, speedup(times, "lax", TARGET))
        native.state.free()
