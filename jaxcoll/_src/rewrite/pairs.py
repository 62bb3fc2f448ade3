"""Joins a product and the collective beside it into one of the fused ops."""

import math
from collections.abc import Sequence

from jaxcoll._src.hlo import sharing, targets
from jaxcoll._src.hlo.arrays import Array
from jaxcoll._src.hlo.attributes import Attributes
from jaxcoll._src.hlo.graph import Node
from jaxcoll._src.rewrite import calls
from jaxcoll._src.rewrite.collectives import Collective


def fuse(products: Sequence[Node], collectives: Sequence[Collective]) -> None:
    """A product joins the sum that alone reads it, or else the gather that feeds only it."""
    is_product = set(products).__contains__
    sums = {c.call: c for c in collectives if c.plan.kind == "sum"}
    for product in products:
        if (consumer := calls.sole_consumer(product)) in sums:
            _sum_after(product, sums[consumer])
    for gather in collectives:
        consumer = calls.sole_consumer(gather.call)
        if gather.plan.opcode == "all-gather" and consumer and is_product(consumer):
            _gather_before(consumer, gather)


def _cut(whole: Array, collective: Collective, width: int) -> tuple[tuple[int, ...], int] | None:
    """The collective's larger array in rows of `width`: the leading dimensions, and the cut one."""
    inner = math.prod(whole.dims[collective.dimension :])
    outer = whole.size // inner
    if inner == width:
        return (outer,), 1
    if inner % (width * collective.plan.ranks):
        return None
    return ((outer, inner // width), 1) if outer > 1 else ((inner // width,), 0)


def _divided(dims: Sequence[int], dimension: int, ranks: int) -> list[int]:
    return [size // ranks if d == dimension else size for d, size in enumerate(dims)]


def _sum_after(product: Node, total: Collective) -> None:
    home, (a, *weight) = total.call.home, product.operands[1:]
    (m, n), type = product.array.dims, product.array.type
    is_scattered = total.dimension >= 0
    cut = _cut(total.call.operands[1].array, total, n) if is_scattered else ((m,), 0)
    if cut is None or type == "f16" or not _can_read([a, *weight], total.call):
        return
    rows, dimension = cut
    dims = _divided((*rows, n), dimension, total.plan.ranks if is_scattered else 1)
    a = home.view(a, Array.dense(a.array.type, (*rows, a.array.dims[-1])))
    attributes: Attributes = {
        "name": f"dot + {total.plan.opcode}",
        "collective": "reduce_scatter" if is_scattered else "all_reduce",
        "dimension": dimension,
        "partial_dtype": "bfloat16" if type == "bf16" else "float32",
    }
    _join(total.call, product, total, [a, *weight], Array.dense(type, dims), attributes)
    home.remove(product)


def _gather_before(product: Node, gather: Collective) -> None:
    home, (a, *weight) = gather.call.home, product.operands[1:]
    part, whole = gather.call.operands[1], a
    while whole.opcode == "bitcast":
        whole = whole.operands[0]
    k, (_, n) = a.array.dims[-1], product.array.dims
    cut = _cut(gather.call.array, gather, k) if whole is gather.call else None
    if cut is None or not _can_read([part], product):
        return
    rows, dimension = cut
    dims = _divided((*rows, k), dimension, gather.plan.ranks)
    part = home.view(part, Array.dense(a.array.type, dims))
    attributes: Attributes = {
        "name": "all-gather + dot",
        "collective": "all_gather",
        "dimension": dimension,
    }
    result = Array.dense(product.array.type, (*rows, n))
    _join(product, product, gather, [part, *weight], result, attributes)
    home.remove(gather.call)


def _can_read(operands: Sequence[Node], reader: Node) -> bool:
    """The earlier call's operands are now read as late as the later call runs."""
    return all(sharing.can_read(operand, reader) for operand in operands)


def _join(
    later: Node,
    product: Node,
    collective: Collective,
    operands: Sequence[Node],
    result: Array,
    attributes: Attributes,
) -> None:
    placement = collective.plan.placement
    marks = {name: collective.call.attributes[name] for name in ("is_guest", "call")}
    attributes = {**product.attributes, **vars(placement), **marks, **attributes}
    call = calls.emit(later, targets.MATMUL, operands, result, placement, attributes)
    later.home.replace(later, later.home.view(call, later.array))
