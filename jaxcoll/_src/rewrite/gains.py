"""Rules for where the GEMM is faster than XLA's dot. The benchmark's table `dots` checks them."""

from dataclasses import dataclass

from jaxcoll._src.hlo.arrays import bits, holds
from jaxcoll._src.hlo.graph import LeftAlone

# Up to here reading the weight takes most of the time, and the GEMM reads it once, unpacked.
FEW_ROWS = 16
# Up to here widening the weight is still a large part of XLA's time.
SOME_ROWS = 64
BF16_PATHS = "amx", "avx512bf16"  # on these the GEMM can gain with any number of rows

# The least elements and the shortest side of a weight. Below the first a call and the waking of
# threads cost what they save, and below the second the GEMM's tiles are not full.
_FLOOR_BESIDE_A_COPY = 2**15, 64
_NARROW_FLOOR = 2**17, 128
_F32_FLOOR = 2**20, 512
# It was measured only on the path avx2. With more rows, some such dots are no faster than XLA's.
_LOW_F32_FLOOR, _ROWS_FOR_LOW_FLOOR = (2**18, 128), 4


@dataclass(frozen=True)
class Problem:
    """An (m, k) operand `a` times a (k, n) weight `b`."""

    m: int
    n: int
    k: int
    a_type: str
    b_type: str
    xla_type: str  # that of the weight when XLA multiplies it
    transpose_a: bool  # this takes a copy
    transpose_b: bool
    transpose_result: bool  # so does this
    is_b_sliced: bool  # XLA copies it out of a stack
    is_b_invariant: bool  # XLA widens it once, ahead of a loop
    path: str  # the vector path
    is_b_scaled: bool = False  # XLA dequantizes it


def judge(p: Problem) -> str:
    """Why the GEMM should win, if it has passed `require_size`. Else it raises LeftAlone."""
    is_portable = p.path == "portable"
    is_widened = bits(p.b_type) < bits(p.xla_type)
    if is_widened and not p.is_b_invariant and p.m <= (FEW_ROWS if is_portable else SOME_ROWS):
        return f"XLA would first {'dequantize' if p.is_b_scaled else 'widen'} the {p.b_type} weight"
    if is_portable:
        raise LeftAlone("the GEMM is not tuned for this CPU")
    if p.is_b_sliced and p.m <= FEW_ROWS:
        return "XLA would first copy the weight out of its stack"
    require_size(p.n, p.k, _floor_of(p))
    if p.path in BF16_PATHS and holds("bf16", p.a_type) and holds("bf16", p.b_type):
        if p.path == "amx" and p.m > FEW_ROWS:
            return "AMX multiplies bf16"
        if p.xla_type == "f32":
            return "this CPU multiplies bf16, and XLA would multiply f32"
        if p.transpose_a or p.transpose_b:
            return "XLA is slow with a transposed bf16 operand"
    if p.path == "avx2" and p.xla_type == "bf16" and FEW_ROWS < p.m <= SOME_ROWS:
        return "XLA is slow with bf16 on this CPU"
    if p.m > FEW_ROWS:
        raise LeftAlone("XLA is as fast with this many rows")
    if p.b_type == "f32" and (p.m == 1 or (p.transpose_b and p.transpose_a)):
        raise LeftAlone("XLA also reads this weight only once")
    return "it has few rows"


def _floor_of(p: Problem) -> tuple[int, int]:
    if p.b_type != "f32":
        return _NARROW_FLOOR
    return _LOW_F32_FLOOR if p.path == "avx2" and p.m <= _ROWS_FOR_LOW_FLOOR else _F32_FLOOR


def require_size(n: int, k: int, floor: tuple[int, int] = _FLOOR_BESIDE_A_COPY) -> None:
    if n * k < floor[0] or min(n, k) < floor[1]:
        raise LeftAlone("it is too small to gain")
