"""The fastest matmuls that we could write in plain JAX for the weights of a model.

XLA widens a whole narrow weight to f32 before it multiplies. Widening a block at a time keeps that
copy in the cache, and a bit shift decodes fp8 much faster than XLA's conversion does. With few
rows, blocks speed up an f32 weight too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FP8 = np.dtype(jnp.float8_e4m3fn)


def _widen(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """From a value or its bits. fp8 comes out 256 times too small, and its NaNs as numbers."""
    if dtype != FP8:
        return lax.bitcast_convert_type(x, dtype).astype(jnp.float32)
    moved = lax.bitcast_convert_type(x, jnp.int8).astype(jnp.int16) << 7
    return lax.bitcast_convert_type(moved & np.int16(~0x4000), jnp.float16).astype(jnp.float32)


@dataclass(frozen=True)
class Form:
    """One way to multiply `a (M, K)` with a `(K, N)` weight, giving f32.

    It is "usual" (a plain dot), "whole" (widened at once), or widened by blocks of "K", of "N", or
    of "N, weight first".
    """

    kind: str
    block: int = 1

    def __str__(self) -> str:
        return self.kind if self.block == 1 else f"by {self.block} of {self.kind}"

    def fits(self, k: int, n: int) -> bool:
        return (k if self.kind == "K" else n) % self.block == 0

    def store(self, w: np.ndarray) -> np.ndarray:
        """The weight as this form wants it. Narrow floats as integers, which XLA slices faster."""
        if self.kind == "usual":
            return w
        bits = w.view(f"u{w.itemsize}") if w.itemsize < 4 else w
        if self.kind == "whole":
            return bits
        rows = bits if self.kind == "K" else np.ascontiguousarray(bits.T)
        return rows.reshape(-1, self.block, rows.shape[1])

    def multiply(self, a: jax.Array, stored: jax.Array, dtype: Any) -> jax.Array:
        """`dtype` is that of the weight before `store`."""
        if self.kind == "usual":
            return jnp.dot(a, stored, preferred_element_type=jnp.float32)
        dtype = np.dtype(dtype)
        a = _widen(a, a.dtype) * 256.0 ** [a.dtype, dtype].count(FP8)
        if self.kind == "whole":
            return a @ _widen(stored, dtype)
        if self.kind == "K":

            def add(total: jax.Array, blocks: tuple[jax.Array, jax.Array]) -> Any:
                return total + blocks[0] @ _widen(blocks[1], dtype), None

            columns = a.reshape(len(a), -1, self.block).swapaxes(0, 1)
            return lax.scan(add, jnp.zeros((len(a), stored.shape[2])), (columns, stored))[0]
        if self.kind == "N":
            blocks = lax.map(lambda w: a @ _widen(w, dtype).T, stored)
            return blocks.swapaxes(0, 1).reshape(len(a), -1)
        flipped = a.T
        return lax.map(lambda w: _widen(w, dtype) @ flipped, stored).reshape(-1, len(a)).T


USUAL, WHOLE = Form("usual"), Form("whole")


def candidates(m: int, k: int, n: int) -> list[Form]:
    """The forms that have won at such a number of rows."""
    if m > 64:
        forms = [Form("K", 1024), Form("N", 512), Form("N, weight first", 512)]
    else:
        forms = [Form("K", 64), Form("K", 128), Form("K", 256), Form("N", 32)]
        forms += [Form("N, weight first", 32), Form("N, weight first", 128)]
    return [WHOLE, *(form for form in forms if form.fits(k, n))]


def fastest(functions: dict[Any, Callable[[], Any]], compare: Callable[..., Any]) -> Any:
    """The key of the winner of a short trial. It is timed afresh, so luck here gains it nothing."""
    times = compare(functions, rounds=2)
    return min(times, key=lambda key: min(times[key].samples))
