"""send and recv."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxcoll import _native
from jaxcoll._src.core import groups, lowering, storage, tracing
from jaxcoll._src.core.groups import AxisName, Group

_TOKEN = ((), np.dtype(np.int32))
_BALLAST = 1536


def create_token() -> jax.Array:
    """Starts a chain of sends and receives. Each returns the token that orders the next."""
    return jnp.zeros(*_TOKEN)


def send(token: Any, x: Any, dst: Any, axis_name: AxisName = None, *, tag: Any = 0) -> jax.Array:
    """Sends `x` to rank `dst`, without waiting for it to be received.

    Messages with the same sender, receiver and tag arrive in token order. The receiver may be in
    another branch, or another program. With `axis_name=None`, in a one-device program, ranks are
    indexes into `jax.devices()`. To pass a value round a ring of four:

        rank = lax.axis_index("x")
        token = send(create_token(), x, (rank + 1) % 4, "x")
        token, y = recv(token, x, (rank - 1) % 4, "x")
    """
    group = _resolve("send", axis_name)
    x = jnp.asarray(x)
    _check_payload(group, "x", x.shape, x.dtype)
    return send_p.bind(x, *_envelope(group, "dst", dst, tag, token), group=group)


def recv(
    token: Any, like: Any, src: Any, axis_name: AxisName = None, *, tag: Any = 0
) -> tuple[jax.Array, jax.Array]:
    """Waits for the next message from rank `src` with this tag.

    It must have the shape and dtype of `like`, whose values are not used. With `axis_name=None`
    the receiver is the device that the program runs on, which an array as `like` decides.
    """
    group = _resolve("recv", axis_name)
    if not (hasattr(like, "shape") and hasattr(like, "dtype")):
        raise TypeError(f"recv: like needs a shape and a dtype, but is {like!r}")
    result = (tuple(like.shape), jax.dtypes.canonicalize_dtype(like.dtype, True))
    _check_payload(group, "like", *result)
    operands = _envelope(group, "src", src, tag, token)
    if axis_name is None and isinstance(like, jax.Array):
        # jit drops an unused argument, and with it the device that the program should run on.
        operands.append(jax.lax.stop_gradient(like))
    y, token = recv_p.bind(*operands, group=group, result=result)
    return token, y


def _resolve(op: str, axis_name: AxisName) -> Group:
    return groups.all_devices(op) if axis_name is None else groups.resolve_on_mesh(op, axis_name)


def _check_payload(group: Group, name: str, shape: Any, dtype: Any) -> None:
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        raise TypeError(f"{group.op}: {name} has dtype {dtype}. Use jax.random.key_data on keys")
    size = np.prod(shape, dtype=object) * storage.unpacked(dtype).itemsize
    if tracing.surely_above(size, _native.MAX_BYTES_IN_FLIGHT):
        raise ValueError(
            f"{group.op}: {name} has {size} bytes, over the limit of {_native.MAX_BYTES_IN_FLIGHT} "
            "bytes in flight. Send it in parts, or use ppermute"
        )


def _envelope(group: Group, name: str, peer: Any, tag: Any, token: Any) -> list[jax.Array]:
    if (getattr(token, "shape", None), getattr(token, "dtype", None)) != _TOKEN:
        raise TypeError(f"{group.op}: token must come from create_token, send or recv: {token!r}")
    return [
        tracing.as_index(group.op, name, peer, group.size),
        tracing.as_index(group.op, "tag", tag, tracing.INT32_MAX),
        token,
    ]


# A token is always zero, so it may keep its type. That lets it be carried and returned anywhere.
def _send_abstract(*operands: ShapedArray, group: Group) -> Any:
    return operands[-1], lowering.shared_memory_effects()


def _send_native(call: lowering.NativeCall, *operands: jax.Array, group: Group) -> jax.Array:
    return call("send", operands, [_TOKEN])[0]


def _recv_abstract(*operands: ShapedArray, group: Group, result: lowering.Result) -> Any:
    token = operands[2]
    # The sender's value may vary along any axis.
    y = tracing.with_varying(tracing.derive(token, *result), groups.manual_axes())
    return [y, token], lowering.shared_memory_effects()


def _recv_native(
    call: lowering.NativeCall, *operands: jax.Array, group: Group, result: lowering.Result
) -> list[jax.Array]:
    if not group.on_mesh:
        # XLA runs a program of few operations on the caller's thread, which then could not send.
        operands += (operands[0] + jnp.arange(_BALLAST, dtype=jnp.int32),)
    detail = f"like={result[1]}{list(result[0])}"
    return call("recv", operands, [result, _TOKEN], detail=detail)


send_p = Primitive("jaxcoll_send")
send_p.def_effectful_abstract_eval(_send_abstract)
lowering.register(send_p, _send_native, None)
lowering.refuse_transformations(send_p)

recv_p = Primitive("jaxcoll_recv")
recv_p.multiple_results = True
recv_p.def_effectful_abstract_eval(_recv_abstract)
lowering.register(recv_p, _recv_native, None)
lowering.refuse_transformations(recv_p)
