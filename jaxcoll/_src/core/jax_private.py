"""Every use of JAX's private modules."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import jax
from jax._src import config, core, dispatch, distributed, effects
from jax.extend.core import Effect, Primitive
from jax.sharding import AxisType, Mesh

# Brackets each compilation, and each load from the persistent cache, in jax.monitoring.
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def tracks_varying_axes() -> bool:
    return config._check_vma.value


def untracked_varying_axes() -> AbstractContextManager[Any]:
    return config._check_vma(False)


@contextmanager
def inside_shard_map(mesh: Mesh, check_vma: bool) -> Iterator[None]:
    manual = mesh.abstract_mesh.update(axis_types=(AxisType.Manual,) * len(mesh.axis_names))
    with (
        core.extend_axis_env_nd(mesh.shape.items()),
        jax.sharding.use_abstract_mesh(manual),
        config._check_vma(check_vma),
    ):
        yield


def listed_replica_groups() -> AbstractContextManager[Any]:
    """From 0.12.2, JAX names groups by mesh axes, and then cannot specialize symbolic shapes."""
    return getattr(config, "use_rgv3", nullcontext)(False)


def real_effects(all_effects: Iterable[Effect]) -> set[Effect]:
    """Without the marks by which lax's collectives say which axes they use."""
    return {effect for effect in all_effects if not isinstance(effect, core.NamedAxisEffect)}


def allow_effect(effect: type[Effect]) -> None:
    effects.lowerable_effects.add_type(effect)
    effects.control_flow_allowed_effects.add_type(effect)


def depends_on_devices(primitive: Primitive) -> None:
    """Keeps JAX from reusing a lowering for a mesh of other devices."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def run_eagerly(primitive: Primitive) -> None:
    primitive.def_impl(partial(dispatch.apply_primitive, primitive))


def key_value_store() -> Any:
    return distributed.global_state.client
