from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import assert_same_bits, distinct, fails_at_run_time, make_mesh

import jaxcoll
from jaxcoll import _native


def with_buffer(function, mesh, *, jit=True):
    """`function(buf, *arguments)` returns the handle and a result. Arguments count the devices."""
    spec = P(mesh.axis_names)

    def per_device(buf, *arguments):
        buf, result = function(buf, *(x[0] for x in arguments))
        return buf, jnp.asarray(result)[None]

    mapped = jax.shard_map(per_device, mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.jit(mapped) if jit else mapped


def rank(axis="x"):
    return lax.axis_index(axis)


def dawdle(steps):
    """Zero, after a while."""
    return (lax.fori_loop(0, steps, lambda i, y: jnp.sin(y), 1.0 + 0 * steps) > 2).astype(int)


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("axis", ["x", "y", ("y", "x")])
def test_peers_are_group_ranks_on_any_mesh(axis, jit):
    mesh = make_mesh(2, 3, seed=5)

    def program(buf, x):
        size = lax.axis_size(axis)
        buf = jaxcoll.put(buf, x, (rank(axis) + 1) % size, axis, offset=1)
        buf = jaxcoll.barrier(buf, axis)
        return jaxcoll.get(buf, (rank(axis) + 1) % size, axis, offset=1, size=2)

    x = distinct(6, 2, 3)
    with jaxcoll.symmetric_zeros((4, 3), np.float32, mesh) as buf:
        assert (buf.shape, buf.dtype, buf.spec) == ((4, 3), np.float32, P(("x", "y")))
        buf, read_back = with_buffer(program, mesh, jit=jit)(buf, x)
        stored = np.asarray(buf.to_array())
    np.testing.assert_array_equal(read_back, x)
    previous = {"x": [3, 4, 5, 0, 1, 2], "y": [2, 0, 1, 5, 3, 4]}.get(axis, [5, 3, 4, 0, 1, 2])
    np.testing.assert_array_equal(stored, np.pad(x[previous], [(0, 0), (1, 1), (0, 0)]))


@pytest.mark.parametrize("dtype", [bool, jnp.int4, jnp.float8_e5m2, jnp.bfloat16, np.complex64])
def test_every_kind_of_dtype(dtype):
    mesh = make_mesh(2)
    x = (distinct(2, 3) % 4).astype(dtype)
    swap = with_buffer(lambda buf, x: (jaxcoll.put(buf, x, 1 - rank(), "x"), 0), mesh)
    with jaxcoll.symmetric_zeros(3, dtype, mesh) as buf:
        assert_same_bits(swap(buf, x)[0].to_array(), x[::-1])


def test_a_put_in_one_branch_whose_handle_is_dropped_still_runs():
    mesh = make_mesh(2)

    def program(buf):
        lax.cond(rank() == 1, lambda: jaxcoll.put(buf, jnp.array([7]), 0, "x"), lambda: buf)

    with jaxcoll.symmetric_zeros(1, np.int32, mesh) as buf:
        jax.jit(jax.shard_map(program, mesh=mesh, in_specs=buf.spec, out_specs=None))(buf)
        assert np.asarray(buf.to_array()).tolist() == [[7], [0]]


def slow_put(mesh):
    def program(buf, peer):
        delay = lax.fori_loop(0, 3_000_000 + rank(), lambda _, y: jnp.sin(y), 1.0)
        jaxcoll.put(buf, 7.0 + (delay > 2)[None], peer, "x")

    return jax.jit(jax.shard_map(program, mesh=mesh, in_specs=(P("x"), P()), out_specs=None))


def in_a_thread(function, *arguments):
    with ThreadPoolExecutor() as pool:
        pool.submit(function, *arguments).result()


def test_to_array_and_free_wait_for_other_threads():
    mesh = make_mesh(2)
    with jaxcoll.symmetric_zeros(1, np.float32, mesh) as buf:
        in_a_thread(slow_put(mesh), buf, 0)
        assert np.asarray(buf.to_array()).tolist() == [[7], [0]]
        in_a_thread(slow_put(mesh), buf, 1)  # would fail on a freed buffer


@pytest.mark.parametrize("op", ["to_array", "free"])
def test_to_array_and_free_report_a_failed_launch_once(op):
    mesh = make_mesh(2)
    with jaxcoll.symmetric_zeros(1, np.float32, mesh) as buf:
        in_a_thread(slow_put(mesh), buf, 9)
        with fails_at_run_time("peer 9 is out of range") as caught:
            getattr(buf, op)()
        assert f"{op}: a launch failed" in str(caught.value)


def test_wait_sees_a_late_put():
    mesh = make_mesh(2)

    def program(buf):
        def produce():
            seven = 7 + dawdle(3_000_000 + rank())[None]
            return jaxcoll.signal(jaxcoll.put(buf, seven, 1, "x"), 1, "x", channel=3)

        after = lax.cond(rank() == 0, produce, lambda: jaxcoll.wait(buf, 0, "x", channel=3))
        return jaxcoll.get(after, rank(), "x")

    with jaxcoll.symmetric_zeros(1, np.int32, mesh) as buf:
        assert with_buffer(program, mesh)(buf)[1].tolist() == [[0], [7]]


def test_signalled_data_is_never_stale():
    mesh = make_mesh(2)

    def program(buf):
        def step(i, state):
            buf, stale = state
            at = i % 2 * 32
            buf = jaxcoll.put(buf, jnp.full(32, i), 1 - rank(), "x", offset=at, signal=0)
            buf, seen = jaxcoll.get(
                jaxcoll.wait(buf, 1 - rank(), "x"), rank(), "x", offset=at, size=32
            )
            return buf, stale + (seen != i).sum()

        return lax.fori_loop(0, 100_000, step, (buf, 0 * rank()))

    with jaxcoll.symmetric_zeros(64, np.int32, mesh) as buf:
        assert with_buffer(program, mesh)(buf)[1].tolist() == [0, 0]


def test_signals_count_and_outlast_their_program(monkeypatch):
    monkeypatch.setenv("JAXCOLL_TIMEOUT", "0.2")
    mesh = make_mesh(2)
    signal = with_buffer(lambda buf: (jaxcoll.signal(buf, 1 - rank(), "x", channel=5), 0), mesh)
    wait = with_buffer(lambda buf, c: (jaxcoll.wait(buf, 1 - rank(), "x", channel=c), 0), mesh)
    with jaxcoll.symmetric_zeros(1, np.int32, mesh) as buf:
        signal(signal(buf)[0])
        with fails_at_run_time("wait on rank .* to signal on channel 4"):
            jax.block_until_ready(wait(buf, np.array([4, 4])))
        for _ in range(2):
            jax.block_until_ready(wait(buf, np.array([5, 5])))
        with fails_at_run_time("timed out"):
            jax.block_until_ready(wait(buf, np.array([5, 5])))


def test_a_signal_along_one_axis_does_not_satisfy_a_wait_along_the_other(monkeypatch):
    monkeypatch.setenv("JAXCOLL_TIMEOUT", "0.2")
    mesh = make_mesh(2, 2)

    def program(buf):
        roles = [
            lambda: jaxcoll.wait(buf, 1, "x"),
            lambda: jaxcoll.signal(buf, 0, "y"),
            lambda: buf,
        ]
        return lax.switch(rank(("x", "y")), roles), 0

    with (
        jaxcoll.symmetric_zeros(1, np.int32, mesh) as buf,
        fails_at_run_time(r"timed out .* for rank 1 \(device 2\)"),
    ):
        jax.block_until_ready(with_buffer(program, mesh)(buf))


@pytest.mark.parametrize("dtype", [np.int32, np.uint16])
def test_fetch_add_hands_out_every_ticket_once(dtype):
    mesh = make_mesh(4)

    def program(buf):
        return lax.scan(lambda buf, _: jaxcoll.fetch_add(buf, 1, 2, "x", offset=1), buf, length=500)

    with jaxcoll.symmetric_zeros(3, dtype, mesh) as buf:
        buf, tickets = with_buffer(program, mesh)(buf)
        assert np.asarray(buf.to_array())[2].tolist() == [0, 2000, 0]
    assert sorted(np.asarray(tickets).ravel()) == list(range(2000))


def test_barriers_match_across_branches():
    mesh = make_mesh(3)

    def program(buf):
        def late():
            value = 5 + dawdle(1_000_000 + rank())[None]
            return jaxcoll.barrier(jaxcoll.put(buf, value, 0, "x"), "x")

        return jaxcoll.get(lax.cond(rank() == 2, late, lambda: jaxcoll.barrier(buf, "x")), 0, "x")

    with jaxcoll.symmetric_zeros(1, np.int32, mesh) as buf:
        assert with_buffer(program, mesh)(buf)[1].tolist() == [[5]] * 3


@pytest.mark.parametrize(
    ("peer", "offset", "channel", "message"),
    [
        (2, 0, 0, "peer 2 is out of range for a group of 2"),
        (-1, 0, 0, "peer -1 is out of range"),
        (0, 3, 0, "2 rows at offset 3 are out of range for an array of 4 rows"),
        (0, -1, 0, "offset -1"),
        (0, 2**31 - 1, 0, "out of range"),
        (0, 0, -1, "channel -1 is out of range"),
        (0, 0, _native.CHANNELS, f"channel {_native.CHANNELS} is out of range"),
    ],
)
def test_bad_traced_arguments_change_nothing_and_stop_the_peer(peer, offset, channel, message):
    mesh = make_mesh(2)

    def program(buf, where):
        def put():
            return jaxcoll.put(buf, jnp.ones(2), where[0], "x", offset=where[1], signal=where[2])

        return lax.cond(rank() == 1, put, lambda: jaxcoll.wait(buf, 1, "x")), 0

    mapped = with_buffer(program, mesh)
    with jaxcoll.symmetric_zeros(4, np.float32, mesh) as buf:
        result = mapped(buf, np.array([[peer, offset, channel]] * 2, np.int32))[1]
        for shard in result.addressable_shards:
            with fails_at_run_time(rf"put on rank 1 \(device 1\): .*{message}"):
                shard.data.block_until_ready()
        assert not np.asarray(buf.to_array()).any()
        after = mapped(buf, np.array([[0, 2, 0]] * 2))[0].to_array()
        assert np.asarray(after).tolist() == [[0, 0, 1, 1], [0] * 4]


def test_a_64_bit_peer_does_not_wrap_into_range():
    mesh = make_mesh(2)
    with jax.enable_x64(), jaxcoll.symmetric_zeros(1, np.float32, mesh) as buf:
        get = with_buffer(lambda buf, peer: jaxcoll.get(buf, peer, "x"), mesh)
        with fails_at_run_time("out of range"):
            jax.block_until_ready(get(buf, np.array([2**32, 2**32])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda b: jaxcoll.put(b, jnp.ones((1, 3)), 2, "x"),
            ValueError,
            "put: peer=2 is out of range",
        ),
        (
            lambda b: jaxcoll.put(b, jnp.ones((1, 3)), 0.5, "x"),
            TypeError,
            "peer must have an integer",
        ),
        (lambda b: jaxcoll.put(b, jnp.ones((2, 3)), 0, "x", offset=3), ValueError, "offset=3"),
        (lambda b: jaxcoll.put(b, jnp.ones((5, 3)), 0, "x"), ValueError, "5 rows are out of range"),
        (lambda b: jaxcoll.put(b, jnp.ones(3), 0, "x"), ValueError, r"x has shape \(3,\)"),
        (
            lambda b: jaxcoll.put(b, jnp.ones((1, 3), "int8"), 0, "x"),
            TypeError,
            "int8 but the buffer",
        ),
        (lambda b: jaxcoll.get(b, jnp.zeros(2, int), "x"), ValueError, "peer must be a scalar"),
        (lambda b: jaxcoll.get(b, 0, "x", size=rank()), TypeError, "size must be a static"),
        (lambda b: jaxcoll.get(jnp.ones(2), 0, "x"), TypeError, "come from symmetric_zeros"),
        (lambda b: jaxcoll.signal(b, 0, "x", channel=-1), ValueError, "channel=-1"),
        (lambda b: jaxcoll.wait(b, 0, "y"), ValueError, "unbound axis name 'y'"),
        (lambda b: jaxcoll.fetch_add(b, 1, 0, "x"), TypeError, "one-dimensional and of integers"),
        (lambda b: [jaxcoll.barrier(b, "x") for _ in "12"], ValueError, "used twice"),
        (lambda b: b.to_array(), ValueError, "only outside jit"),
        (lambda b: jaxcoll.symmetric_zeros(1, int, make_mesh(2)), ValueError, "only outside jit"),
        (lambda b: jax.vmap(lambda p: jaxcoll.get(b, p, "x")[1])(jnp.arange(2)), TypeError, "vmap"),
    ],
)
def test_mistakes_are_found_while_tracing(call, error, message):
    mesh = make_mesh(2)
    with (
        jaxcoll.symmetric_zeros((4, 3), np.float32, mesh) as buf,
        pytest.raises(error, match=message),
    ):
        with_buffer(call, mesh).trace(buf)


def test_a_handle_used_twice_through_nested_jit_fails_at_run_time():
    mesh = make_mesh(2)
    signal = jax.jit(lambda buf: jaxcoll.signal(buf, 0, "x"))
    with jaxcoll.symmetric_zeros(1, np.int32, mesh) as buf, fails_at_run_time("used twice"):
        jax.block_until_ready(
            with_buffer(lambda buf: ((signal(buf), signal(buf))[1], 0), mesh)(buf)
        )


def test_freed_memory_is_refused_and_then_reused_as_zeros():
    mesh = make_mesh(2)
    fill = with_buffer(lambda buf: (jaxcoll.put(buf, jnp.ones(1000), 0, "x", signal=0), 0), mesh)
    first = jaxcoll.symmetric_zeros(1000, np.float32, mesh)
    fill(first)
    first.free()
    first.free()
    with jaxcoll.symmetric_zeros(1000, np.float32, mesh) as second:
        with fails_at_run_time("put on rank .* has been freed"):
            jax.block_until_ready(fill(first))
        with fails_at_run_time("to_array: .* has been freed"):
            first.to_array()
        assert not np.asarray(second.to_array()).any()
    assert fill._cache_size() == 1


def test_a_donated_handle_can_still_free_its_buffer():
    mesh = make_mesh(2)
    meet = with_buffer(lambda buf: (jaxcoll.barrier(buf, "x"), 0), mesh, jit=False)
    with jaxcoll.symmetric_zeros(1, np.float32, mesh) as buf:
        later, _ = jax.jit(meet, donate_argnums=0)(buf)
    with fails_at_run_time("has been freed"):
        later.to_array()


def test_freeing_returns_the_memory():
    def shared_bytes():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "RssShmem" in line) * 1024

    mesh = make_mesh(2)
    fill = with_buffer(lambda buf: (jaxcoll.put(buf, jnp.ones(2**22), rank(), "x"), 0), mesh)
    before = shared_bytes()
    for _ in range(4):
        with jaxcoll.symmetric_zeros(2**22, np.float32, mesh) as buf:
            jax.block_until_ready(fill(buf))
            assert shared_bytes() > before + 2**24
    assert shared_bytes() < before + 2**23


def test_a_heap_larger_than_memory_is_refused():
    mesh = make_mesh(2)
    with fails_at_run_time("symmetric_zeros: out of memory"):
        jaxcoll.symmetric_zeros((2**20, 2**25), np.float32, mesh)
    for shape in (2**30, 2**40), (), (-1,):
        with pytest.raises(ValueError, match=r"symmetric_zeros: .*shape"):
            jaxcoll.symmetric_zeros(shape, np.float32, mesh)
