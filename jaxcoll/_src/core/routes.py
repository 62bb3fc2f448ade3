"""Chooses between the native handlers and lax, and registers the handlers."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, Mesh

from jaxcoll import _native
from jaxcoll._src.core import hosts, jax_private, settings
from jaxcoll._src.core.groups import Group
from jaxcoll._src.cuda import backend as cuda

NATIVE_PLATFORMS = ("cpu", "cuda")


@dataclass(frozen=True)
class Placement:
    """By position in the mesh, row-major."""

    devices: tuple[int, ...]
    group_of: tuple[int, ...]
    rank_of: tuple[int, ...]


@dataclass(frozen=True)
class Use:
    """One use of a primitive, as it is being lowered."""

    primitive: str
    has_lax_form: bool
    operands: Sequence[ShapedArray]
    params: Mapping[str, Any]
    mesh: Mesh | AbstractMesh | None
    platform: str

    @property
    def group(self) -> Group:
        return self.params["group"]


def place(group: Group, mesh: Mesh | None) -> Placement:
    if mesh is None:
        ids = tuple(device.id for device in jax.devices())
        return Placement(ids, (0,) * len(ids), tuple(range(len(ids))))
    group_of, rank_of = group.layout(mesh)
    ids = tuple(device.id for device in mesh.devices.flat)
    return Placement(ids, tuple(group_of.tolist()), tuple(rank_of.tolist()))


def _obstacle(group: Group, mesh: Mesh | AbstractMesh | None, platform: str) -> str | None:
    """Why the native handlers cannot serve this group, if they cannot."""
    if platform not in NATIVE_PLATFORMS:
        return "there are native handlers only for CPU and CUDA"
    if mesh is None:
        # Its peers are traced, so whether they share the host is known only at run time.
        hosts.share_a_host(group.op, range(jax.process_count()))
        return None
    if not isinstance(mesh, Mesh):
        return "the mesh is abstract; give shard_map a concrete one, or use jax.set_mesh"
    group_of, _ = group.layout(mesh)
    if (largest := np.bincount(group_of).max()) > _native.MAX_RANKS:
        return f"a group of {largest} ranks is over the limit of {_native.MAX_RANKS}"
    owners = np.array([device.process_index for device in mesh.devices.flat])
    # All groups decide alike, since all processes must compile the same program.
    if not all(
        hosts.share_a_host(group.op, owners[group_of == index].tolist())
        for index in np.unique(group_of)
    ):
        return f"the group along {group.axes} spans hosts, which share no memory"
    return None


def is_native(use: Use) -> bool:
    group = use.group
    if use.has_lax_form and group.backend == "lax":
        return False
    reason = _obstacle(group, use.mesh, use.platform)
    if use.platform == "cuda":
        has_kernel = cuda.has_kernel(use.primitive, use.operands, use.params)
        is_trusted = cuda.HAS_RUN_ON_A_GPU or group.backend == "native"
        if use.has_lax_form and not (has_kernel and is_trusted):
            return False
        reason = reason if has_kernel else "it is not supported on CUDA"
    if reason is None:
        return True
    if not use.has_lax_form:
        raise ValueError(f"{group.op}: {reason}, and this op has no lax form")
    if group.backend == "native":
        raise ValueError(f"{group.op}: JAXCOLL_BACKEND=native, but {reason}. Use auto or lax")
    return False


class _Compilations:
    """Restarts the numbering of call sites, by which processes match calls, for each program."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0

    def on_start(self, event: str, value: float, **details: Any) -> None:
        self._count(event, 1)

    def on_end(self, event: str, duration_secs: float, **details: Any) -> None:
        self._count(event, -1)

    def _count(self, event: str, change: int) -> None:
        if event != jax_private.COMPILE_EVENT:
            return
        with self._lock:
            before, self._running = self._running, max(self._running + change, 0)
            if before == 0 or self._running == 0:
                _native.restart_ordinals()


def _register() -> None:
    for name, handler in _native.targets().items():
        jax.ffi.register_ffi_target(name, {"instantiate": handler, "execute": handler}, "cpu")
    compilations = _Compilations()
    jax.monitoring.register_scalar_listener(compilations.on_start)
    jax.monitoring.register_event_duration_secs_listener(compilations.on_end)
    with contextlib.suppress(ValueError):  # the first op reports it, which an import should not
        settings.load()


_register()
