"""The steps of the compiler pass for CPUs, which gets a program after XLA has scheduled it."""

import contextlib
import gc
import re
import warnings
from collections.abc import Callable, Iterator

import jax

from jaxcoll._src.hlo import schema, targets
from jaxcoll._src.hlo.graph import Node, Program
from jaxcoll._src.launch import brackets, donation, folding, identity, merging, order

Rewrite = Callable[[Program], None]


def program_of(serialized: bytes) -> Program:
    return Program(serialized, {device.id: device.process_index for device in jax.devices("cpu")})


def run(serialized: bytes, rewrite: Rewrite | None) -> bytes | None:
    """None leaves the program as it is."""
    if rewrite is None and b"jaxcoll_v" not in serialized:
        return None
    program = program_of(serialized)
    try:
        return _edit(program, rewrite)
    except Exception as error:
        if rewrite is None:
            raise
        warnings.warn(
            f"jaxcoll: {program.module.name} is compiled unchanged, since the compiler pass failed "
            f"with {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=1,
        )
        return run(serialized, None)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """The graph is no garbage yet, and Python would search all of it again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collecting()
def _edit(program: Program, rewrite: Rewrite | None) -> bytes | None:
    if any(node.has_group for node in program.nodes()):
        for computation in program.sequences():
            order.as_traced(computation)
    if rewrite is not None:
        rewrite(program)
    if any(node.has_group for node in program.nodes()):
        named = identity.name_calls(program)
        for computation in program.sequences():
            merging.merge(computation)
            folding.fold(computation)
        for computation in program.sequences():
            order.chain(computation)
        brackets.add(program)
        identity.mark_calls(program, named)
    for node in program.nodes():
        if node.role:
            _name_by_scope(node)
    if not program.is_edited:
        return None
    _keep_memory_kinds(program)
    donation.keep(program)
    return program.save()


def _name_by_scope(call: Node) -> None:
    """A profile shows nothing of an instruction but its name."""
    scopes = [name for name in call.scope[:-1] if name not in ("shard_map", "while", "body")]
    if call.role is not targets.Role.ADDED and scopes:
        stem = call.proto.name.partition(".")[0]
        words = (re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") for name in scopes)
        call.proto.name = call.home.program.new_name(".".join([stem, *filter(None, words)]))
        call.home.is_edited = True


def _keep_memory_kinds(program: Program) -> None:
    """XLA takes a changed program's signature from its instructions, which have lost the kinds."""
    entry, signature = program.entry, program.module.host_program_shape

    def kinds(shape: schema.Shape) -> list[int]:
        return [part.layout.memory_space for part in shape.tuple_shapes or [shape]]

    if any(kinds(signature.result)):
        root = entry.root
        if root.is_tuple:
            parts = [entry.element(root, i) for i in range(len(root.proto.shape.tuple_shapes))]
            entry.root = entry.tuple_of(parts, root)
        else:
            entry.root = entry.add("bitcast", root.proto.shape, [root], root)
        entry.root.set_shape(signature.result)
