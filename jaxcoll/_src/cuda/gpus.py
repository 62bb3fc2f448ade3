"""Gives this process's GPUs their heaps, and maps those of their peers on the host."""

import atexit
import functools
import sys
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxcoll import _version
from jaxcoll._src.core import hosts
from jaxcoll._src.cuda import extension

lock = threading.RLock()  # JAX may lower programs on several threads
opened: dict[Any, "Region"] = {}  # the heap of each local device that has one
_addresses: dict[tuple[int, ...], dict[int, Any]] = {}  # by the processes that exchanged them
_connected: set[tuple[int, int]] = set()


class Region(NamedTuple):
    """Memory on one GPU. It travels between processes as JSON."""

    process: int
    ordinal: int  # CUDA's number for the GPU, in that process
    address: int  # likewise
    handle: str  # for other processes

    @classmethod
    def of(cls, device: Any, address: int) -> "Region":
        is_alone = jax.process_count() == 1  # and then needs no IPC, which some hosts lack
        handle = "" if is_alone else extension.native().export_memory(ordinal(device), address)
        return cls(device.process_index, ordinal(device), address, handle)

    @property
    def is_local(self) -> bool:
        return self.process == jax.process_index()

    def map_on(self, device: Any) -> int:
        """Its address for the kernels of a local device."""
        if not self.is_local:
            return extension.native().import_memory(ordinal(device), self.handle)
        extension.native().reach(ordinal(device), self.ordinal)
        return self.address


def is_gpu(device: Any) -> bool:
    return device.platform == "gpu"


def ordinal(device: Any) -> int:
    return device.local_hardware_id


def _is_near(process: int) -> bool:
    try:
        return hosts.share_a_host("", [process, jax.process_index()])
    except ValueError:  # without `initialize`, a process has only its own GPUs
        return False


@functools.cache
def seats(client: Any) -> dict[int, int]:
    """By device id: a numbering of the host's GPUs that all its processes share."""
    near = sorted(device.id for device in client.devices() if _is_near(device.process_index))
    return {device: seat for seat, device in enumerate(near)}


def neighbours(op: str, mesh: Mesh) -> list[Any]:
    """The devices of `mesh` on this host."""
    near = [device for device in mesh.devices.flat if _is_near(device.process_index)]
    if any(device.id not in seats(device.client) for device in near):
        raise ValueError(f"{op}: call jaxcoll.initialize() before the first op on a GPU")
    return near


def open_gpus(devices: Iterable[Any]) -> None:
    with lock:
        for device in devices:
            if device not in opened:
                host = seats(device.client)
                heap = extension.native().open_gpu(
                    ordinal(device), device.id, host[device.id], len(host)
                )
                opened[device] = Region.of(device, heap)


def _introduce(devices: list[Any]) -> dict[str, Any]:
    open_gpus(devices)
    bus_id = extension.native().bus_id
    gpus = [(d.id, opened[d], bus_id(ordinal(d))) for d in devices]
    return {"version": _version.__version__, "seats": list(seats(devices[0].client)), "gpus": gpus}


def _exchange_addresses(op: str, mesh: Mesh, near: list[Any]) -> dict[int, Any]:
    processes = tuple(sorted({device.process_index for device in near}))
    if len(processes) == 1:
        return hosts.exchange(op, processes, lambda: _introduce(mesh.local_devices))
    # Processes need not lower equally often, so they exchange all their GPUs' addresses once.
    if processes not in _addresses:
        mine = mesh.local_devices[0].client.local_devices()
        _addresses[processes] = hosts.exchange("CUDA set-up", processes, lambda: _introduce(mine))
    return _addresses[processes]


def connect(op: str, mesh: Mesh) -> None:
    """Lets each local device of `mesh` reach the heaps of the others on this host."""
    native = extension.native()
    near = neighbours(op, mesh)
    with lock:
        pairs = [(d, p) for d in mesh.local_devices for p in near if (d.id, p.id) not in _connected]
        if not pairs:
            return
        addresses = _exchange_addresses(op, mesh, near)
        mine = addresses[jax.process_index()]
        for process, theirs in addresses.items():
            if (theirs["version"], theirs["seats"]) != (mine["version"], mine["seats"]):
                raise ValueError(
                    f"{op}: process {process} has another version of jaxcoll, "
                    "or used a GPU before jaxcoll.initialize()"
                )
        gpus = {id: (Region(*heap), bus) for c in addresses.values() for id, heap, bus in c["gpus"]}
        for device, peer in pairs:
            heap, bus = gpus[peer.id]
            try:
                address = heap.map_on(device)
            except RuntimeError as error:
                raise jax.errors.JaxRuntimeError(
                    f"jaxcoll: {op}: device {device.id} cannot reach device {peer.id}: {error}"
                ) from None
            has_atomics = native.has_atomics(ordinal(device), bus)
            seat = seats(device.client)[peer.id]
            native.connect(ordinal(device), peer.id, seat, address, has_atomics)
            _connected.add((device.id, peer.id))


@atexit.register
def _report_deferred_failures() -> None:
    for device in opened:
        if failure := extension.native().drain(ordinal(device)):
            print(f"jaxcoll: a call on {device} failed: {failure}", file=sys.stderr)
