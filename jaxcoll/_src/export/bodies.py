"""Exports the function inside a shard_map on its own.

JAX cannot specialize symbolic shapes within a shard_map, but can in a module that one calls. So the
per-device function becomes such a module, lowered as if it were inside already.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.export import DisabledSafetyCheck, Exported
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import Mesh

from jaxcoll import _native
from jaxcoll._src.core import jax_private


def witness(x: Any) -> jax.ShapeDtypeStruct:
    """An empty array with the global shape of `x` in it, from which JAX solves the symbols."""
    return jax.ShapeDtypeStruct((0, *x.shape), np.int32)


def export_body(
    name: str,
    jaxpr: ClosedJaxpr,
    trees: tuple[Any, Any],
    witnesses: Sequence[jax.ShapeDtypeStruct],
    mesh: Mesh,
    check_vma: bool,
) -> Exported:
    """The result takes the witnesses, and the arguments as one tree."""
    in_tree, out_tree = trees

    def body(shapes: Any, arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        return out_tree.unflatten(_body_p.bind(*leaves, body=jaxpr, mesh=mesh, check_vma=check_vma))

    body.__name__ = name
    local = in_tree.unflatten(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jaxpr.in_avals)
    allowed = [DisabledSafetyCheck.custom_call(target) for target in _native.targets()]
    with jax.set_mesh(None):
        return jax.export.export(jax.jit(body), disabled_checks=allowed)(list(witnesses), local)


def _abstract(*_: ShapedArray, body: ClosedJaxpr, **params: Any) -> Any:
    results = [ShapedArray(y.shape, y.dtype) for y in body.out_avals]
    return results, jax_private.real_effects(body.effects)


def _lowering(
    ctx: mlir.LoweringRuleContext, *operands: Any, body: ClosedJaxpr, mesh: Mesh, check_vma: bool
) -> Any:
    ctx = ctx.replace(avals_in=body.in_avals, avals_out=body.out_avals)
    with jax_private.lowering_in_shard_map(ctx, mesh, check_vma) as inside:
        return mlir.lower_fun(lambda *args: jaxpr_as_fun(body)(*args))(inside, *operands)


_body_p = Primitive("jaxcoll_exported_body")
_body_p.multiple_results = True
_body_p.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_body_p, _lowering)


def move_to(exported: Exported, devices: Sequence[int]) -> Exported:
    """Replaces the table of device ids that each custom call carries."""

    def visit(operation: ir.Operation) -> ir.WalkResult:
        attributes = operation.attributes
        is_call = operation.name == "stablehlo.custom_call"
        if is_call and ir.StringAttr(attributes["call_target_name"]).value in _native.targets():
            entries: Any = ir.DictAttr(attributes[jax_private.FFI_ATTRIBUTES])
            config = {entry.name: entry.attr for entry in entries}
            if "launch_devices" in config:  # a call without a group has no table
                return ir.WalkResult.ADVANCE
            config["devices"] = ir.DenseI64ArrayAttr.get(list(devices))
            attributes[jax_private.FFI_ATTRIBUTES] = ir.DictAttr.get(config)
        return ir.WalkResult.ADVANCE

    return jax_private.edit_module(exported, visit)
