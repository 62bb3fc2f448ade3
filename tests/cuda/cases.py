"""JAX programs that run through the CUDA handlers, against NumPy. worker.py runs them.

None holds a collective of XLA's, since NCCL refuses several ranks on one GPU.
"""

import contextlib
import os
import re
import time
from unittest import mock

import emulate
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll
from jaxcoll._src.cuda import backend as cuda
from jaxcoll._src.cuda import extension

E4M3, E5M2, BF16 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16


def ring():
    """The devices in reverse, so that no rank is its device's id."""
    return jax.sharding.Mesh(np.array(jax.devices()[::-1]), "x")


def rank():
    return lax.axis_index("x")


def shard(x, mesh):
    x = np.asarray(x)
    sharding = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


def compiled(function, mesh):
    spec = jax.P(mesh.axis_names)
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )


def run(function, *arrays, mesh=None):
    """The first dimension of the arrays, and of the results, counts the devices."""
    mesh = mesh or ring()

    def on_device(*blocks):
        return jax.tree.map(lambda y: y[None], function(*(block[0] for block in blocks)))

    return jax.block_until_ready(compiled(on_device, mesh)(*(shard(x, mesh) for x in arrays)))


def expect(result, wanted, tolerance=0):
    """Compares the shards of this process: bit for bit, or relative to the largest value."""
    wanted = np.asarray(wanted)
    assert result.shape == wanted.shape, (result.shape, wanted.shape)
    for piece in result.addressable_shards:
        actual, part = np.asarray(piece.data), wanted[piece.index]
        if tolerance:
            limit = tolerance * np.abs(wanted.astype(float)).max()
            np.testing.assert_allclose(actual.astype(float), part.astype(float), 0, limit)
        else:
            assert actual.tobytes() == part.astype(actual.dtype).tobytes(), (actual, part)


@contextlib.contextmanager
def failure(pattern):
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        message = str(error)
    else:
        message = "nothing failed"
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    jax._src.dispatch.runtime_tokens.clear()  # or JAX raises it again at exit
    assert re.search(f"(?s)jaxcoll: .*{pattern}", message), message


def integers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def to_all(x):
    return np.broadcast_to(x, (jax.device_count(), *x.shape))


def memory():
    """The heap between processes, with no kernel involved."""
    mesh = ring()
    with jaxcoll.symmetric_zeros((5, 3), np.int32, mesh) as buf:
        expect(buf.to_array(), np.zeros((mesh.size, 5, 3)))
    with failure("out of memory"):
        jaxcoll.symmetric_zeros((2**20, 2**20), np.int32, mesh)


def ping_pong():
    """Kernels of different ranks wait for each other in turn."""
    mesh, turns = ring(), 20

    def turn(_, buf):
        buf = jaxcoll.signal(buf, (rank() + 1) % mesh.size, "x")
        buf = jaxcoll.wait(buf, (rank() - 1) % mesh.size, "x")
        return jaxcoll.fetch_add(buf, 1, rank(), "x")[0]

    with jaxcoll.symmetric_zeros(1, np.int32, mesh) as buf:
        buf = compiled(lambda buf: lax.fori_loop(0, turns, turn, buf), mesh)(buf)
        expect(buf.to_array(), np.full((mesh.size, 1), turns))


def collectives():
    w = jax.device_count()
    for columns, dtype in (3, BF16), (70_001, np.float32), (5, np.int8):
        x = integers(w, 2, w, columns, dtype=dtype)
        total, shifted = x.astype(np.float32).sum(0), np.zeros_like(x)
        shifted[1:] = x[:-1]
        pairs = [(r, r + 1) for r in range(w - 1)]
        for function, wanted in [
            (lambda x: jaxcoll.all_gather(x, "x", axis=1), to_all(x.swapaxes(0, 1))),
            (lambda x: jaxcoll.psum(x, "x"), to_all(total)),
            (lambda x: jaxcoll.pmax(x, "x"), to_all(x.max(0))),
            (lambda x: jaxcoll.psum_scatter(x, "x", scatter_dimension=1), total.swapaxes(0, 1)),
            (lambda x: jaxcoll.all_to_all(x, "x", 1, 1), x.swapaxes(0, 2)),
            (lambda x, pairs=pairs: jaxcoll.ppermute(x, "x", pairs), shifted),
            (lambda x: jaxcoll.broadcast(x, "x", w - 1), to_all(x[-1])),
        ]:
            expect(run(function, x), wanted)
    x = np.random.default_rng(1).normal(size=(w, 999)).astype(BF16)
    expect(run(lambda x: jaxcoll.psum(x, "x"), x), to_all(sum(x.astype(np.float32))))
    x = integers(w, 9)
    expect(run(lambda x: jaxcoll.pmean(x, "x"), x), to_all(x.mean(0)), 1e-6)
    if w % 2 == 0:
        mesh = jax.sharding.Mesh(ring().devices.reshape(2, -1), ("x", "y"))
        halves = x.reshape(2, w // 2, -1).swapaxes(0, 1)
        expect(run(lambda x: jaxcoll.all_gather(x, "x"), x, mesh=mesh), np.tile(halves, (2, 1, 1)))


def one_sided():
    mesh = ring()
    w = mesh.size

    def pass_on(buf, x):
        buf = jaxcoll.put(buf, x[0], (rank() + 1) % w, "x", offset=1, signal=3)
        buf = jaxcoll.barrier(jaxcoll.wait(buf, (rank() - 1) % w, "x", channel=3), "x")
        buf, y = jaxcoll.get(buf, (rank() + 2) % w, "x", offset=1, size=2)
        return jaxcoll.barrier(buf, "x"), y[None]

    for columns in 3, 70_001:
        x = integers(w, 2, columns)
        with jaxcoll.symmetric_zeros((4, columns), np.float32, mesh) as buf:
            buf, y = compiled(pass_on, mesh)(buf, shard(x, mesh))
            expect(y, np.roll(x, -1, 0))
            expect(buf.to_array(), np.pad(np.roll(x, 1, 0), ((0, 0), (1, 1), (0, 0))))
        with failure("put on rank .*freed"):
            jax.block_until_ready(compiled(pass_on, mesh)(buf, shard(x, mesh)))


def experts():
    w, per_rank, rows = jax.device_count(), 2, 24
    rng = np.random.default_rng(2)
    splits = rng.multinomial(rows, np.ones(w * per_rank) / (w * per_rank), w).astype(np.int32)
    x = rng.normal(size=(w, rows, 40)).astype(np.float32)
    expert = np.stack([np.repeat(np.arange(w * per_rank), counts) for counts in splits])
    wanted = np.zeros((w, w * rows, 40))
    for r in range(w):
        taken = np.concatenate([x[expert == r * per_rank + e] for e in range(per_rank)])
        wanted[r, : len(taken)] = taken

    def there_and_back(x, splits, capacity=w * rows):
        received, routing = jaxcoll.dispatch(x, splits, "x", capacity=capacity)
        return received, jaxcoll.combine(2 * received, routing, "x")

    with failure("dispatch on rank .*capacity"):
        run(lambda x, splits: there_and_back(x, splits, 3), x, splits)
    received, returned = run(there_and_back, x, splits)
    expect(received, wanted)
    expect(returned, 2 * x)

    def top_two(x, ids):
        options = {"num_experts": w * per_rank, "capacity": 2 * w * rows}
        received, routing = jaxcoll.dispatch_topk(x, ids, "x", **options)
        return jaxcoll.combine_topk(received, jnp.ones(ids.shape), routing, "x")

    ids = rng.integers(-1, w * per_rank, (w, rows, 2)).astype(np.int32)
    expect(run(top_two, x, ids), x * (ids >= 0).sum(2, keepdims=True), 1e-6)


def _spread(scale, shape, block_size):
    for axis, (size, count) in enumerate(zip(shape, scale.shape, strict=True)):
        scale = scale.repeat(block_size if size % count else size // count, axis)
    return scale[tuple(map(slice, shape))]


def check_matmul(a_shape, n, types, scales=None, num_rows=None, **options):
    """`scales` has their shapes, that of b as if it were (K, N)."""
    w, rng = jax.device_count(), np.random.default_rng(3)
    a, b = integers(w, *a_shape, seed=4), integers(w, a_shape[-1], n, seed=5)
    bias, flip = rng.normal(size=n).astype(np.float32), options.get("transpose_b")
    operands = [a.astype(types[0]), (b.swapaxes(1, 2) if flip else b).astype(types[1])]
    if scales:
        a_scale, b_scale = (rng.uniform(0.5, 2, (w, *s)).astype(np.float32) for s in scales)
        operands += [a_scale, b_scale.swapaxes(1, 2) if flip else b_scale]
        a = a * _spread(a_scale, a.shape, options.get("block_size"))
        b = b * _spread(b_scale, b.shape, options.get("block_size"))
        options["result_scale"] = 0.25
    y = sum(a[r].astype(float) @ b[r] for r in range(w))
    y = (y / (w if options.get("reduce_op") == "avg" else 1) + bias) * (0.25 if scales else 1)
    if num_rows is not None:
        y[num_rows:], operands[0][:, num_rows:] = 0, np.nan
    dtype = options.setdefault("out_dtype", np.float32)
    y = np.clip(y, -float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).max))

    op = (
        jaxcoll.fused_scaled_matmul_reduce_scatter
        if scales
        else jaxcoll.fused_matmul_reduce_scatter
    )
    result = run(lambda *xs: op(*xs, "x", bias=bias, num_rows=num_rows, **options), *operands)
    wanted = np.stack(np.split(y, w, options.get("scatter_dimension", 0)))
    expect(result, wanted, max(float(jnp.finfo(dtype).eps), 1e-5))


def matmuls():
    w = jax.device_count()
    m, fp8, whole = 6 * w, (E4M3, E4M3), [(1, 1), (1, 1)]
    check_matmul((m, 32), 48, fp8, whole, transpose_b=True)  # the one form that needs no packing
    check_matmul((m, 32), 16 * w, fp8, [(m, 1), (1, 16 * w)], transpose_b=True, scatter_dimension=1)
    check_matmul((m, 37), 21, (E5M2, E4M3), [(m, 1), (1, 21)], out_dtype=BF16, reduce_op="avg")
    check_matmul((5, 20), 3 * w, (E4M3, E5M2), [(1, 1), (1, w)], scatter_dimension=-1, num_rows=2)
    check_matmul((3, m, 16), 9, (E5M2, E5M2), [(3, 2, 1), (1, 3)], scatter_dimension=1)
    check_matmul((m, 64), 32, fp8, [(m, 2), (2, 2)], transpose_b=True, num_rows=m - 5)
    check_matmul((m, 40), 21, fp8, [(m, 1), (3, 2)], block_size=16, out_dtype=np.float16)
    check_matmul((m, 1024), 7, (np.int8, np.int8), whole, out_dtype=E4M3)
    check_matmul((m, 32), 16, (BF16, BF16), transpose_b=True)
    check_matmul((2, m, 33), 5, (np.float16, np.float16), scatter_dimension=1, num_rows=1)
    check_matmul((m, 16), 16, (BF16, np.float32), transpose_b=True)
    check_matmul((m, 0), 4, (np.float32, np.float32))
    check_matmul((96 * w, 16), 1040, fp8, whole, transpose_b=True)  # several tiles


def matmuls_without_fp8():
    """As on Ampere, where the operands are widened."""
    m = 2 * jax.device_count()
    with mock.patch.object(cuda, "_has_fp8", return_value=False):
        check_matmul((m, 32), 16, (E4M3, E5M2), [(m, 1), (1, 16)], transpose_b=True)


def failures():
    """One rank's error stops the others with the same cause, and the next call works."""
    mesh = ring()
    w = mesh.size

    def program(buf, peers):
        return jaxcoll.barrier(jaxcoll.put(buf, jnp.ones(1), peers[0], "x"), "x")

    step, peers = compiled(program, mesh), np.arange(w, dtype=np.int32)
    with jaxcoll.symmetric_zeros(1, np.float32, mesh) as buf:
        with failure(f"put on rank 0: peer 99 is out of range for a group of {w}"):
            jax.block_until_ready(step(buf, shard([99, *peers[1:]], mesh)))
        expect(step(buf, shard(peers, mesh)).to_array(), np.ones((w, 1)))


def missing_peer():
    """Rank 0 skips a collective. It stays alive, or XLA's own coordinator would end the job."""
    mesh, seconds = ring(), 2

    def program(x, skips):
        return lax.cond(skips[0], lambda: x, lambda: jaxcoll.psum(x, "x"))

    step, x = compiled(program, mesh), shard(np.ones(mesh.size, np.float32), mesh)
    nobody, first = (shard(np.arange(mesh.size) < count, mesh) for count in (0, 1))
    expect(step(x, nobody), np.full(mesh.size, mesh.size))
    configure = extension.native().configure
    configure(seconds, False)
    start = time.monotonic()
    if mesh.local_devices == [mesh.devices[0]]:
        expect(step(x, first), np.ones(mesh.size))
    else:
        with failure(f"psum on rank .*timed out after {seconds} s .*waiting for rank 0"):
            jax.block_until_ready(step(x, first))
        assert time.monotonic() - start < 5 * seconds
    configure(60, False)
    expect(step(x, nobody), np.full(mesh.size, mesh.size))


def deferred_errors():
    """It must come last: the failure is for good."""
    os.environ["JAXCOLL_CUDA_ERRORS"] = "deferred"
    mesh = ring()
    x = integers(mesh.size, 4)
    expect(run(lambda x: jaxcoll.psum(x, "x"), x), to_all(x.sum(0)))
    with jaxcoll.symmetric_zeros(4, np.float32, mesh) as buf:
        y = compiled(lambda buf: jaxcoll.get(buf, rank() + 99, "x")[1], mesh)(buf)
        assert all(np.isnan(piece.data).all() for piece in y.addressable_shards)
        with failure("an earlier call failed.*get on rank .*out of range"):
            buf.to_array()
        with failure("an earlier call failed.*get on rank .*out of range"):
            run(lambda x: jaxcoll.psum(x, "x"), x)


def freeing():
    """Only the stand-in can count what is mapped."""
    mesh, counts = ring(), []
    for _ in range(4):
        with jaxcoll.symmetric_zeros(4, np.float32, mesh):
            counts.append(emulate.library.fake_mapping_count())
    # A process may run ahead of the others by one buffer.
    assert max(counts) <= counts[0] + len(mesh.local_devices), counts
    assert emulate.library.fake_mapping_count() < counts[-1]
