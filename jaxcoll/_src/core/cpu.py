"""The CPU back end: registers its handlers. xla_ffi/cpu/ops has a kernel for every op."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from jaxcoll import _native
from jaxcoll._src.core import jax_private, routes, settings
from jaxcoll._src.core.groups import Group


def why_no_kernel(use: routes.Use) -> str | None:
    return None


def prepare(group: Group, mesh: Mesh) -> None:
    """The handlers are ready from the import on."""


def workspace(
    target: str, operands: Sequence[Any], results: Sequence[Any], attributes: Any, ranks: int
) -> list[tuple[tuple[int, ...], Any]]:
    """The handlers take their working memory themselves."""
    return []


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
