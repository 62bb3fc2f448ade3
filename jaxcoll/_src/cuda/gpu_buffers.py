"""Symmetric buffers on GPUs: the functions that `_native` has for them on the CPU."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxcoll._src.core import jax_private
from jaxcoll._src.cuda import extension, gpus
from jaxcoll._src.cuda.gpus import Region, ordinal


@dataclass
class _Lease:
    """What this process holds of one buffer."""

    owned: list[Region]
    others: set[int]  # the other processes, which map what this one owns
    imports: list[tuple[int, int]] = field(default_factory=list)  # ordinal and address


_live: dict[int, _Lease] = {}
_freed: dict[int, _Lease] = {}  # freed here, but maybe still mapped by other processes


def _farewell(buffer: int, owner: int, process: int) -> str:
    """The key that `process` sets once it has unmapped `owner`'s part of a buffer."""
    return f"jaxcoll/cuda/unmapped/{owner}/{buffer}/{process}"


def _deallocate(regions: Sequence[Any]) -> None:
    for region in map(Region._make, regions):
        extension.native().deallocate(region.ordinal, region.address)


def _collect() -> None:
    """CUDA forbids freeing memory that another process still maps."""
    store = jax_private.key_value_store()
    for buffer, lease in list(_freed.items()):
        for process in list(lease.others):
            key = _farewell(buffer, jax.process_index(), process)
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # not there yet
                store.key_value_try_get(key)
                lease.others.remove(process)
                store.key_value_delete(key)
        if not lease.others:
            _deallocate(_freed.pop(buffer).owned)


@dataclass(frozen=True)
class Memory:
    mesh: Mesh

    def allocate_blocks(self, count: int, nbytes: int, *sharing: int) -> list[Region]:
        """A zeroed block for each local device."""
        native, devices = extension.native(), self.mesh.local_devices
        with gpus.lock, contextlib.ExitStack() as undo:
            _collect()
            blocks = []
            for device in devices:
                address = native.allocate(ordinal(device), native.WINDOW_BYTES + nbytes)
                undo.callback(native.deallocate, ordinal(device), address)
                blocks.append(Region.of(device, address))
            undo.pop_all()
        return blocks

    def discard_blocks(self, blocks: Sequence[Region]) -> None:
        _deallocate(blocks)

    def register_buffer(
        self, buffer: int, nbytes: int, ids: Sequence[int], blocks: Mapping[int, Any]
    ) -> None:
        regions = {device: Region(*block) for device, block in blocks.items()}
        owned = [region for region in regions.values() if region.is_local]
        others = {region.process for region in regions.values() if not region.is_local}
        with gpus.lock:
            lease = _live[buffer] = _Lease(owned, others)
            try:
                for device in self.mesh.local_devices:
                    windows = {}
                    for owner, region in regions.items():
                        address = region.map_on(device)
                        windows[gpus.seats()[owner]] = address
                        if not region.is_local:
                            lease.imports.append((ordinal(device), address))
                    extension.native().add_buffer(ordinal(device), buffer, nbytes, windows)
            except RuntimeError as error:
                self.free_buffer(buffer, ids)
                raise jax.errors.JaxRuntimeError(f"jaxcoll: symmetric_zeros: {error}") from None

    def free_buffer(self, buffer: int, ids: Sequence[int]) -> None:
        native = extension.native()
        with gpus.lock:
            if (lease := _live.pop(buffer, None)) is None:
                return
            for device in self.mesh.local_devices:
                native.remove_buffer(ordinal(device), buffer)
            for gpu, address in lease.imports:
                native.end_import(gpu, address)
            for owner in lease.others:
                key = _farewell(buffer, owner, jax.process_index())
                jax_private.key_value_store().key_value_set(key, "unmapped")
            _freed[buffer] = lease
            _collect()

    def read_buffer(self, buffer: int, device_id: int, to: np.ndarray) -> None:
        native = extension.native()
        # Any of them may be putting into this one.
        failures = [native.drain(ordinal(device)) for device in self.mesh.local_devices]
        for failure in filter(None, failures):
            raise RuntimeError(f"an earlier call failed: {failure}")
        (device,) = (device for device in self.mesh.local_devices if device.id == device_id)
        native.read_buffer(ordinal(device), buffer, to)
