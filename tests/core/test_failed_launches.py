"""A launch that fails leaves nothing behind, and holds up no device."""

import contextlib

import jax
import jax.numpy as jnp
import launches
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from jobs import run_program
from support import distinct, fails_at_run_time, make_mesh, on_each

import jaxcoll


@pytest.fixture(autouse=True)
def starts_and_ends_clean(monkeypatch):
    monkeypatch.setenv("JAXCOLL_TIMEOUT", "1000")
    jaxcoll.drop_leftovers()
    yield
    assert jaxcoll.leftovers() == ([], [])


def refuse_negative(x):
    if np.any(np.asarray(x) < 0):
        raise ValueError("bad batch")
    return np.asarray(x)


@contextlib.contextmanager
def callback_fails():
    errors = jax.errors.JaxRuntimeError, ValueError
    with launches.awaiting("bad batch"), pytest.raises(errors, match="bad batch"):
        yield


def test_a_callback_that_raises_stops_its_peers_however_often():
    def swap(x):
        other = 1 - lax.axis_index("x")
        x = jax.pure_callback(refuse_negative, x, x)
        return jaxcoll.recv(jaxcoll.send(jaxcoll.create_token(), x, other, "x"), x, other, "x")[1]

    mapped = on_each(swap, make_mesh(2), check_vma=False)
    for _ in range(40):
        with callback_fails():
            mapped(np.float32([2, -2])).block_until_ready()
    assert mapped(np.float32([3, 4])).tolist() == [4, 3]


def test_a_callback_that_raises_after_a_send_takes_it_back():
    @jax.jit
    def send(x):
        token = jaxcoll.send(jaxcoll.create_token(), x, 1)
        return jax.pure_callback(refuse_negative, x, x + token)

    with callback_fails():
        send(np.float32(-1)).block_until_ready()
    assert jaxcoll.leftovers().messages == []
    send(np.float32(5))
    assert jaxcoll.recv(jaxcoll.create_token(), jax.device_put(0.0, jax.devices()[1]), 0)[1] == 5


def test_an_op_fails_beside_the_sum_of_a_gradient():
    split = P(("x", "y"))

    @jax.shard_map(mesh=make_mesh(2, 2), in_specs=(P(), split, split), out_specs=split)
    def layer(weight, x, ids):
        rows, routing = jaxcoll.dispatch_topk(x * weight, ids, "y", num_experts=2, capacity=3)
        return jaxcoll.combine_topk(rows, jnp.ones(ids.shape), routing, "y")

    gradient = jax.jit(jax.grad(lambda w, ids: layer(w, jnp.ones((8, 4)), ids[:, None]).sum()))
    for _ in range(3):
        with fails_at_run_time("capacity=3 is too small"):
            gradient(1.0, np.int32([0, 0, 0, 0, 0, 1, 0, 1])).block_until_ready()
        assert gradient(1.0, np.int32([0, 1] * 4)) == 32


@pytest.mark.parametrize("culprit", ["op", "callback"])
def test_a_failure_races_with_a_collective_that_does_not_depend_on_it(culprit):
    def program(x, flag):
        # Enough work for XLA to run the two halves side by side.
        for _ in range(6):
            x = lax.psum(x, "x") / 4
        if culprit == "callback":
            return x, jax.pure_callback(refuse_negative, flag, flag)
        token = jaxcoll.send(jaxcoll.create_token(), flag, lax.axis_index("x"), "x")
        return x, jaxcoll.recv(token, flag, lax.axis_index("x") + 9 * flag, "x")[1]

    def with_an_op(x, flag):
        return program(jaxcoll.pmax(x, "x"), flag)

    mapped, x = on_each(with_an_op, make_mesh(4), check_vma=False), np.ones((4, 4096), np.float32)
    for faulty in [0, 1, 2, 3] * 5:
        with callback_fails() if culprit == "callback" else fails_at_run_time("out of range"):
            jax.block_until_ready(mapped(x, -np.eye(4, dtype=np.int32)[faulty]))
        assert (np.asarray(mapped(x, np.zeros(4, np.int32))[0]) == 1).all()


def test_a_cell_that_is_run_again_can_start_afresh():
    buffer = jaxcoll.symmetric_zeros(3, np.int32, make_mesh(2))
    jaxcoll.send(jaxcoll.create_token(), distinct(2, 3), 1, tag=7)
    found = jaxcoll.leftovers()
    assert [(b.shape, b.dtype) for b in found.buffers] == [((3,), np.int32)]
    assert found.messages == [(0, 1, 7, "float32[2,3]", 24)]
    assert jaxcoll.drop_leftovers().messages == found.messages
    with fails_at_run_time("has been freed"):
        buffer.to_array()
    jaxcoll.send(jaxcoll.create_token(), -distinct(2, 3), 1, tag=7)
    like = jax.device_put(distinct(2, 3), jax.devices()[1])
    assert jaxcoll.recv(jaxcoll.create_token(), like, 0, tag=7)[1][0, 0] == -1


def test_the_budget_and_the_memory_of_messages_come_back():
    run_program("faults", "bursts_of_messages", devices=2)
