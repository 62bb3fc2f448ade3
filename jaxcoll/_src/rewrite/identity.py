"""Names a program and its calls in the same way in every process, and writes that into the calls.

Programs of a correct job may differ in nearly everything but their collectives: one process's
constant removes an addition, and another process alone has a callback. So only the collectives
count. xla_ffi/protocol/identity.h reads the marks.
"""

import hashlib
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxcoll._src.rewrite import hlo, order, schema

# These need no partner in the peer's program, or no peer.
_UNPAIRED = re.compile(
    r"jaxcoll_(v\d+_(put|get|fetch_add|signal|wait|send|recv|check|ragged_dot)"
    r"|begin|end|gate_end|callback)"
)
# Programs stored by earlier versions have this attribute, and the same ones traced now do not.
_SITE = re.compile(r', site = "\w*"')
_TENSOR = re.compile(r"dense<([^>]*)> : tensor<(\d+)xi64>")
_PACKAGE = bytes(Path(__file__).parents[2]) + b"/"


Call = tuple[schema.Computation, schema.Instruction]


def find_calls(module: schema.Module) -> Iterator[Call]:
    """Those of ours that have a group."""
    for computation in module.computations:
        for instruction in computation.instructions:
            is_ours = instruction.custom_call_target.startswith("jaxcoll_")
            if is_ours and "devices = array<i64:" in _plain_config(module, instruction):
                yield computation, instruction


def mark_calls(module: schema.Module) -> list[Call]:
    """Gives each of `find_calls` the attributes `signature`, `digest` and `call`."""
    calls = list(find_calls(module))
    callers = {computation.id: computation for computation, _ in calls}
    shapes = {i.id: i.shape for caller in callers.values() for i in caller.instructions}
    kinds = {call.id: _kind(module, call, shapes) for _, call in calls}
    signature = _hash(repr(sorted(filter(None, kinds.values())))) | 1
    # Gates run one after the other, as XLA's collectives do, and so need no numbers.
    numbered = {call.id: call for _, call in calls if kinds[call.id] and order.is_op(call)}
    digest = _instructions(module) << 32 | _sources(module, numbered.values())
    digest -= digest >> 63 << 64  # as a signed number
    numbers = _number(module, {id: kinds[id] for id in numbered})
    for _, call in calls:
        number = _hash(f"{numbers.get(call.id, 0)} {kinds[call.id]}")
        marks = f", signature = {signature} : i64, digest = {digest} : i64, call = {number} : i64}}"
        hlo.set_config(call, hlo.config_of(module, call).rstrip().removesuffix("}") + marks)
    return calls


def schedule_alike(module: schema.Module) -> None:
    """For a program of several processes."""
    paired = {c.id for _, c in find_calls(module) if not _UNPAIRED.fullmatch(c.custom_call_target)}
    if len(paired) > 1:
        order.schedule(module, [i.id for i in order.in_order_of_use(module)], paired)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _kind(module: schema.Module, call: schema.Instruction, shapes: Mapping[int, Any]) -> str:
    """Equal for collectives that look alike. Empty for other calls."""
    if _UNPAIRED.fullmatch(call.custom_call_target):
        return ""
    arrays = (*(shapes[id] for id in call.operand_ids), *(call.shape.tuple_shapes or [call.shape]))
    types = [(array.element_type, *array.dimensions) for array in arrays]
    return f"{call.custom_call_target} {types} {_plain_config(module, call)}"


def _plain_config(module: schema.Module, call: schema.Instruction) -> str:
    """The attributes, spelled alike whether or not the program has been stored."""

    def as_array(tensor: re.Match[str]) -> str:
        values, size = tensor[1], int(tensor[2])
        if values.startswith('"0x'):
            values = str(np.frombuffer(bytes.fromhex(values[3:-1]), "<i8").tolist())
        elif not values.startswith("["):
            values = f"[{', '.join([values] * size)}]"
        return f"array<i64: {values[1:-1]}>" if size else "array<i64>"

    return _TENSOR.sub(as_array, _SITE.sub("", hlo.config_of(module, call)))


def _number(module: schema.Module, kinds: Mapping[int, str]) -> dict[int, int]:
    """For each call's id, how many of its kind come before it."""
    counts = {kind: itertools.count() for kind in kinds.values()}
    has_look_alikes = len(counts) < len(kinds)
    ids = (i.id for i in order.in_order_of_use(module)) if has_look_alikes else kinds
    return {id: next(counts[kinds[id]]) for id in ids if id in kinds}


def _instructions(module: schema.Module) -> int:
    crc = 0
    for computation in module.computations:
        for instruction in computation.instructions:
            crc = zlib.crc32(instruction.opcode.encode() + instruction.literal, crc)
    return crc


def _sources(module: schema.Module, calls: Iterable[schema.Instruction]) -> int:
    """A hash of the places where the user's code calls the ops."""
    index, places = module.stack_frame_index, set()
    for frame_id in {call.metadata.stack_frame_id for call in calls}:
        while frame_id:  # ids count from 1
            frame = index.stack_frames[frame_id - 1]
            place = index.file_locations[frame.file_location_id - 1]
            file = index.file_names[place.file_name_id - 1]
            if not file.startswith(_PACKAGE):
                places.add((file, place.line, place.column))
                break
            frame_id = frame.parent_frame_id
    return zlib.crc32(repr(sorted(places)).encode())
