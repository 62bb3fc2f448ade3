"""Moves the rows of several arrays in one exchange, side by side as bits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxcoll._src.collectives import move_rows
from jaxcoll._src.core import storage, tracing
from jaxcoll._src.core.groups import Group


def move(
    leaves: Sequence[jax.Array],
    send: move_rows.Spans,
    recv: move_rows.Spans,
    group: Group,
    *,
    rows: tracing.Dim,
    repeat: int = 1,
) -> list[jax.Array]:
    """`move_rows` of each leaf."""

    def move_one(x: jax.Array, spans: Any) -> jax.Array:
        return move_rows.move_rows(x, spans[0], spans[1], group, rows=rows, repeat=repeat)

    if len(leaves) == 1 and not _is_key(leaves[0]):
        return [move_one(leaves[0], (send, recv))]

    @jax.custom_jvp
    def move_all(leaves: Sequence[jax.Array], spans: Any) -> list[jax.Array]:
        plain, restorers = zip(*map(_as_plain_numbers, leaves), strict=True)
        word = np.dtype(f"uint{min(storage.bits(x.dtype) for x in plain)}")
        words = [_to_words(x, word) for x in plain]
        moved = move_one(jnp.concatenate(words, axis=1), spans)
        parts = lax.split(moved, [x.shape[1] for x in words], axis=1)
        return [
            restore(_from_words(part, like))
            for part, like, restore in zip(parts, plain, restorers, strict=True)
        ]

    def jvp(primals: Any, tangents: Any) -> Any:
        # Bits have no transpose, so tangents travel as they are.
        results = move_all(*primals)
        return results, [
            zero_from_primal(y, symbolic_zeros=True)
            if isinstance(change, SymbolicZero) or change.dtype == jax.dtypes.float0
            else move_one(change, primals[1])
            for y, change in zip(results, tangents[0], strict=True)
        ]

    move_all.defjvp(jvp, symbolic_zeros=True)
    return move_all(*tracing.vary_together((list(leaves), (send, recv)), ()))


def _is_key(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_plain_numbers(x: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """`x` in a type that XLA can view as words, and the way back."""
    if _is_key(x):
        impl = jax.random.key_impl(x)
        return jax.random.key_data(x), lambda y: jax.random.wrap_key_data(y, impl=impl)
    if jnp.iscomplexobj(x):
        return jnp.stack([x.real, x.imag], axis=-1), lambda y: lax.complex(y[..., 0], y[..., 1])
    wide = np.dtype(np.uint8) if x.dtype == bool else storage.unpacked(x.dtype)
    return x.astype(wide), lambda y: y.astype(x.dtype)


def _to_words(x: jax.Array, word: np.dtype) -> jax.Array:
    words = lax.bitcast_convert_type(x, word)
    return words.reshape(x.shape[0], math.prod(words.shape[1:]))


def _from_words(words: jax.Array, like: jax.Array) -> jax.Array:
    per_element = like.dtype.itemsize // words.dtype.itemsize
    shape = (words.shape[0], *like.shape[1:], *([per_element] if per_element > 1 else []))
    return lax.bitcast_convert_type(words.reshape(shape), like.dtype)
