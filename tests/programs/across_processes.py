"""What each process of a job runs in tests/core/test_processes.py. Each checks its own shards."""

import ctypes
import os
import platform
import runpy
import struct
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from programs.random_programs import random_input, random_program
from support import distinct, fails_at_run_time, make_mesh, on_each, small_integers

import jaxcoll

NOBODY = 65534


def spread(x, mesh):
    sharding = NamedSharding(mesh, P(mesh.axis_names))
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


def check(results, expected):
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        for shard in result.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(wanted)[shard.index])


def check_against_vmap(function, mesh, *inputs):
    """The reference needs no communication: vmap binds the axes, and lax does the rest."""
    reference = function
    for name in reversed(mesh.axis_names):
        reference = jax.vmap(reference, axis_name=name)
    expected = jax.jit(reference)(*(x.reshape(*mesh.axis_sizes, *x.shape[1:]) for x in inputs))
    expected = jax.tree.map(lambda y: y.reshape(mesh.size, *y.shape[len(mesh.shape) :]), expected)
    mapped = on_each(function, mesh)
    for _ in range(2):
        check(mapped(*(spread(x, mesh) for x in inputs)), expected)
    return mapped


def collectives(axis):
    def function(x):
        size = lax.axis_size(axis)
        return [
            jaxcoll.all_gather(x, axis),
            jaxcoll.all_gather(x, axis, axis=2),
            jaxcoll.psum(x, axis),
            jaxcoll.pmax(x.astype(jnp.bfloat16), axis),
            jaxcoll.psum_scatter(x, axis, tiled=True),
            jaxcoll.psum_scatter(x, axis, scatter_dimension=1, tiled=True),
            jaxcoll.psum_scatter(x.T, axis, scatter_dimension=1, tiled=True),
            jaxcoll.all_to_all(x, axis, 0, 0, tiled=True),
            jaxcoll.all_to_all(x, axis, 1, 0, tiled=True),
            jaxcoll.ppermute(x, axis, [(rank, (rank + 1) % size) for rank in range(size)]),
            jaxcoll.broadcast(x, axis, 1),
        ]

    return function


def matmuls_and_experts(axis):
    def function(x, ids):
        values, weight = x.astype(jnp.float8_e4m3fn), x[:36].astype(jnp.int8)
        scaled = {"axis_name": axis, "out_dtype": np.float32, "transpose_b": True}
        experts = 2 * lax.axis_size(axis)
        rows, routing = jaxcoll.dispatch_topk(
            x, ids % (experts + 1) - 1, axis, num_experts=experts, capacity=3 * len(x)
        )
        return [
            jaxcoll.fused_scaled_matmul_reduce_scatter(values, weight, x[:, :1], 2, **scaled),
            jaxcoll.fused_all_gather_scaled_matmul(values, weight, x[:, :1], 2, **scaled),
            jaxcoll.fused_matmul_reduce_scatter(x, x.T, axis, scatter_dimension=1, num_rows=5),
            jaxcoll.fused_matmul_all_reduce(x[:, :4], x[:4], axis, out_dtype=jnp.bfloat16),
            jaxcoll.fused_matmul_all_reduce(
                x[:, :4], x[:4], axis, bias=np.arange(x.shape[1]), partial_dtype=jnp.bfloat16
            ),
            rows,
            jaxcoll.combine_topk(rows + 1, ids, routing, axis),
        ]

    return function


def one_sided(mesh, axis):
    def function(buf, x):
        rank, size = lax.axis_index(axis), lax.axis_size(axis)
        buf = jaxcoll.put(buf, x[0], (rank + 1) % size, axis, offset=1, signal=2)
        buf = jaxcoll.wait(buf, (rank - 1) % size, axis, channel=2)
        buf = jaxcoll.barrier(jaxcoll.fetch_add(buf, 5, 0, axis)[0], axis)
        buf, mine = jaxcoll.get(buf, (rank + 1) % size, axis, offset=1, size=x.size)
        buf, count = jaxcoll.get(buf, 0, axis, size=1)
        token = jaxcoll.send(jaxcoll.create_token(), x, (rank + 1) % size, axis)
        token, theirs = jaxcoll.recv(token, x, (rank - 1) % size, axis)
        token = jaxcoll.send(token, theirs, (rank - 1) % size, axis)
        return buf, (mine[None], count, jaxcoll.recv(token, x, (rank + 1) % size, axis)[1])

    x = distinct(mesh.size, 50_000, dtype=np.int32)
    spec = P(mesh.axis_names)
    mapped = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec))
    for _ in range(2):
        with jaxcoll.symmetric_zeros(50_001, np.int32, mesh) as buf:
            buf, results = mapped(buf, spread(x, mesh))
            check(results, (x, np.full(mesh.size, 5 * mesh.shape[axis]), x))
            assert buf.to_array().shape == (mesh.size, 50_001)


def every_op():
    jaxcoll.initialize()
    jaxcoll.initialize()
    mesh = make_mesh(jax.device_count(), seed=3)
    # Copied eagerly, staged in one chunk, and staged in many.
    for rows in 4, 1500, 30_004:
        check_against_vmap(
            collectives("x"), mesh, small_integers((mesh.size, rows, 12), np.float32, high=200)
        )
    for rows in 40, 700:
        ids = small_integers((mesh.size, rows, 2), np.int32, high=99)
        check_against_vmap(
            matmuls_and_experts("x"), mesh, small_integers((mesh.size, rows, 300), np.float32), ids
        )
    one_sided(mesh, "x")


def every_op_and_random_programs():
    every_op()
    mesh = make_mesh(jax.device_count(), seed=1)
    for seed in range(2):
        x = spread(random_input(seed, mesh.size), mesh)
        # Numbering must not depend on what else one process has compiled.
        if jax.process_index() == 0:
            on_each(random_program(seed, jaxcoll), mesh).lower(x).compile()
        ours = on_each(random_program(seed, jaxcoll, with_lax=False), mesh)
        local = jax.vmap(random_program(seed, lax, with_lax=False), axis_name="x")
        expected = jax.jit(local)(random_input(seed, mesh.size))
        for _ in range(5):
            check(ours(x), expected)


def _refuse_direct_reads():
    """A seccomp filter like a container's: process_vm_readv gives EPERM."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
    seccomp = {"x86_64": 317, "aarch64": 277}[platform.machine()]
    assert libc.syscall(seccomp, 1, 1, program) == 0  # a filter, for all threads
    assert libc.process_vm_readv(os.getpid(), None, 0, None, 0, 0) == -1


def become_nobody():
    """As if started by that user, who may not be able to read this Python's files."""
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, which changing the user clears


def as_an_ordinary_user_in_a_container():
    local = jax.sharding.Mesh(np.array(jax.local_devices()), "x")
    on_each(lambda x: lax.psum(x, "x"), local)(np.ones(local.size))  # imports what compiling needs
    np.testing.assert_array_equal(1, 1)
    if os.geteuid() == 0:
        become_nobody()
    _refuse_direct_reads()
    jaxcoll.initialize()
    mesh = make_mesh(jax.device_count())
    check_against_vmap(collectives("x"), mesh, small_integers((mesh.size, 30_004, 12), np.float32))
    one_sided(mesh, "x")


def shared_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if "RssShmem" in line) * 1024


def staging_is_bounded():
    jaxcoll.initialize()
    mesh = make_mesh(2)
    leaves = [
        distinct(2, 2**24) % 999,
        *(distinct(2, 15_000 + i % 2 * 9000) + i for i in range(300)),
    ]
    totals = on_each(lambda xs: jaxcoll.psum(xs, "x"), mesh)([spread(x, mesh) for x in leaves])
    check(totals, [[x.sum(0)] * np.ones((2, 1)) for x in leaves])
    assert shared_bytes() < 32 * 2**20


def different_programs():
    jaxcoll.initialize()
    me = jax.process_index()
    x = distinct(3, 2)
    if me == 0:
        jax.jit(lambda x: jaxcoll.send(jaxcoll.create_token(), x, 1, tag=4))(x)
        check(jaxcoll.recv(jaxcoll.create_token(), x.T, 1)[1], 2 * x.T)
        jaxcoll.send(jaxcoll.create_token(), x + 1, 1)  # and exit without waiting
    else:

        @jax.jit
        def reply():
            token, y = jaxcoll.recv(jaxcoll.create_token(), x, 0, tag=4)
            return jaxcoll.recv(jaxcoll.send(token, 2 * y.T, 0), x, 0)[1]

        check(reply(), x + 1)


def without_initialize():
    mesh = make_mesh(2)
    with pytest.raises(ValueError, match=r"psum: .*Call jaxcoll.initialize\(\)"):
        on_each(lambda x: jaxcoll.psum(x, "x"), mesh)(spread(distinct(2), mesh))
    with pytest.raises(ValueError, match=r"jaxcoll.initialize\(\)"):
        jaxcoll.symmetric_zeros(1, int, mesh)
    local = jax.sharding.Mesh(np.array(jax.local_devices()), "x")
    check(on_each(lambda x: jaxcoll.psum(x, "x"), local)(distinct(1)), distinct(1))


def with_the_persistent_cache(folder):
    """Process 0 alone writes the cache, so later it loads what process 1 compiles."""
    jax.config.update("jax_compilation_cache_dir", f"{folder}/{jax.process_index()}")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    hits = []
    jax.monitoring.register_event_listener(
        lambda event, **_: hits.append(event.endswith("cache_hits"))
    )
    was_warm = os.path.isdir(f"{folder}/0") and bool(os.listdir(f"{folder}/0"))
    jaxcoll.initialize()
    mesh = make_mesh(jax.device_count())
    result = on_each(random_program(7, jaxcoll, with_lax=False), mesh)(
        spread(random_input(7, mesh.size), mesh)
    )
    assert any(hits) == (was_warm and jax.process_index() == 0)
    local = jax.vmap(random_program(7, lax, with_lax=False), axis_name="x")
    check(result, jax.jit(local)(random_input(7, mesh.size)))


def donating_with_the_persistent_cache(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    mesh = make_mesh(2)
    for _ in range(2):
        step = on_each(lambda x: x.at[0].set(jaxcoll.psum(x[1], "x")), mesh, jit=False)
        x = jnp.negative(spread(distinct(2, 2), mesh))
        check(jax.jit(step, donate_argnums=0)(x), np.array([[-6, -2], [-6, -4]]))
        assert x.is_deleted()
        jax.clear_caches()


def two_hosts():
    jaxcoll.initialize()
    mesh = make_mesh(2, 2)  # y lies within a host
    x = small_integers((4, 40, 12), np.float32)
    ids = small_integers((4, 40, 2), np.int32, high=99)
    for axis in "x", "y":
        mapped = check_against_vmap(collectives(axis), mesh, x)
        text = mapped.lower(spread(x, mesh)).as_text()
        assert ("jaxcoll_v1" in text, "stablehlo.all_gather" in text) == (axis == "y", axis == "x")
        check_against_vmap(matmuls_and_experts(axis), mesh, x, ids)

    def both(x):
        return jaxcoll.psum(jaxcoll.psum(x, "y") * x, "x") + jaxcoll.pmax(x, ("x", "y"))

    assert "pmax within a host" in check_against_vmap(both, mesh, x).lower(x).as_text()
    one_sided(mesh, "y")
    with pytest.raises(ValueError, match=r"put: .*spans hosts.*initialize\(network=True\)"):
        one_sided(mesh, "x")
    with fails_at_run_time(r"rank \d is on another host.*initialize\(network=True\)"):
        jaxcoll.send(jaxcoll.create_token(), 1.0, (jax.process_index() + 2) % 4).block_until_ready()
    assert "libucp" not in Path("/proc/self/maps").read_text()
    too_small = on_each(lambda x: jaxcoll.dispatch(x, [30, 10], "x", capacity=50)[0], mesh)
    with pytest.raises(jax.errors.JaxRuntimeError, match="rank 0 needs 60 rows"):
        too_small(spread(x, mesh)).block_until_ready()
    os.environ["JAXCOLL_BACKEND"] = "native"
    with pytest.raises(ValueError, match="JAXCOLL_BACKEND=native, but .*spans hosts"):
        check_against_vmap(both, make_mesh(2, 2, seed=0), x[:, 0])
    multihost_utils.sync_global_devices("done")


def on_33_ranks():
    mesh = make_mesh(33)
    splits = np.random.default_rng(0).integers(0, 2, (33, 33))
    splits[4], splits[:, 9] = 0, 0
    x = distinct(33, 33) * (np.arange(33) < splits.sum(1, keepdims=True))

    def function(x, splits):
        rows, routing = jaxcoll.dispatch(x, splits, "x", capacity=33)
        return jaxcoll.combine(rows, routing, "x"), routing.splits

    check(on_each(function, mesh)(x, splits), (x, splits.T))


def script(path):
    """Runs a script that would call jax.distributed.initialize, which has been done on loopback."""
    with mock.patch.object(jax.distributed, "initialize"):
        runpy.run_path(path)
