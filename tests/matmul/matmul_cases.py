"""Random uses of the four fused ops, each with the plain expression that it must equal."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxcoll

QUANTIZED = [jnp.float8_e4m3fn, jnp.float8_e5m2, np.int8]
FLOATS = [np.float32, jnp.bfloat16, np.float16]


@dataclass
class Case:
    ranks: int
    gathers: bool
    dimension: int
    inputs: dict  # each with a first dimension of ranks
    blocks: dict  # for "a" and "b": the block length in each dimension
    options: dict

    def __repr__(self):
        types = {name: (x.shape, str(x.dtype)) for name, x in self.inputs.items()}
        return f"Case({self.ranks}, {self.gathers}, {self.dimension}, {types}, {self.options})"

    @property
    def out_dtype(self):
        return self.options["out_dtype"]

    def fused(self, inputs):
        scaled = "scaled_" if "a_scale" in inputs else ""
        if self.gathers:
            op, where = f"fused_all_gather_{scaled}matmul", "gather_dimension"
        else:
            op, where = f"fused_{scaled}matmul_reduce_scatter", "scatter_dimension"
        return getattr(jaxcoll, op)(
            axis_name="x", **inputs, **{where: self.dimension}, **self.options
        )

    def reference(self, xp, dtype, inputs):
        """All ranks' results, with NumPy or jax.numpy as `xp`."""
        a, b = (self._dequantized(xp, dtype, inputs, name) for name in "ab")
        b = xp.swapaxes(b, 1, 2) if self.options["transpose_b"] else b
        bias = (
            inputs["bias"].astype(dtype)
            if "bias" in inputs
            else xp.zeros((self.ranks, b.shape[2]), dtype)
        )
        factors = (
            inputs["result_scale"].astype(dtype) if "result_scale" in inputs else [1] * self.ranks
        )
        if self.gathers:
            whole = xp.concatenate(list(a), self.dimension)
            return xp.stack([(whole @ b[r] + bias[r]) * factors[r] for r in range(self.ranks)])
        total = sum(a[r] @ b[r] for r in range(self.ranks))
        total = total / self.ranks if self.options["reduce_op"] == "avg" else total
        live = np.arange(len(total)) < self.inputs.get("num_rows", [len(total)])[0]
        live = live.reshape(-1, *[1] * (total.ndim - 1))
        finished = [(total + bias[r]) * factors[r] * live for r in range(self.ranks)]
        return xp.stack(
            [xp.split(y, self.ranks, self.dimension)[r] for r, y in enumerate(finished)]
        )

    def magnitude(self):
        """The size of the terms of the sums, which bounds their rounding error."""
        sizes = {name: np.abs(x.astype(float)) for name, x in self.inputs.items()}
        return self.reference(np, float, sizes).max(initial=0)

    def _dequantized(self, xp, dtype, inputs, name):
        values = inputs[name].astype(dtype)
        if f"{name}_scale" not in inputs:
            return values
        scale = inputs[f"{name}_scale"].astype(dtype)
        scale = scale.reshape(-1, *[1] * (values.ndim - 1)) if scale.ndim == 1 else scale
        for axis, length in enumerate(self.blocks[name], 1):
            scale = xp.take(scale, np.arange(values.shape[axis]) // length, axis)
        return values * scale


@st.composite
def cases(draw, *, smooth=False):
    """`smooth` ones have f32 results and are not empty, for comparing gradients."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))

    def pick(*options):
        return options[rng.integers(len(options))]

    def values(shape, dtype):
        spread = 40 if dtype == np.int8 else 2
        return rng.normal(0, spread, (ranks, *shape)).clip(-127, 127).astype(dtype)

    ranks, gathers, is_scaled = draw(st.integers(1, 3)), draw(st.booleans()), draw(st.booleans())
    rows = pick([pick(1, 2, 5, 17, 70)], [2, 3], [1, 4], [2, 1, 6])
    k = pick(1, 7, 32, 96, 256, 300) if smooth or rng.random() > 0.04 else 0
    n = pick(1, 5, 16, 33, 128, 150)
    dimension = draw(st.integers(-1, len(rows)))
    is_last = dimension in (-1, len(rows))
    if not gathers and is_last:
        n *= ranks
    elif not gathers:
        rows[dimension] *= ranks
    options = {"transpose_b": draw(st.booleans())}
    options["out_dtype"] = np.float32 if smooth else pick(*FLOATS, *QUANTIZED[:2], np.float32)
    b_shape = (k * ranks if gathers and is_last else k, n)
    shapes = {"a": (*rows, k), "b": b_shape[::-1] if options["transpose_b"] else b_shape}
    inputs, blocks = {}, {}
    block_size = pick(None, 32, 128)
    for name, shape in shapes.items():
        inputs[name] = values(shape, pick(*QUANTIZED if is_scaled else FLOATS))
        if not is_scaled:
            continue
        is_scalar = rng.random() < 0.2
        blocks[name] = [max(size, 1) for size in shape]
        for axis, size in enumerate([] if is_scalar or k == 0 else shape):
            even = [d for d in (2, 32, 128) if size % d == 0 and not block_size]
            blocks[name][axis] = pick(1, size, *even, *[block_size] * 2 * bool(block_size))
        counts = [
            max(-(-size // length), 1) for size, length in zip(shape, blocks[name], strict=True)
        ]
        scale = rng.uniform(0.01, 0.2, (ranks,) if is_scalar else (ranks, *counts))
        inputs[f"{name}_scale"] = scale.astype(
            np.float32 if smooth else pick(np.float32, np.float32, jnp.float8_e8m0fnu)
        )
    if is_scaled:
        options["block_size"] = block_size
        if draw(st.booleans()):
            inputs["result_scale"] = rng.uniform(0.5, 2, ranks).astype(np.float32)
    if draw(st.booleans()) or k == 0:  # shard_map needs one operand that is not empty
        inputs["bias"] = values([n], pick(np.float32, jnp.bfloat16))
    if not gathers:
        options["reduce_op"] = pick("sum", "avg")
        if draw(st.booleans()):
            inputs["num_rows"] = np.full(ranks, rng.integers(0, rows[0] + 1))
    return Case(ranks, gathers, dimension, inputs, blocks, options)
