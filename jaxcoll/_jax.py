"""Every use of JAX's private modules."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from jax._src import config, dispatch, distributed, effects
from jax.extend.core import Effect, Primitive

# Brackets each compilation, and each load from the persistent cache, in jax.monitoring.
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def tracks_varying_axes() -> bool:
    return config._check_vma.value


def untracked_varying_axes() -> AbstractContextManager[Any]:
    return config._check_vma(False)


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
