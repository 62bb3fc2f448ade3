"""`matmul` of bf16 activations and an 8-bit (N, K) weight, on one device with two cores.

"fp8 x fp8" has the same shapes and scales, with activations that are e4m3fn already.
"compute_dtype" quantizes the bf16 activations to the weight's type inside the call.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoll
from bench import ranks, weights
from bench.matmuls import TOLERANCE
from bench.plain import FP8
from bench.session import Session, speedup

TARGET = 1 / 1.1
ROUNDED_TOLERANCE = 0.05  # for activations in 8 bits

_multiply = jax.jit(partial(jaxcoll.matmul, transpose_b=True), static_argnames="compute_dtype")


def run(session: Session) -> None:
    k, n = session.pick((4096, 2048), check=(256, 128))
    for scales in "rows", "blocks":
        has_blocks = scales == "blocks"
        forms = {dtype: weights.weight(n, k, dtype, has_blocks) for dtype in (FP8, jnp.int8)}
        for m in session.pick([1, 16, 128, 512], check=[3]):
            x = weights.activations(m, k)
            x8 = jaxcoll.Quantized.of(x, block=(1, weights.BLOCK if has_blocks else None))
            for dtype, (w, exact) in forms.items():
                case = {"weight": np.dtype(dtype).name, "scales": scales, "M, K, N": (m, k, n)}
                if not session.wants("mixed", case):
                    continue
                calls = {
                    "jaxcoll": partial(_multiply, jnp.asarray(x), w),
                    "fp8 x fp8": partial(_multiply, x8, forms[FP8][0]),
                    "compute_dtype": partial(_multiply, jnp.asarray(x), w, compute_dtype=w.dtype),
                }
                wanted = x.astype(np.float32) @ exact.T
                of_fp8 = np.asarray(x8.dequantize()) @ forms[FP8][1].T
                ranks.check(f"{case}", calls["jaxcoll"](), wanted, TOLERANCE)
                ranks.check(f"fp8 of {case}", calls["fp8 x fp8"](), of_fp8, TOLERANCE)
                ranks.check(f"rounded {case}", calls["compute_dtype"](), wanted, ROUNDED_TOLERANCE)
                times = session.compare(calls)
                ratios = speedup(times, "fp8 x fp8", TARGET), speedup(times, "compute_dtype")
                session.record_times("mixed", case, times, *ratios)
