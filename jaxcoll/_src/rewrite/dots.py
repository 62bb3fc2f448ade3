"""Turns XLA's dots into calls of the GEMM, where that is faster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxcoll._src.hlo import arrays, targets
from jaxcoll._src.hlo.arrays import Array
from jaxcoll._src.hlo.attributes import Attributes
from jaxcoll._src.hlo.graph import LeftAlone, Node
from jaxcoll._src.launch import compiling
from jaxcoll._src.rewrite import calls, fusions, gains, placing, scaled, sources
from jaxcoll._src.rewrite.sources import Fetcher, Source

_RESULT_TYPES = {"f32", "bf16", "f16"}
_OPERAND_TYPES = {*_RESULT_TYPES, *arrays.NARROWER_THAN_HALF}
_SHORTEST_BLOCK = 16  # along K. The GEMM's faster kernels scale the sum over each block.


@dataclass(frozen=True)
class _Matrix:
    """An operand of a dot, as rows of K elements."""

    node: Node
    rows: int
    is_row_major: bool
    free: tuple[int, ...]  # its long dimensions that the result has, in their order in memory
    summed: tuple[int, ...]  # the same for the others, as indices into the dot's list of them

    @property
    def slow(self) -> int:
        """The length of its slower dimension in memory."""
        return self.rows if self.is_row_major else self.node.array.size // self.rows

    def fits_bytes(self, source: Source) -> bool:
        """XLA packs a row of odd length together with the next, and the GEMM does not."""
        fast = self.slow if source.is_transposed else self.node.array.size // self.slow
        return source.type not in arrays.PACKED or fast % 2 == 0

    def is_row_major_in(self, source: Source) -> bool:
        return self.is_row_major != source.is_transposed


@dataclass(frozen=True)
class Plan:
    dot: Node
    problem: gains.Problem
    a: Source
    b: Source
    scale: scaled.Scale | None  # that of `b`
    why: str


def has_dot(node: Node) -> bool:
    return node.opcode == "dot" or (node.opcode == "fusion" and "dot" in node.called_opcodes())


def plan(node: Node) -> Plan:
    """Raises LeftAlone unless the GEMM can do it, and should."""
    dot = _dot_in(node)
    first, second, is_reversed = _matrices(dot)
    if is_reversed:
        first, second = second, first
    # The GEMM streams its second operand. With few rows that is worth transposing the result for.
    is_swapped = second.rows < first.rows and second.rows <= gains.SOME_ROWS
    left, right = (second, first) if is_swapped else (first, second)
    k = left.node.array.size // left.rows
    gains.require_size(right.rows, k)  # first, since following the operands takes long
    a = _best(left, node, is_weight=False)
    b, scale = _dequantized(right, node) or (_best(right, node, is_weight=True), None)
    problem = gains.Problem(
        m=left.rows,
        n=right.rows,
        k=k,
        a_type=a.type,
        b_type=b.type,
        xla_type=right.node.array.type,
        transpose_a=not left.is_row_major_in(a),
        transpose_b=right.is_row_major_in(b),
        transpose_result=is_swapped and left.rows > 1,
        is_b_scaled=scale is not None,
        is_b_sliced=b.index is not None,
        is_b_invariant=bool(b.crossed) and b.index is None,
        path=placing.vector_path(node.home.program.processes),
    )
    return Plan(dot, problem, a, b, scale, gains.judge(problem))


def is_too_tall(node: Node) -> bool:
    """Whether it has a dot that stays with XLA even if its operands are narrow."""
    try:
        first, second, _ = _matrices(_dot_in(node))
    except LeftAlone:
        return True
    path = placing.vector_path(node.home.program.processes)
    return min(first.rows, second.rows) > gains.SOME_ROWS and path not in gains.BF16_PATHS


def _dot_in(node: Node) -> Node:
    if node.opcode == "dot":
        return node
    body = node.called()
    dot, *others = (inner for inner in body.live() if inner.opcode == "dot")
    is_ours_to_cut = node.proto.fusion_kind in ("kLoop", "kOutput") or dot is body.root
    if others or not is_ours_to_cut or not node.is_array or body.caller is not node:
        raise LeftAlone("XLA has fused it with other work")
    return dot


def _matrices(dot: Node) -> tuple[_Matrix, _Matrix, bool]:
    """The operands, and whether the result's slower dimensions are the second one's."""
    numbers, result = dot.proto.dot_dimension_numbers, dot.array
    lhs, rhs = dot.operands[:2]
    if result.type not in _RESULT_TYPES or not {lhs.array.type, rhs.array.type} <= _OPERAND_TYPES:
        raise LeftAlone("the GEMM does not take its types")
    if not lhs.array.size or not rhs.array.size:
        raise LeftAlone("it is empty")
    if any(lhs.array.dims[d] > 1 for d in numbers.lhs_batch):
        raise LeftAlone("it is batched")
    first = _matrix(lhs, numbers.lhs_contracting, numbers.lhs_batch, len(numbers.lhs_batch))
    before = len(lhs.array.dims) - len(numbers.lhs_contracting)
    second = _matrix(rhs, numbers.rhs_contracting, numbers.rhs_batch, before)
    orders = (first.free + second.free, second.free + first.free)
    if first.summed != second.summed or result.long_order not in orders:
        raise LeftAlone("its layouts are not those of matrices")
    return first, second, result.long_order != orders[0]


def _matrix(node: Node, contracting: Sequence[int], batch: Sequence[int], before: int) -> _Matrix:
    """Its free dimensions are those of the result that follow the first `before`."""
    array = node.array
    kept = [d for d in range(len(array.dims)) if d not in contracting and d not in batch]
    free = tuple(d for d in array.long_order if d in kept)
    summed = tuple(d for d in array.long_order if d in contracting)
    if array.long_order not in (free + summed, summed + free):
        raise LeftAlone("its layouts are not those of matrices")
    return _Matrix(
        node,
        rows=math.prod(array.dims[d] for d in free),
        is_row_major=array.long_order == free + summed,
        free=tuple(before + kept.index(d) for d in free),
        summed=tuple(list(contracting).index(d) for d in summed),
    )


def _best(matrix: _Matrix, reader: Node, *, is_weight: bool) -> Source:
    found = [
        source
        for source in sources.trace_from(sources.start(matrix.node, (), is_weight), matrix.slow)
        if source.is_exact
        and source.type in _OPERAND_TYPES
        and (is_weight or source.index is None)
        and matrix.fits_bytes(source)
    ]

    def cost(source: Source) -> tuple[int, int, int]:
        size, copies, loops = sources.cost(source)
        return size, copies + (not is_weight and not matrix.is_row_major_in(source)), loops

    if best := sources.cheapest(found, reader, cost):
        return best
    raise LeftAlone("XLA has fused it with other work")


def _dequantized(matrix: _Matrix, reader: Node) -> tuple[Source, scaled.Scale] | None:
    """Multiplying by codes and scales skips the rounding of their product, as XLA itself may."""
    if compiling.keeps_roundings():
        return None
    k, found = matrix.node.array.size // matrix.rows, {}
    for codes, scale in scaled.weights(matrix.node, matrix.slow, reader):
        along_k = scale.counts[2 if matrix.is_row_major_in(codes) else 1]
        if matrix.fits_bytes(codes) and (along_k == 1 or k // along_k >= _SHORTEST_BLOCK):
            found[codes] = scale
    best = sources.cheapest(list(found), reader)
    return None if best is None else (best, found[best])


def rewrite(node: Node, how: Plan, fetcher: Fetcher) -> Node:
    home, problem = node.home, how.problem
    m, n, k = problem.m, problem.n, problem.k
    a, b = fetcher.fetch(how.a), fetcher.fetch(how.b)
    index = fetcher.fetch_index(how.b, node)
    a = (
        _transposed(a, k, m)
        if problem.transpose_a
        else home.view(a, Array.dense(how.a.type, (m, k)))
    )
    stack = (b.elements.size // (n * k),) * len(index)
    slow, fast = (n, k) if problem.transpose_b else (k, n)
    format = arrays.PACKED.get(how.b.type)
    b = home.view(
        b,
        Array.dense("u8", (*stack, slow, fast // 2))
        if format
        else Array.dense(how.b.type, (*stack, slow, fast)),
    )
    scale = [_scale(how.scale, b.array.dims, fetcher)] if how.scale else []
    attributes: Attributes = {
        "name": "dot",
        "collective": "none",
        "operands": "a b" + " b_scale" * len(scale) + " b_index" * len(index),
        "transpose_b": problem.transpose_b,
        "launch_devices": placing.devices_on_a_host(home.program),
        "why": how.why,
        "b_blocks": (0,) * len(b.array.dims) * len(scale),
        "b_format": format or "",
    }
    result = how.dot.array
    shape = Array.dense(result.type, (m, n))
    call = calls.emit(node, targets.MATMUL, [a, b, *scale, *index], shape, calls.ALONE, attributes)
    product = home.view(_transposed(call, m, n) if problem.transpose_result else call, result)
    if how.dot is not node:
        product = _rest_of(node, how.dot, product)
    home.replace(node, product)
    _round_at_once(call)
    return call


def _scale(scale: scaled.Scale, dims: Sequence[int], fetcher: Fetcher) -> Node:
    node, (_, slow, fast) = fetcher.fetch(scale.source), scale.counts
    if scale.is_transposed and min(slow, fast) > 1:
        node = _transposed(node, fast, slow)
    return node.home.view(node, Array.dense(scale.source.type, scale.counts[-len(dims) :]))


def _transposed(node: Node, rows: int, columns: int) -> Node:
    type = node.array.type
    matrix = node.home.view(node, Array.dense(type, (rows, columns)))
    copy = fusions.apply("copy", matrix, replace(matrix.array, order=(1, 0)))
    return node.home.view(copy, Array.dense(type, (columns, rows)))


def _rest_of(fusion: Node, dot: Node, product: Node) -> Node:
    """What the fusion makes of its dot."""
    inner = dot.home.root
    while inner.opcode == "bitcast":
        inner = inner.operands[0]
    if inner is dot and fusion.array.type == dot.array.type:
        return fusion.home.view(product, fusion.array)
    return fusions.extract(dot.home.root, {dot: product})


def _round_at_once(call: Node) -> None:
    """XLA's dots of narrow floats give f32, which it then rounds. The call can do that itself."""
    if call.array.type == "f32" and (found := calls.conversion_after(call)):
        fusion, types = found
        if fusion.array.type in _RESULT_TYPES and types == {"f32", fusion.array.type}:
            call.set_type_like(fusion)
            call.home.replace(fusion, call.home.view(call, fusion.array))
