"""The working memory of the CUDA handlers, which XLA allocates as extra results.

xla_ffi/cuda/plan_matmul.cc takes the types chosen here, and checks the sizes.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

Array = tuple[tuple[int, ...], Any]  # shape and dtype

_PADDING = 16
_CUBLAS_BYTES = (32 << 20) + 256  # what NVIDIA advises for Hopper, and room to align it
_E4M3, _E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)


def _padded(size: int) -> int:
    return -(-size // _PADDING) * _PADDING


def gemm_types(a: np.dtype, b: np.dtype, scales_k: bool, has_fp8: bool) -> tuple[Any, Any]:
    """The narrowest pair that cuBLASLt multiplies and that holds the operands exactly."""
    if scales_k:  # such scales cannot wait until after the sum, so they go into the values
        return np.float32, np.float32
    if has_fp8 and (a, b) in ((_E4M3, _E4M3), (_E4M3, _E5M2), (_E5M2, _E4M3)):
        return a, b
    wide = {dtype for dtype in (a, b) if dtype.itemsize > 1} or {np.dtype(jnp.bfloat16)}
    common = wide.pop() if len(wide) == 1 else np.float32
    return common, common


def for_rows(results: Sequence[Array]) -> list[Array]:
    """A mark for each row of the output."""
    return [(results[0][0][:1], np.uint32)]


def for_matmul(operands: Sequence[Any], attributes: Any, ranks: int, has_fp8: bool) -> list[Array]:
    """Both operands as the GEMM takes them, the f32 chunks and scales, and cuBLASLt's own."""
    named = dict(zip(attributes["operands"].split(), operands, strict=True))
    a, b = named["a"], named["b"]
    transpose_b, dimension = int(attributes["transpose_b"]), attributes["dimension"]
    a_scales_k = "a_scale" in named and named["a_scale"].shape[-1] > 1
    b_scales_k = "b_scale" in named and named["b_scale"].shape[transpose_b] > 1
    a_type, b_type = gemm_types(a.dtype, b.dtype, a_scales_k or b_scales_k, has_fp8)

    m, n, k = math.prod(a.shape[:-1]), b.shape[1 - transpose_b], a.shape[-1]
    cuts_columns = dimension == a.ndim - 1
    a_parts, b_parts = (1, ranks) if cuts_columns else (ranks, 1)
    padded_n, padded_k = b_parts * _padded(n // b_parts), _padded(max(k, 1))
    a_is_ready = not a_scales_k and (a_parts == 1 or math.prod(a.shape[:dimension]) == 1)
    b_is_ready = not b_scales_k and transpose_b == 1 and padded_n == n

    def packed(x: Any, dtype: Any, rows: int, is_ready: bool) -> Array:
        is_needed = not is_ready or dtype != x.dtype or padded_k != k
        return (rows if is_needed else 0, padded_k), dtype

    chunk = m * padded_n // ranks
    return [
        packed(a, a_type, m, a_is_ready),
        packed(b, b_type, padded_n, b_is_ready),
        (((2 * ranks - 1) * chunk + m + padded_n,), np.float32),
        ((_CUBLAS_BYTES,), np.uint8),
    ]
