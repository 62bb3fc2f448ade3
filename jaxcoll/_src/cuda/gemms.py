"""Chooses how cuBLASLt runs a fused matmul, and the workspace that XLA allocates for it.

xla_ffi/cuda/gemms.cc follows these choices, and checks that they fit.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

Array = tuple[tuple[int, ...], Any]  # shape and dtype
Capability = tuple[int, ...]

HOPPER = (9, 0)  # the only one with scales for vectors and for blocks of 128
_FIRST_WITH_FP8 = (8, 9)

# With fewer rows for each rank, a GEMM mostly reads the weight, and so one serves all ranks.
ROWS_WORTH_A_GEMM = 256

_BLOCK = 128
_E4M3, _E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
_F32, _BF16, _F16 = np.dtype(np.float32), np.dtype(jnp.bfloat16), np.dtype(np.float16)


@dataclass(frozen=True)
class _Operand:
    dtype: np.dtype
    shape: tuple[int, ...]
    k_axis: int
    counts: tuple[int, ...] | None  # of the scales, in each dimension
    blocks: tuple[int, ...]  # 0: equal ones

    def block(self, axis: int) -> int:
        """Zero if the scale is constant along it."""
        if self.counts is None or self.counts[axis] <= 1:
            return 0
        length = self.blocks[axis] or self.shape[axis] // self.counts[axis]
        return length if length < self.shape[axis] else 0

    @property
    def has_one_scale(self) -> bool:
        return not any(self.block(axis) for axis in range(len(self.shape)))

    def gathered(self, axis: int, ranks: int) -> "_Operand":
        def longer(sizes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(size * ranks if d == axis else size for d, size in enumerate(sizes))

        blocks = tuple(0 if d == axis else length for d, length in enumerate(self.blocks))
        counts = self.counts and longer(self.counts)
        return replace(self, shape=longer(self.shape), counts=counts, blocks=blocks)


def blocks_line_up(size: int, count: int, length: int) -> bool:
    """Whether shards of this size, laid end to end, still have equal blocks."""
    return min(length, size) * count == size if length else size > 0


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _types_and_scales(a: _Operand, b: _Operand, capability: Capability) -> tuple[Any, Any, str]:
    """The narrowest types that hold the operands exactly, and the scales that cuBLASLt applies."""
    k_blocks = [a.block(a.k_axis), b.block(b.k_axis)]
    is_fp8 = (a.dtype, b.dtype) in ((_E4M3, _E4M3), (_E4M3, _E5M2), (_E5M2, _E4M3))
    if any(k_blocks):
        if is_fp8 and capability == HOPPER and not any(block % _BLOCK for block in k_blocks):
            return a.dtype, b.dtype, "blocks"
        return _F32, _F32, ""  # such scales cannot wait until after the sum
    if is_fp8 and capability >= _FIRST_WITH_FP8:
        if a.has_one_scale and b.has_one_scale:
            return a.dtype, b.dtype, "tensor"
        return a.dtype, b.dtype, "outer" if capability == HOPPER else ""
    wide = {dtype for dtype in (a.dtype, b.dtype) if dtype.itemsize > 1} or {_BF16}
    common = wide.pop() if len(wide) == 1 else _F32
    return common, common, ""


def _can_write(operand: np.dtype, result: np.dtype) -> bool:
    return result in ((_F32, _BF16, _F16) if operand.itemsize == 1 else (_F32, operand))


def _is_pipelined(a: _Operand, collective: str, axis: int, ranks: int) -> bool:
    rows = math.prod(a.shape[:-1])
    if collective != "all_gather":
        is_even = collective == "reduce_scatter" or rows % ranks == 0
        return ranks > 1 and is_even and rows >= ranks * ROWS_WORTH_A_GEMM
    if ranks == 1:
        return True  # which is a single GEMM, and gathers nothing
    can_gather = a.counts is None or blocks_line_up(a.shape[axis], a.counts[axis], a.blocks[axis])
    return axis != a.k_axis and (rows >= ROWS_WORTH_A_GEMM or not can_gather)


def plan(
    operands: Sequence[Any],
    results: Sequence[Array],
    attributes: Mapping[str, Any],
    ranks: int,
    capability: Capability,
) -> tuple[list[Array], dict[str, Any]]:
    """The workspace and the further attributes of a call of jaxcoll_v2_matmul."""
    given = dict(zip(attributes.get("operands", "a b").split(), operands, strict=True))
    collective, axis = attributes["collective"], attributes.get("dimension", 0)

    def read(name: str, k_axis: int) -> _Operand:
        values, scale = given[name], given.get(f"{name}_scale")
        counts = None if scale is None else scale.shape
        blocks = attributes.get(f"{name}_blocks") or (0,) * values.ndim
        return _Operand(values.dtype, values.shape, k_axis, counts, blocks)

    a, b = read("a", given["a"].ndim - 1), read("b", attributes.get("transpose_b", 0))
    is_pipelined = _is_pipelined(a, collective, axis, ranks)
    is_in_order = ranks == 1 or math.prod(a.shape[:axis]) == 1  # a rank's rows are consecutive
    a_parts = b_parts = 1
    arrivals = 0
    if collective == "all_gather":
        arrivals = _arrivals(a, ranks, len(results) > 1 and (is_in_order or not is_pipelined))
        a = a if is_pipelined else a.gathered(axis, ranks)
    elif collective == "reduce_scatter":
        a_parts, b_parts = (1, ranks) if axis == a.k_axis else (ranks, 1)
    elif is_pipelined:
        a_parts, is_in_order = ranks, True

    a_type, b_type, scales = _types_and_scales(a, b, capability)
    m, n, k = math.prod(a.shape[:-1]), b.shape[1 - b.k_axis], a.shape[-1]
    padded_m = a_parts * _round_up(m // a_parts, 8 if scales == "blocks" else 1)
    padded_n, padded_k = b_parts * _round_up(n // b_parts, 16), _round_up(max(k, 1), 16)

    def packed(x: _Operand, dtype: np.dtype, rows: int, is_ready: bool) -> Array:
        is_ready &= dtype == x.dtype and padded_k == k and bool(scales or not x.block(x.k_axis))
        return (0 if is_ready else rows, padded_k), dtype

    # Our kernels apply the scales that are neither cuBLASLt's nor in the packed values.
    has_factors = not scales and any(x.counts and not x.block(x.k_axis) for x in (a, b))
    is_final = (
        (ranks == 1 or (collective == "all_gather" and (is_in_order or not is_pipelined)))
        and given.keys() <= {"a", "a_scale", "b", "b_scale"}
        and (padded_m, padded_n) == (m, n)
        and _can_write(a_type, results[0][1])
        and not has_factors
    )
    product = np.dtype(attributes.get("partial_dtype", "float32"))
    if ranks == 1 or collective == "all_gather" or has_factors or not _can_write(a_type, product):
        product = _F32
    # A bound on the scales, which each GEMM has in a padded form.
    depth = _round_up(-(-padded_k // _BLOCK), 4) if scales == "blocks" else 1
    scale_bytes = 4 * depth * (padded_m + padded_n + 8 * ranks) if scales or has_factors else 0
    workspace: list[Array] = [
        packed(a, a_type, padded_m, padded_m == m and (a_parts == 1 or is_in_order)),
        packed(b, b_type, padded_n, padded_n == n and (b.k_axis == 1 or b_type.itemsize > 1)),
        (((0 if is_final else padded_m * padded_n * product.itemsize) + scale_bytes,), np.uint8),
        ((arrivals,), np.uint8),
    ]
    result = "final" if is_final else product.name
    return workspace, {"gemm_scales": scales, "gemm_result": result, "is_pipelined": is_pipelined}


def _arrivals(a: _Operand, ranks: int, go_to_a_result: bool) -> int:
    """The bytes in which an all-gather receives the scales and the values of `a`."""
    if ranks == 1:
        return 0
    scales = 0 if a.counts is None else _round_up(4 * ranks * math.prod(a.counts), 256)
    return scales + (0 if go_to_a_result else ranks * math.prod(a.shape) * a.dtype.itemsize)
