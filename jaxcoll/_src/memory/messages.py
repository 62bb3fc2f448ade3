"""send and recv."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcoll import _native
from jaxcoll._src.core import groups, storage, tracing
from jaxcoll._src.core.groups import AxisName, Group
from jaxcoll._src.memory import message_rules, tokens
from jaxcoll._src.memory.message_rules import Contents, Role


def send(token: Any, x: Any, dst: Any, axis_name: AxisName = None, *, tag: Any = 0) -> jax.Array:
    """Sends `x`, an array or a pytree, to rank `dst`, without waiting for it to be received.

    Messages with the same sender, receiver and tag arrive in token order. The receiver may be in
    another branch, or another program. With `axis_name=None`, in a one-device program, ranks are
    indexes into `jax.devices()`. To pass a value round a ring of four:

        rank = lax.axis_index("x")
        token = send(create_token(), x, (rank + 1) % 4, "x")
        token, y = recv(token, x, (rank - 1) % 4, "x")

    In reverse mode, the gradient of `x` is what its `recv` sends back.
    """
    group = _resolve("send", axis_name)
    x = jax.tree.map(jnp.asarray, _with_number_lists_as_arrays(x))
    contents, envelope = _contents(group, "x", x), _envelope(group, token, "dst", dst, tag)
    return message_rules.send_p.bind(
        *envelope, *jax.tree.leaves(x), group=group, contents=contents, role=Role.PLAIN
    )


def recv(
    token: Any, like: Any, src: Any, axis_name: AxisName = None, *, tag: Any = 0
) -> tuple[jax.Array, Any]:
    """Waits for the next message from rank `src` with this tag.

    It must have the structure, shapes and dtypes of `like`, whose values are not used. With
    `axis_name=None` the receiver is the device that the program runs on, which an array in `like`
    decides.

    In reverse mode it sends its cotangent back, if `token` or `like` depends on a differentiated
    value. See `create_token`.
    """
    group = _resolve("recv", axis_name)
    like = _with_number_lists_as_arrays(like)
    if not isinstance(like, numbers.Number):
        like = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, numbers.Number) else x, like)
    contents, envelope = _contents(group, "like", like), _envelope(group, token, "src", src, tag)
    arrays = [leaf for leaf in jax.tree.leaves(like) if isinstance(leaf, jax.Array)]
    if axis_name is None:
        # jit drops an unused argument, and with it the device that the program should run on.
        arrays = jax.lax.stop_gradient(arrays)
    else:
        arrays = [leaf for leaf in arrays if isinstance(leaf, jax.core.Tracer)]
    token, *leaves = message_rules.recv_p.bind(
        *envelope, *arrays, group=group, contents=contents, role=Role.PLAIN
    )
    return token, jax.tree.unflatten(jax.tree.structure(like), leaves)


def _resolve(op: str, axis_name: AxisName) -> Group:
    return groups.all_devices(op) if axis_name is None else groups.resolve_on_mesh(op, axis_name)


def _with_number_lists_as_arrays(x: Any) -> Any:
    is_list = isinstance(x, list | tuple) and bool(jax.tree.leaves(x))
    if is_list and all(isinstance(leaf, numbers.Number) for leaf in jax.tree.leaves(x)):
        return jnp.asarray(x)
    return x


def _contents(group: Group, name: str, tree: Any) -> Contents:
    paths, types = [], []
    for path, leaf in jax.tree.leaves_with_path(tree):
        paths.append(jax.tree_util.keystr(path))
        called = f"{group.op}: {name}{paths[-1]}"
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise TypeError(f"{called} needs a shape and a dtype, but is {leaf!r}")
        if jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
            raise TypeError(f"{called} has dtype {leaf.dtype}. Use jax.random.key_data on keys")
        types.append((tuple(leaf.shape), jax.dtypes.canonicalize_dtype(leaf.dtype)))
    _check_size(group, name, types)
    return Contents(tuple(types), ", ".join(paths))


def _check_size(group: Group, name: str, types: Sequence[Any]) -> None:
    size = sum(np.prod(shape, dtype=object) * storage.unpacked(t).itemsize for shape, t in types)
    if tracing.surely_above(size, _native.MAX_BYTES_IN_FLIGHT):
        raise ValueError(
            f"{group.op}: {name} has {size} bytes, over the limit of {_native.MAX_BYTES_IN_FLIGHT} "
            "bytes in flight. Send it in parts, or use ppermute"
        )


def _envelope(group: Group, token: Any, name: str, peer: Any, tag: Any) -> list[jax.Array]:
    tokens.check(group.op, token)
    return [
        token,
        tracing.as_index(group.op, name, peer, group.size),
        tracing.as_index(group.op, "tag", tag, tracing.INT32_MAX),
    ]
