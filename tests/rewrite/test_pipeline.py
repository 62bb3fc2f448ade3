"""The pass's frame: its steps, and how it reads a module."""

import contextlib

import jax
import numpy as np
import pytest
from jax import lax

from jaxcoll._src.rewrite import hlo, pipeline, schema


@contextlib.contextmanager
def step_added(step):
    pipeline.add_step("test", step)
    try:
        yield
    finally:
        pipeline.remove_step("test")


def instructions(module, opcode):
    return [i for c in module.computations for i in c.instructions if i.opcode == opcode]


def test_a_step_edits_programs_until_it_is_removed():
    def add_instead(module):
        for instruction in instructions(module, "subtract"):
            instruction.opcode = "add"
        return True

    with step_added(add_instead):
        assert jax.jit(lambda a, b: a - b)(5, 3) == 8
    assert jax.jit(lambda a, b: a - b)(5, 3) == 2


@pytest.mark.parametrize("is_manual", [False, True])
def test_devices_and_groups_are_read(is_manual):
    mesh = jax.sharding.Mesh(np.array(jax.devices())[[5, 1, 4, 0, 2, 3]].reshape(2, 3), ("a", "b"))
    x = jax.device_put(np.ones((2, 3), np.float32), jax.NamedSharding(mesh, jax.P("a", "b")))
    manual = jax.shard_map(
        lambda x: lax.psum(x, "a"), mesh=mesh, in_specs=jax.P("a", "b"), out_specs=jax.P(None, "b")
    )
    seen = []

    def look(module):
        for collective in instructions(module, "all-reduce"):
            seen.append((hlo.devices_of(module), hlo.groups_of(collective)))
        return True

    with step_added(look):
        total = jax.jit(manual if is_manual else lambda x: x.sum(0))(x)
    assert np.asarray(total).ravel().tolist() == [2, 2, 2]
    assert seen == [([5, 1, 4, 0, 2, 3], [[0, 3], [1, 4], [2, 5]])]


def test_groups_along_part_of_an_axis():
    groups = {
        "mesh": {"axes": [{"size": 2}, {"size": 4}]},
        "axes": [{"mesh_axis_index": 1, "sub_axis_info": {"pre_size": 1, "size": 2}}, {}],
    }
    collective = schema.Instruction(mesh_axes_replica_group_list=groups)
    assert hlo.groups_of(collective) == [[0, 4, 2, 6], [1, 5, 3, 7]]
