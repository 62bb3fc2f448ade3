"""Reads the shardings in arrays' types, which they have along a mesh's explicit axes."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Axes = tuple[Hashable, ...]  # those over which one dimension is sharded


def axes_of(spec: PartitionSpec, ndim: int) -> list[Axes]:
    entries = [*spec, *[None] * (ndim - len(spec))]
    return [() if e is None else tuple(e) if isinstance(e, tuple) else (e,) for e in entries]


def spec_of(axes: Sequence[Axes]) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in axes))


def shard_count(mesh: Any, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _type(x: Any) -> Any:
    return x if isinstance(x, ShapedArray) else jax.typeof(x)


def explicit_axes(x: Any) -> list[Axes]:
    """For each dimension of an array or a type."""
    aval = _type(x)
    return axes_of(aval.sharding.spec.update(unreduced=frozenset(), reduced=frozenset()), aval.ndim)


def is_explicit(*arrays: Any) -> bool:
    return any(any(explicit_axes(x)) for x in arrays)


def mesh_of(*arrays: Any) -> AbstractMesh:
    """That of the context, or else of the arrays. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh(), *(_type(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def free_axes(mesh: Any) -> Axes:
    """Those along which an array here may be sharded."""
    manual = mesh.manual_axes
    return tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis not in manual)


def automatically(
    function: Callable[..., Any], arrays: Sequence[Any], specs: Any, like: Any = None
) -> Any:
    """Calls a function that does not care for explicit shardings. Its results get `specs`.

    `like` is an array on the same mesh, in case the arguments are on none.
    """
    mesh = mesh_of(*arrays, *jax.tree.leaves(like))
    if not is_explicit(*arrays) and not any(map(any, jax.tree.leaves(specs))):
        return function(*arrays)
    wanted = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=wanted)(*arrays)
