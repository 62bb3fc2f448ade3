"""Run-time errors that depend on traced values."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxcoll._src.core import lowering, tracing
from jaxcoll._src.core.groups import Group


def check(group: Group, is_wrong: jax.Array, message: str, *values: Any) -> jax.Array:
    """Fails the program if `is_wrong` holds anywhere, showing `values` at the first such place.

    Returns zero. Add that to whatever must not be used otherwise, which also keeps the check alive.
    Across hosts nobody hears of one rank's failure, so `is_wrong` must be equal on all ranks.
    """
    if is_wrong.size == 0:
        return jnp.int32(0)
    first = jnp.argmax(is_wrong.ravel())
    shown = [jnp.broadcast_to(jnp.asarray(v), is_wrong.shape).ravel()[first] for v in values]
    packed = jnp.stack([v.astype(jnp.int32) for v in (is_wrong.any(), *shown)])
    return check_p.bind(packed, group=group, message=message)


def _native(call: lowering.NativeCall, packed: jax.Array, *, group: Group, message: str) -> Any:
    return call("check", [packed], [((), np.int32)], detail=message)[0]


def _fallback(packed: jax.Array, *, group: Group, message: str) -> jax.Array:
    def fail(values: np.ndarray) -> None:
        raise ValueError(f"jaxcoll: {group.op}: {message.format(*np.asarray(values).tolist())}")

    zero = jax.ShapeDtypeStruct((), np.int32)
    return lax.cond(
        packed[0] != 0, lambda: jax.pure_callback(fail, zero, packed[1:]), lambda: jnp.int32(0)
    )


check_p = Primitive("jaxcoll_check")
check_p.def_abstract_eval(lambda packed, **params: tracing.derive(packed, (), np.int32))
lowering.register(check_p, _native, _fallback, is_local=True)
batching.primitive_batchers[check_p] = partial(lowering.batch_in_sequence, check_p)
