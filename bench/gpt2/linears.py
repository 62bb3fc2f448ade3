"""Ways to run a transformer's linear layers in parallel. The rest of the model is shared.

`columns` multiplies with this rank's columns of a weight. `rows` multiplies with its rows, and sums
over the ranks. `store` turns a rank's f32 `(K, N)` part of a weight into what those two take.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll
from bench.plain import FP8, Form
from bench.ranks import AXIS

Stored = tuple[Any, ...]

_by_row = partial(jaxcoll.quantize, block=(1, None))
_by_column = jax.jit(partial(jaxcoll.quantize, block=(None, 1)))

# fp8 is too coarse for the output head, whose logits are small differences of large terms.
_NARROW_HEAD = np.dtype(np.float16)


class Plain:
    """f32, as users write it. Every rank holds all tokens, which halves the collectives."""

    def scatter(self, x: jax.Array) -> jax.Array:
        """From all tokens to those that this rank holds between the layers."""
        return x

    def gather(self, x: jax.Array) -> jax.Array:
        return x

    def store(self, w: np.ndarray) -> Stored:
        return (w,)

    def store_head(self, w: np.ndarray) -> Stored:
        return (w,)

    def _multiply(self, x: jax.Array, w: Stored) -> jax.Array:
        return x @ w[0]

    def columns(self, x: jax.Array, w: Stored, bias: jax.Array) -> jax.Array:
        return self._multiply(x, w) + bias

    def rows(self, x: jax.Array, w: Stored, bias: jax.Array) -> jax.Array:
        return lax.psum(self._multiply(x, w), AXIS) + bias

    def head(self, x: jax.Array, w: Stored) -> jax.Array:
        return x @ w[0]


@dataclass(frozen=True)
class Tuned(Plain):
    """Plain JAX in f32, or with the arithmetic of `Fused`, on the matmuls of bench/plain.py.

    The forms are those that won a trial on GPT-2's shapes, at each number of tokens.
    """

    is_fp8: bool
    in_bf16: bool = False  # the dots of fp8 operands

    def _form(self, k: int) -> Form:
        return Form("K", math.gcd(k, 192 if self.is_fp8 else 32), self.in_bf16)

    def _head_forms(self, k: int) -> tuple[Form, Form]:
        """For up to four tokens, and for more."""
        return Form("K", math.gcd(k, 32)), Form("N, weight first", 32 if self.is_fp8 else 64)

    def store(self, w: np.ndarray) -> Stored:
        values, *scale = _by_column(w) if self.is_fp8 else (w,)
        return self._form(len(w)).store(np.asarray(values)), *scale

    def store_head(self, w: np.ndarray) -> Stored:
        w = w.astype(_NARROW_HEAD) if self.is_fp8 else w
        return tuple(form.store(w) for form in self._head_forms(len(w)))

    def _multiply(self, x: jax.Array, w: Stored) -> jax.Array:
        k = x.shape[1]
        form, values = self._form(k), w[0]
        if len(x) > 64:
            form, values = Form("whole", in_bf16=self.in_bf16), values.reshape(k, -1)
        if not self.is_fp8:
            return form.multiply(x, values, np.float32)
        x, scale = _by_row(x)
        return form.multiply(x, values, FP8) * scale * w[1]

    def head(self, x: jax.Array, w: Stored) -> jax.Array:
        choice, dtype = int(len(x) > 4), _NARROW_HEAD if self.is_fp8 else np.float32
        return self._head_forms(x.shape[1])[choice].multiply(x, w[choice], dtype)


class Fused:
    """fp8 on jaxcoll's fused ops. Between the layers, each rank holds its share of the tokens."""

    def scatter(self, x: jax.Array) -> jax.Array:
        share = len(x) // lax.axis_size(AXIS)
        return lax.dynamic_slice_in_dim(x, lax.axis_index(AXIS) * share, share)

    def gather(self, x: jax.Array) -> jax.Array:
        return jaxcoll.all_gather(x, AXIS, tiled=True)

    def store(self, w: np.ndarray) -> Stored:
        return _by_column(w)

    def store_head(self, w: np.ndarray) -> Stored:
        return (w.astype(_NARROW_HEAD),)

    def _multiply(self, op: Any, x: jax.Array, w: Stored, bias: jax.Array) -> jax.Array:
        x, scale = _by_row(x)
        return op(x, w[0], scale, w[1], AXIS, bias=bias, out_dtype=jnp.float32)

    def columns(self, x: jax.Array, w: Stored, bias: jax.Array) -> jax.Array:
        return self._multiply(jaxcoll.fused_all_gather_scaled_matmul, x, w, bias)

    def rows(self, x: jax.Array, w: Stored, bias: jax.Array) -> jax.Array:
        return self._multiply(jaxcoll.fused_scaled_matmul_reduce_scatter, x, w, bias)

    def head(self, x: jax.Array, w: Stored) -> jax.Array:
        return jaxcoll.fused_all_gather_matmul(x, w[0], AXIS)


Linears = Plain | Fused
