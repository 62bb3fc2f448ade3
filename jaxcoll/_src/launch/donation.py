"""Keeps donated arguments donated on JAX 0.10.

That version forgets which results share an argument's memory whenever a pass changes a module, and
yet leaves the updates in place. So the pass ties each such pair by a call that does nothing, and
the compiled program is stored, given its table of donations back, and loaded again.
"""

import functools
import hashlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxcoll._src.core import jax_private
from jaxcoll._src.hlo import arrays, attributes, schema
from jaxcoll._src.hlo.arrays import Array
from jaxcoll._src.hlo.graph import Program

_IS_NEEDED = jax.lib.__version__.startswith("0.10.")
_TABLE = "lost_donations"


@dataclass
class _Code:
    symbols: list[bytes]
    object_files: list[bytes]


# JAX stores a loaded program without its machine code. So each that this file has loaded holds on
# to its own, and has the key in its tie.
_code: weakref.WeakValueDictionary[str, _Code] = weakref.WeakValueDictionary()


def keep(program: Program) -> None:
    """For a program that has been changed."""
    if _IS_NEEDED and program.donations:
        _edit_when_storing()
        _hide_tokens(program)
        _tie(program)


def _hide_tokens(program: Program) -> None:
    """Storing crashes on the tokens of ordered effects. JAX passes empty arrays for them anyway."""
    entry, empty = program.entry, Array.dense("pred", [0])
    tokens = [node for node in entry.parameters if node.proto.shape.element_type == schema.TOKEN]
    if not tokens:
        return
    for token in tokens:
        entry.divert(token, entry.add("after-all", token.proto.shape, [], token))
        token.set_shape(empty.shape())
    root = entry.root
    parts = [
        entry.call("jaxcoll_order", [], root, {}, empty)
        if shape.element_type == schema.TOKEN
        else entry.element(root, index)
        for index, shape in enumerate(root.proto.shape.tuple_shapes)
    ]
    entry.root = entry.tuple_of(parts, root)


def _tie(program: Program) -> None:
    entry, pairs = program.entry, []
    for number, path in program.donations.items():
        parameter, result = entry.parameters[number], entry.root
        for index in path:
            result = entry.element(result, index)
        if result.proto.shape != parameter.proto.shape:  # XLA also pairs arrays of equal size
            result = entry.add("bitcast", parameter.proto.shape, [result], result)
        pairs += [parameter, result]
    table = program.module.input_output_alias.SerializeToString().hex()
    shape = arrays.tuple_shape([parameter.proto.shape for parameter in pairs[::2]])
    tie = entry.call("jaxcoll_tie", pairs, entry.root, {_TABLE: table}, shape)
    tie.proto.custom_call_has_side_effect, tie.position = True, len(entry.nodes)
    for operand in range(len(pairs)):
        tie.proto.output_operand_aliasing.add(
            output_shape_index=[operand // 2], operand_index=operand
        )


def restore(executable: Any, load: Callable[[bytes], Any]) -> Any:
    if not _edit_when_storing.cache_info().currsize:
        return executable
    if _TABLE.encode() not in jax_private.module_of(executable)[0]:
        return executable
    stored = executable.serialize()
    compiled = _parse(stored)[1].compiled
    code = _Code(list(compiled.symbols), list(compiled.object_files))
    loaded = load(stored)
    loaded.keep_alive(_code.setdefault(_key(compiled), code))
    return loaded


@functools.cache
def _edit_when_storing() -> None:
    jax_private.intercept_storing(_completed)


def _key(compiled: Any) -> str:
    return hashlib.sha256(b"".join(compiled.object_files)).hexdigest()


def _parse(stored: bytes) -> tuple[bytes, Any]:
    """A header with its length before it, and then the message."""
    digits = next(i for i, byte in enumerate(stored) if byte < 128) + 1
    start = digits + sum(stored[i] % 128 << 7 * i for i in range(digits))
    return stored[:start], schema.Executable.FromString(stored[start:])


def _completed(stored: bytes) -> bytes:
    """With its donations if it is fresh from the compiler, and else with its machine code."""
    if b"jaxcoll_tie" not in stored:
        return stored
    header, message = _parse(stored)
    compiled, module = message.compiled, message.compiled.program.module
    instructions = (i for computation in module.computations for i in computation.instructions)
    for tie in (i for i in instructions if i.custom_call_target == "jaxcoll_tie"):
        said = attributes.Reader(module).read(tie)
        if _TABLE in said:
            module.input_output_alias.ParseFromString(bytes.fromhex(said[_TABLE]))
            donated = {alias.parameter_number for alias in module.input_output_alias.entries}
            for allocation in compiled.buffers.allocations:
                if allocation.is_parameter and allocation.parameter_number in donated:
                    allocation.is_donated = True
            attributes.write(tie, {"code": _key(compiled)})
        elif code := _code.get(said["code"]):
            compiled.symbols[:], compiled.object_files[:] = code.symbols, code.object_files
    return header + message.SerializeToString()
