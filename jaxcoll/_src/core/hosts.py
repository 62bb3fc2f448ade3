"""Connects the processes of a host, and tells them when this one ends."""

import atexit
import contextlib
import hashlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcoll import _native
from jaxcoll._src.core import jax_private, settings

_POLL_MILLISECONDS = 250

_hosts: dict[int, str] = {}  # by process index; empty until `initialize` has connected them
_exchanges: Counter[str] = Counter()


def initialize() -> None:
    """Finds the processes that share this host, and maps their memory.

    Call it once in every process, after `jax.distributed.initialize`. It does nothing in a single
    process, or when repeated.
    """
    settings.load()
    if _hosts or jax_private.key_value_store() is None or jax.process_count() == 1:
        return
    everyone = range(jax.process_count())
    me = jax.process_index()

    def introduce() -> dict[str, Any]:
        devices = [device.id for device in jax.local_devices() if device.platform == "cpu"]
        address = _native.publish(me, devices)
        return {"host": _host_identity(), "protocol": _native.PROTOCOL_VERSION, "address": address}

    cards = exchange("initialize", everyone, introduce)

    def connect() -> None:
        for process, card in cards.items():
            if card["protocol"] != _native.PROTOCOL_VERSION:
                raise RuntimeError(f"process {process} has another version of jaxcoll")
            if process != me and card["host"] == cards[me]["host"]:
                pid, fd, endpoints = card["address"]
                _native.connect(process, pid, fd, {int(id): at for id, at in endpoints.items()})

    # Also keeps every process alive until the others have opened its heap.
    exchange("initialize", everyone, connect)
    _hosts.update({process: card["host"] for process, card in cards.items()})
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)  # so as to run before jax.distributed waits for the other processes


def _host_identity() -> str:
    """Equal in processes that can open each other's memory, unless JAXCOLL_HOST parts them."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{boot} {namespace} {os.geteuid()} {os.environ.get('JAXCOLL_HOST', '')}"


def share_a_host(op: str, processes: Iterable[int]) -> bool:
    processes = set(processes)
    if len(processes) > 1 and not _hosts:
        raise ValueError(
            f"{op}: the group spans the processes {sorted(processes)}. Call jaxcoll.initialize() "
            "in every process first, after jax.distributed.initialize"
        )
    return len({_hosts.get(process) for process in processes}) == 1


def _is_neighbour(process: int) -> bool:
    return process != jax.process_index() and _hosts.get(process, "") == _hosts.get(
        jax.process_index()
    )


def exchange(op: str, processes: Iterable[int], produce: Callable[[], Any]) -> dict[int, Any]:
    """Gives each of `processes` what `produce` returns in all of them, or raises in all."""
    members = sorted(set(processes))
    try:
        mine = {"value": produce()}
    except RuntimeError as error:
        mine = {"error": str(error)}
    replies = {members[0]: mine} if len(members) == 1 else _swap(op, members, mine)
    for process, reply in replies.items():
        if "error" in reply:
            where = f" in process {process}" if len(members) > 1 else ""
            raise jax.errors.JaxRuntimeError(f"jaxcoll: {op}{where}: {reply['error']}")
    return {process: reply["value"] for process, reply in replies.items()}


def _swap(op: str, members: list[int], mine: Any) -> dict[int, Any]:
    store = jax_private.key_value_store()
    topic = "jaxcoll/" + hashlib.sha256(f"{op}{members}".encode()).hexdigest()[:16]
    turn = _exchanges[topic]
    _exchanges[topic] += 1
    store.key_value_set(f"{topic}/{turn}/{jax.process_index()}", json.dumps(mine))
    replies = {
        process: json.loads(_fetch(op, f"{topic}/{turn}/{process}", process)) for process in members
    }
    if turn > 0:  # everyone has moved on from the last turn
        store.key_value_delete(f"{topic}/{turn - 1}/{jax.process_index()}")
    return replies


def _fetch(op: str, key: str, process: int) -> str:
    """Waits in short steps, so as to notice Ctrl-C and a peer's end."""
    timeout = settings.load().timeout
    deadline = time.monotonic() + timeout
    while True:
        end = _native.obituary(process) if _is_neighbour(process) else None
        try:
            return jax_private.key_value_store().blocking_key_value_get(key, _POLL_MILLISECONDS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        if end or time.monotonic() > deadline:
            cause = end or (
                f"timed out after {timeout:g} s (JAXCOLL_TIMEOUT) waiting for process {process} "
                "to make the same call"
            )
            raise jax.errors.JaxRuntimeError(f"jaxcoll: {op}: {cause}")


def _finish_launches() -> None:
    """A device runs its launches in order, so one more on each ends after all the others."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), "local")
    sharding = jax.NamedSharding(mesh, jax.P("local"))
    with jax.set_mesh(mesh):
        # Long enough not to be run inline, ahead of the queue.
        fence = jax.device_put(np.zeros(4096 * mesh.size, np.float32), sharding)
        jax.jit(jax.numpy.negative)(fence).block_until_ready()


@atexit.register
def _at_exit() -> None:
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if _hosts and error is None:
        # Dispatch is asynchronous, and a peer may want a result that this process never looked at.
        _native.begin_exit()
        with contextlib.suppress(jax.errors.JaxRuntimeError, KeyboardInterrupt):
            _finish_launches()
    words = f"raised {type(error).__name__}: {error}" if error else "has exited"
    _native.end_exit(words.encode("ascii", "backslashreplace").decode())
