"""Ordinary programs that XLA's GPU compiler and runtime treat in ways that a handler may miss.

h100.py compiles those of `PROGRAMS` without a GPU.
"""

import time
from unittest import mock

import emulate
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tools import compiled, expect, failure, integers, rank, ring, run, settings, shard, to_all

import jaxcoll


def _after():
    return (rank() + 1) % lax.axis_size("x")


def _before():
    return (rank() - 1) % lax.axis_size("x")


def _shift_into_own_slice(x):
    x = 2 * x
    pairs = [(r, r + 1) for r in range(lax.axis_size("x") - 1)]
    return x.at[:8].set(jaxcoll.ppermute(x[:8], "x", pairs))


def _dispatch_into_own_slice(x):
    x, splits = 2 * x, 8 * (jnp.arange(lax.axis_size("x")) == rank())
    return x.at[:8].set(jaxcoll.dispatch(x[:8], splits, "x", capacity=8)[0])


def _ragged_under_vmap(x):
    sizes = 4 * (jnp.arange(lax.axis_size("x")) == rank())
    spans = (0 * sizes, sizes) * 2
    move = lambda rows: jaxcoll.ragged_all_to_all(rows, -rows, *spans, axis_name="x")  # noqa: E731
    return jax.vmap(move)(x.reshape(4, 4, -1)).reshape(x.shape)


def _psum_in_scan(x):
    return lax.map(lambda row: jaxcoll.psum(row, "x"), x)


def _layers(x):
    """Enough calls for a graph."""
    for layer in range(8):
        x = jaxcoll.pmax(x + layer, "x")
    return x


def _gradient(x):
    def loss(a):
        a = jnp.tile(a, (lax.axis_size("x"), 1))
        return jaxcoll.fused_matmul_reduce_scatter(a, x[:, :32].T @ x, "x", transpose_b=True).sum()

    return jax.grad(loss)(x)


def _written_order(x):
    """Nothing but the order of the lines says that the second recv must not come first."""
    token = jaxcoll.create_token
    jaxcoll.send(token(), x, _after(), "x", tag=1)
    first = jaxcoll.recv(token(), x, _before(), "x", tag=1)[1]
    jaxcoll.send(token(), first + 1, _before(), "x", tag=2)
    return jaxcoll.recv(token(), x, _after(), "x", tag=2)[1]


def _shifted(x):
    y = 2 * x
    y[1:, :8], y[0, :8] = 2 * x[:-1, :8], 0
    return y


def _gradient_of(x):
    row = np.einsum("wik,wij->wj", x[:, :, :32], x)
    return np.broadcast_to(len(x) * row[:, None], x.shape)


# Each takes a (16, 64) array. The second of a pair takes and gives those of all ranks.
PROGRAMS = {
    "shift into own slice": (_shift_into_own_slice, _shifted),
    "dispatch into own slice": (_dispatch_into_own_slice, lambda x: 2 * x),
    "ragged_all_to_all under vmap": (_ragged_under_vmap, lambda x: x),
    "psum in scan": (_psum_in_scan, lambda x: to_all(x.sum(0))),
    "layers": (_layers, lambda x: to_all(x.max(0) + 28)),
    "gradient": (_gradient, _gradient_of),
    "written order": (_written_order, lambda x: x + 1),
}


def get_in_scan(buf, x):
    buf = jaxcoll.put(buf, x, rank(), "x")
    get = lambda buf, i: jaxcoll.get(buf, rank(), "x", offset=i, size=1)  # noqa: E731
    return lax.scan(get, buf, jnp.arange(len(x)))[1][:, 0]


def hazards():
    """Three times each, since XLA replays a graph only after a first run."""
    mesh = ring()
    for name, (function, reference) in PROGRAMS.items():
        print(name, flush=True)
        step = compiled(lambda x, function=function: function(x[0])[None], mesh)
        for seed in range(3):
            x = integers(mesh.size, 16, 64, seed=seed)
            expect(step(shard(x, mesh)), reference(x) + 0.0, 1e-6)
    with jaxcoll.symmetric_zeros((16, 64), np.float32, mesh) as buf:
        step = compiled(lambda buf, x: get_in_scan(buf, x[0])[None], mesh)
        expect(step(buf, shard(x, mesh)), x)


def processes_that_differ():
    """XLA's run id then differs too."""
    mesh, me = ring(), jax.process_index()
    x = integers(mesh.size, 4)
    step = compiled(lambda x: jaxcoll.psum(jnp.abs(x), "x"), mesh)
    if me == 0:
        from_this_line = step(shard(x, mesh))
        expect(from_this_line, to_all(np.abs(x).sum(0)))
        jax.clear_caches()
    else:
        expect(step(shard(x, mesh)), to_all(np.abs(x).sum(0)))
    expect(step(shard(x, mesh)), to_all(np.abs(x).sum(0)))
    factors = np.array([[device.process_index + 1.0] for device in mesh.devices])
    both = run(lambda x: (jaxcoll.psum(x * (me + 1.0), "x"), jaxcoll.pmax(x * (2.0 - me), "x")), x)
    expect(both[0], to_all((factors * x).sum(0)), 1e-6)
    expect(both[1], to_all(((3 - factors) * x).max(0)), 1e-6)


def donation():
    """The compiler pass must keep it."""
    mesh = ring()
    spec, x = jax.P("x"), integers(mesh.size, 16)
    total = jax.shard_map(
        lambda x: x + jaxcoll.psum(x, "x"), mesh=mesh, in_specs=spec, out_specs=spec
    )
    step = jax.jit(total, donate_argnums=0).lower(shard(x, mesh)).compile()
    assert "input_output_alias" in step.as_text()
    expect(step(shard(x, mesh) + 0), x + x.sum(0))


def stored_program():
    """It comes first in its process, so that nothing has been lowered."""
    mesh = ring()
    x, spec = integers(mesh.size, 4), jax.P("x")
    with mock.patch("jaxcoll._src.cuda.gpus.all_gpus", list):  # as on a machine without a GPU
        total = jaxcoll.export(
            lambda x: jaxcoll.psum(x, "x"), mesh=mesh, in_specs=spec, out_specs=spec
        )
        data = total(jax.ShapeDtypeStruct(x.shape, x.dtype)).serialize()
    expect(jaxcoll.deserialize(data, mesh=mesh).call(shard(x, mesh)), to_all(x.sum(0)))


def raising_callback():
    """XLA stops the program on one device, and the others hear of it at once."""
    mesh = ring()

    def check(x):
        if x[0] < 0:
            raise RuntimeError("jaxcoll: the test's callback fails")
        return x

    step = compiled(lambda x: jaxcoll.psum(jax.pure_callback(check, jax.typeof(x), x), "x"), mesh)
    good = np.arange(mesh.size, dtype=np.float32)
    expect(step(shard(good, mesh)), np.full(mesh.size, good.sum()))
    start = time.monotonic()
    with settings(timeout=2 if emulate.library else 60), failure("callback|timed out"):
        jax.block_until_ready(step(shard(good - 1, mesh)))
    assert time.monotonic() - start < 30
    if emulate.library:
        emulate.library.fake_end_executions()
    expect(step(shard(good + 1, mesh)), np.full(mesh.size, good.sum() + mesh.size))


def recv_before_send():
    """One thread launches the program that waits, and then the one that sends, on two GPUs."""
    first, last = jax.local_devices()[0], jax.local_devices()[-1]
    x, token = integers(5), jaxcoll.create_token
    data, like = jax.device_put(x, first), jax.device_put(0 * x, last)
    send = (
        jax.jit(lambda x: jaxcoll.send(token(), x, jax.devices().index(last))).lower(data).compile()
    )
    y = jax.jit(lambda x: jaxcoll.recv(token(), x, jax.devices().index(first))[1])(like)
    send(data)
    expect(y, x)
