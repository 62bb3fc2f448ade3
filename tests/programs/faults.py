"""Jobs in which something goes wrong, for tests/core/test_faults.py."""

import contextlib
import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs.across_processes import check, spread
from support import distinct, fails_at_run_time, make_mesh, on_each

import jaxcoll
from jaxcoll._src.core import jax_private


def meet(name):
    jax_private.key_value_store().wait_at_barrier(name, 200_000)


def psum_on(mesh, axis="x"):
    mapped = on_each(lambda x: jaxcoll.psum(x, axis), mesh)

    def prepare(x):
        placed = spread(x, mesh)
        return lambda: mapped(placed).block_until_ready()

    return prepare


def set_timeout(seconds):
    os.environ["JAXCOLL_TIMEOUT"] = str(seconds)
    jaxcoll.initialize()  # reads it


def peer_ends(how, op):
    jaxcoll.initialize()
    call = psum_on(make_mesh(2))(distinct(2))
    call()
    if jax.process_index() == 1:
        time.sleep(1.5)
        print("ending at", time.monotonic())
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "raises":
            raise KeyError("no such weight")
        return
    if op == "recv":
        call = lambda: jaxcoll.recv(jaxcoll.create_token(), distinct(1), 1)[1].block_until_ready()  # noqa: E731
    if op == "symmetric_zeros":
        call = lambda: jaxcoll.symmetric_zeros(1, int, make_mesh(2))  # noqa: E731
    with fails_at_run_time("") as caught:
        call()
    print("noticed at", time.monotonic(), caught.value)
    os._exit(0)  # jax.distributed would wait for the dead process


def frozen_skipping_and_late():
    jaxcoll.initialize()
    mesh, me = make_mesh(2), jax.process_index()
    prepare = psum_on(mesh)
    calls = [prepare(distinct(2, 50_000) * step) for step in range(4)]
    calls[0]()
    set_timeout(1)
    if me == 1:
        print("freezing")
        os.kill(os.getpid(), signal.SIGSTOP)
    # It wakes into the call that its peer has given up, which must not meet the next one.
    with fails_at_run_time(r"psum on rank 0 .*timed out after 1 s .* rank 1 \(device \d+\)"):
        calls[1]()
    print("timed out")
    set_timeout(100)
    time.sleep(me * 1.5)
    check(calls[2](), [2 * distinct(2, 50_000).sum(0)] * np.ones((2, 1)))

    def maybe(x, skip):
        return lax.cond(skip, lambda: x, lambda: jaxcoll.all_gather(x, "x").sum())

    mapped = on_each(maybe, mesh)
    with fails_at_run_time("rank 1 .* skipped this call") if me == 0 else contextlib.nullcontext():
        mapped(spread(distinct(2), mesh), spread(np.array([False, True]), mesh)).block_until_ready()
    check(mapped(spread(10 * distinct(2), mesh), spread(np.zeros(2, bool), mesh)), np.full(2, 30))

    set_timeout(1)
    if me == 0:
        with fails_at_run_time("timed out"):
            calls[3]()
    meet("skipped")
    set_timeout(100)
    check(prepare(distinct(2, 3))(), [distinct(2, 3).sum(0)] * np.ones((2, 1)))
    if me == 1:
        with fails_at_run_time("skipped this whole launch"):
            calls[3]()
    check(calls[1](), [distinct(2, 50_000).sum(0)] * np.ones((2, 1)))


def late_for_a_first_launch():
    """The programs differ in a constant, and so in XLA's run ids."""
    jaxcoll.initialize()
    mesh, me = make_mesh(2), jax.process_index()
    mapped = (
        on_each(lambda x: jaxcoll.psum(x + me, "x"), mesh)
        .lower(spread(distinct(2), mesh))
        .compile()
    )
    set_timeout(0.5 if me == 0 else 100)
    if me == 1:
        meet("gave up")
    with fails_at_run_time("timed out" if me == 0 else "gave up on it"):
        mapped(spread(distinct(2), mesh)).block_until_ready()
    set_timeout(100)
    if me == 0:
        meet("gave up")
    for step in 10, 100:
        check(mapped(spread(step * distinct(2), mesh)), np.full(2, 3 * step + 1))


def disagreements():
    jaxcoll.initialize()
    mesh, me = make_mesh(jax.device_count()), jax.process_index()
    n = mesh.size
    total = on_each(lambda x: jaxcoll.psum(x, "x"), mesh)
    largest = on_each(lambda x: jaxcoll.pmax(x, "x"), mesh)
    x = distinct(n, 4)

    def dispatch(capacity):
        return on_each(lambda x: jaxcoll.dispatch(x, [1] * n, "x", capacity=capacity)[0], mesh)

    for sides, shown in [
        ([(total, x), (total, distinct(n, 6))], ["float32[4]", "float32[6]"]),
        ([(total, x), (total, x.astype(np.int32))], ["float32[4]", "int32[4]"]),
        ([(total, x), (largest, x)], ["psum(", "pmax("]),
        ([(dispatch(8), x), (dispatch(9), x)], ["capacity=8", "capacity=9"]),
    ]:
        function, values = sides[me == 1]
        with fails_at_run_time("different programs") as caught:
            function(spread(values, mesh)).block_until_ready()
        assert all(text in str(caught.value) for text in shown), caught.value
        check(total(spread(x, mesh)), np.stack([x.sum(0)] * n))
    with pytest.raises(ValueError, match=r"float32\[[45]\] on .* for float32\[[45]\]"):
        jaxcoll.symmetric_zeros(4 + (me == 1), np.float32, mesh)
    jaxcoll.symmetric_zeros(4, np.float32, mesh).free()


def a_result_that_only_one_process_wants():
    jaxcoll.initialize()
    mesh = make_mesh(2)
    mapped, x = on_each(lambda x: jaxcoll.psum(x, "x"), mesh), spread(distinct(2), mesh)
    mapped(x).block_until_ready()
    if jax.process_index() == 0:
        time.sleep(2)
        check(mapped(x), np.full(2, 3))
    else:
        mapped(x)


def stuck_call():
    def program(x):
        return lax.cond(
            lax.axis_index("x") == 0, lambda: jaxcoll.all_gather(x, "x").sum(), lambda: x
        )

    compiled = on_each(program, make_mesh(2)).lower(distinct(2)).compile()
    return lambda: compiled(distinct(2))


def interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit SIG_IGN
    call = stuck_call()
    try:
        result = call()
        time.sleep(0.1)
        print("waiting")
        np.asarray(result)
    except (KeyboardInterrupt, jax.errors.JaxRuntimeError):
        print("back at", time.monotonic())
    check(psum_on(make_mesh(2))(distinct(2))(), np.full(2, 3))


def exit_with_work_in_flight():
    stuck_call()()
    jaxcoll.recv(jaxcoll.create_token(), jax.device_put(jnp.ones(1), jax.devices()[2]), 1)
    print("leaving at", time.monotonic())


def send_to_rank_100():
    jax.jit(lambda dst: jaxcoll.send(jaxcoll.create_token(), 1.0, dst))(100)
    print("leaving at", time.monotonic())


def idle():
    def busy_seconds():
        threads = [t for t in os.listdir("/proc/self/task") if "jaxcoll" in _read(t, "comm")]
        assert threads
        return sum(int(_read(thread, "schedstat").split()[0]) for thread in threads) / 1e9

    set_timeout(1)
    result = stuck_call()()
    with fails_at_run_time("timed out"):
        result.block_until_ready()
    time.sleep(0.2)
    after_waiting = busy_seconds()
    assert after_waiting < 0.25
    time.sleep(1)
    assert busy_seconds() == after_waiting


def _read(thread, name):
    with open(f"/proc/self/task/{thread}/{name}") as file:
        return file.read()


def hold_a_heap():
    jaxcoll.symmetric_zeros(2**20, np.float32, make_mesh(1))
    print("holding")
    time.sleep(200)
