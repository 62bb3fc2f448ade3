"""The error of `matmul` with each 8-bit form, in percent of the f32 product's norm.

The product is (64, 1024) times (1024, 1024). "normal" has normal operands. With "outliers", one of
the activations' features in 128 is 30 times larger, as in language models, and the weight's columns
differ in size by up to 30 times.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxcoll
from bench.results import Row
from bench.session import Session

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2

# The weight's type and blocks, and whether the activations get that type too.
FORMS: dict[str, tuple[Any, Any, bool]] = {
    "int8 weight, by column": (jnp.int8, (None, 1), False),
    "int8 weight, one scale": (jnp.int8, None, False),
    "e4m3fn weight, by column": (E4M3, (None, 1), False),
    "e4m3fn weight, 128-blocks": (E4M3, (128, 128), False),
    "e5m2 weight, by column": (E5M2, (None, 1), False),
    "int8 on both sides": (jnp.int8, (None, 1), True),
    "e4m3fn on both sides": (E4M3, (None, 1), True),
}


def _operands(size: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal((rows, size), np.float32) for rows in (64, size))
    features = np.where(np.arange(size) % 128 == 0, 30, 1).astype(np.float32)
    columns = (30 ** rng.uniform(size=size)).astype(np.float32)
    return {"normal": (x, w), "outliers": (x * features, w * columns)}


def _error(x: np.ndarray, w: np.ndarray, y: Any) -> float:
    exact = x.astype(float) @ w
    return 100 * float(np.linalg.norm(np.asarray(y, float) - exact) / np.linalg.norm(exact))


def run(session: Session) -> None:
    operands = _operands(session.pick(1024, check=128))
    for name, (dtype, block, is_both) in list(FORMS.items())[: session.pick(None, check=1)]:
        if not session.wants("accuracy", {"form": name}):
            continue
        errors = {}
        for kind, (x, w) in operands.items():
            weight = jaxcoll.Quantized.of(w, dtype, block=block)
            y = jaxcoll.matmul(x, weight, compute_dtype=dtype if is_both else None)
            errors[kind] = _error(x, w, y)
        session.record(Row("accuracy", {"form": name}, errors, unit=""))
