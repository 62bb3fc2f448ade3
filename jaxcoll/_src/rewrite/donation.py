"""Keeps donated arguments donated on JAX 0.10.

That version forgets which results share an argument's memory whenever a pass changes a module, and
yet leaves the updates in place. So the pass ties each such pair by a call that does nothing, and
the compiled program is stored, given its table of donations back, and loaded again.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import jax

from jaxcoll._src.core import jax_private
from jaxcoll._src.rewrite import brackets, hlo, schema

_IS_NEEDED = jax.lib.__version__.startswith("0.10.")

_tied: set[str] = set()  # the names of modules that may need it
# JAX stores a loaded program without its machine code. The keys are in the ties.
_code: dict[str, tuple[list[bytes], list[bytes]]] = {}


def install() -> None:
    if _IS_NEEDED:
        jax_private.intercept_storing(_with_code)


def keep(module: schema.Module) -> None:
    """For a module that has been changed."""
    if _IS_NEEDED and module.input_output_alias.entries:
        table = module.input_output_alias.SerializeToString().hex()
        brackets.tie_donations(module, f'{{donations = "{table}"}}')
        _tied.add(module.name)


def restore(executable: Any, load: Callable[[bytes], Any]) -> Any:
    if not _tied or executable.hlo_modules()[0].name not in _tied:
        return executable

    def give_back(compiled: Any, tie: schema.Instruction) -> None:
        donations = compiled.program.module.input_output_alias
        donations.ParseFromString(bytes.fromhex(_text(compiled, tie)))
        donated = {donation.parameter_number for donation in donations.entries}
        for allocation in compiled.buffers.allocations:
            if allocation.is_parameter and allocation.parameter_number in donated:
                allocation.is_donated = True
        key = hashlib.sha256(b"".join(compiled.object_files)).hexdigest()
        _code[key] = list(compiled.symbols), list(compiled.object_files)
        hlo.set_config(tie, f'{{code = "{key}"}}')

    stored = _edit(executable.serialize(), give_back)
    return load(stored) if stored else executable


def _with_code(stored: bytes) -> bytes:
    def add_code(compiled: Any, tie: schema.Instruction) -> None:
        if code := _code.get(_text(compiled, tie)):
            compiled.symbols[:], compiled.object_files[:] = code

    return _edit(stored, add_code) or stored


def _text(compiled: Any, tie: schema.Instruction) -> str:
    return hlo.config_of(compiled.program.module, tie).split('"')[1]


def _edit(stored: bytes, edit: Callable[[Any, schema.Instruction], None]) -> bytes | None:
    """None if the program has no tie."""
    if b"jaxcoll_tie" not in stored:
        return None
    # A header with its length before it, and then the message.
    digits = next(i for i, byte in enumerate(stored) if byte < 128) + 1
    start = digits + sum(stored[i] % 128 << 7 * i for i in range(digits))
    message = schema.Executable.FromString(stored[start:])
    for computation in message.compiled.program.module.computations:
        for instruction in computation.instructions:
            if instruction.custom_call_target == "jaxcoll_tie":
                edit(message.compiled, instruction)
                return stored[:start] + message.SerializeToString()
    return None
