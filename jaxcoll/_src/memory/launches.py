"""Waits for the launches that may use a symmetric buffer, whichever thread made them.

JAX keeps a token for the latest launch with effects, but only in the thread that made it.
"""

import logging
import threading
from collections.abc import Hashable

import jax

from jaxcoll._src.core import jax_private

_log = logging.getLogger("jaxcoll")


class _Launcher:
    """A thread that has passed a buffer to JAX."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.tokens = jax_private.launches_of_this_thread()
        self.kinds: set[Hashable] = set()
        self.reported: list[object] = []

    def finish(self) -> jax.errors.JaxRuntimeError | None:
        """Returns each failure once."""
        tokens, failure = self.tokens(), None
        for token in tokens:
            try:
                token.block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                if not any(token is earlier for earlier in self.reported):
                    failure = failure or error
        self.reported = tokens
        return failure


_launchers: set[_Launcher] = set()
_local = threading.local()


def _this_thread() -> _Launcher:
    if not hasattr(_local, "launcher"):
        _local.launcher = _Launcher()
        _launchers.add(_local.launcher)
    return _local.launcher


def note_thread(kind: Hashable) -> None:
    """This thread may be about to launch a program on a buffer of this kind."""
    _this_thread().kinds.add(kind)


def finish(op: str, kind: Hashable) -> jax.errors.JaxRuntimeError | None:
    """Returns the error of a failed launch, unless the caller may have handled that already."""
    me, unseen = _this_thread(), None
    for launcher in list(_launchers):
        if launcher is not me and kind not in launcher.kinds:
            continue
        has_ended = not launcher.thread.is_alive()
        if failure := launcher.finish():
            if launcher is me:
                _log.warning("jaxcoll: %s: an earlier launch failed: %s", op, failure)
            else:
                unseen = jax.errors.JaxRuntimeError(f"jaxcoll: {op}: a launch failed: {failure}")
        if has_ended:
            _launchers.discard(launcher)
    return unseen
