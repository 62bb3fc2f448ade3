"""One process of tests/soak.py."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from support import make_mesh

import jaxcoll

SIZES = 1, 3, 17, 100, 700, 2500, 9000  # int32 elements for each rank
OPS_IN_A_STEP = 13
STEPS_IN_A_LAUNCH = 200


def step(size, buf, salt):
    """Returns the handle and the number of wrong elements."""
    rank, ranks = lax.axis_index("x"), lax.axis_size("x")
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    everyone = jnp.arange(ranks)[:, None]

    def value(source, target):
        return (salt + jnp.arange(size)) % 251 + 3 * source + 7 * target

    x = value(rank, everyone)
    incoming = value(everyone, rank)
    rows, routing = jaxcoll.dispatch(x, jnp.ones(ranks, int), "x", capacity=ranks)
    token = jaxcoll.send(jaxcoll.create_token(), x[0], after, "x")
    buf = jaxcoll.wait(jaxcoll.put(buf, x[1], after, "x", signal=0), before, "x")
    buf, stored = jaxcoll.get(buf, rank, "x", size=size)
    ring = [(source, (source + 1) % ranks) for source in range(ranks)]
    ones = jnp.ones((2, size))
    pairs = [
        (jaxcoll.all_gather(x[0], "x"), value(everyone, 0)),
        (jaxcoll.psum(x, "x"), sum(value(source, everyone) for source in range(ranks))),
        (jaxcoll.psum_scatter(x, "x"), incoming.sum(0)),
        (jaxcoll.ppermute(x, "x", ring), value(before, everyone)),
        (rows, incoming),
        (jaxcoll.combine(rows, routing, "x"), x),
        (jaxcoll.recv(token, x[0], before, "x")[1], value(before, 0)),
        (stored, value(before, 1)),
        (
            jaxcoll.fused_matmul_reduce_scatter(x % 4.0, ones, "x", transpose_b=True),
            (incoming % 4).sum(),
        ),
    ]
    return jaxcoll.barrier(buf, "x"), sum((got != wanted).sum() for got, wanted in pairs)


def launch(buf, first):
    def body(i, state):
        buf, wrong = state
        choice = (i * i + i // 3) % len(SIZES)
        buf, more = lax.switch(choice, [lambda *s, n=n: step(n, *s) for n in SIZES], buf, i)
        return buf, wrong + more

    start = buf, 0 * lax.axis_index("x")
    return lax.fori_loop(first, first + STEPS_IN_A_LAUNCH, body, start)[1][None]


def usage():
    with open("/proc/self/statm") as statm:
        mebibytes = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 2**20
    return np.array([mebibytes, *(len(os.listdir(f"/proc/self/{d}")) for d in ("fd", "task"))])


def run(ops):
    jaxcoll.initialize()
    mesh = make_mesh(jax.device_count())
    mapped = jax.jit(jax.shard_map(launch, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x")))
    launches = max(-(-int(ops) // (OPS_IN_A_STEP * STEPS_IN_A_LAUNCH)), 4)
    history, start = [], time.monotonic()
    for index in range(launches):
        with jaxcoll.symmetric_zeros(max(SIZES) + index % 2 * 50_000, np.int32, mesh) as buf:
            wrong = mapped(buf, index * STEPS_IN_A_LAUNCH)
            assert not any(shard.data.any() for shard in wrong.addressable_shards), index
        history.append(usage())
        if jax.process_index() == 0 and (index + 1) % -(-launches // 10) == 0:
            print(f"{(index + 1) / launches:.0%} after {time.monotonic() - start:.0f} s")
    warm, last = np.max(history[: launches // 2], axis=0), history[-1]
    print(
        f"{launches * OPS_IN_A_STEP * STEPS_IN_A_LAUNCH} ops on each rank were right, in "
        f"{time.monotonic() - start:.0f} s. MiB, descriptors and threads: {warm} at most in the "
        f"first half, {last} at the end"
    )
    # Workers start on demand, so a rare coincidence may add one or two.
    assert (last <= warm + np.array([16, 0, 2])).all()
