"""Correct jobs whose processes differ, and some wrong ones, for tests/core/test_matching.py."""

import concurrent.futures
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from programs.across_processes import check, spread
from programs.faults import meet
from support import distinct, fails_at_run_time, make_mesh, on_each

import jaxcoll


def total(x):
    return jaxcoll.psum(x, "x")


def warm_cache_in_one_process(mesh, me):
    with tempfile.TemporaryDirectory() as cache:  # JAX writes only from process 0
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        x = distinct(mesh.size, 3)
        on_each(total, mesh).lower(spread(x, mesh)).compile()
        twins = on_each(total, mesh), on_each(total, mesh)
        for step in range(8):
            check(twins[step % 2](spread(x * step, mesh)), np.stack([x.sum(0) * step] * mesh.size))
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def compiling_from_threads(mesh, me):
    x = distinct(mesh.size)
    lowered = [on_each(lambda x, k=k: total(x) * k, mesh).lower(spread(x, mesh)) for k in range(6)]
    with concurrent.futures.ThreadPoolExecutor(6 if me == 0 else 1) as threads:
        compiled = list(threads.map(lambda program: program.compile(), lowered))
    for k, program in enumerate(compiled):
        check(program(spread(x, mesh)), np.full(mesh.size, k * x.sum()))


def threads_call_one_function(mesh, me):
    mapped, x = on_each(total, mesh), spread(distinct(mesh.size), mesh)
    expected = np.full(mesh.size, distinct(mesh.size).sum())
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: check(mapped(x), expected), range(300)))


def one_process_logs_a_look_alike(mesh, me):
    def sums(x):
        results = [total(x * scale) for scale in (1, 10, 100)]
        if me == 0:
            jax.debug.callback(lambda _: None, results[2])
        return jnp.stack(results)

    ones = np.ones(mesh.size, np.float32)
    check(on_each(sums, mesh)(spread(ones, mesh)), np.outer(ones, [1, 10, 100]) * mesh.size)


def a_retry_gets_no_old_message(mesh, me):
    def shift(x, is_faulty):
        rank = lax.axis_index("x")
        token = jaxcoll.send(jaxcoll.create_token(), x, (rank + 1) % mesh.size, "x")
        return jaxcoll.recv(token, x, (rank - 1) % mesh.size + 99 * is_faulty, "x")[1] + me

    mapped, x = on_each(shift, mesh), distinct(mesh.size)
    with fails_at_run_time("out of range"):
        mapped(spread(x, mesh), spread(np.ones(mesh.size, int), mesh)).block_until_ready()
    check(
        mapped(spread(10 * x, mesh), spread(np.zeros(mesh.size, int), mesh)),
        np.roll(10 * x, 1) + me,
    )


def a_failure_beside_a_collective_of_gloo(mesh, me):
    def program(x, peer):
        return lax.psum(x + jaxcoll.send(jaxcoll.create_token(), x, peer, "x"), "x")

    mapped, x = on_each(program, mesh), spread(distinct(mesh.size), mesh)
    peers = np.arange(mesh.size)
    with fails_at_run_time("peer -1 is out of range"):
        mapped(x, spread(peers - 1, mesh)).block_until_ready()
    check(mapped(x, spread(peers, mesh)), np.full(mesh.size, distinct(mesh.size).sum()))
    assert len(jaxcoll.drop_leftovers().messages) == jax.local_device_count()


def known_programs_are_not_mixed(mesh, me):
    plain = on_each(lambda x: jaxcoll.psum(x, "x"), mesh)
    scaled = on_each(lambda x: jaxcoll.psum(x * 1000, "x"), mesh)
    ones = np.ones(mesh.size, np.float32)
    for _ in range(2):
        check(plain(spread(ones, mesh)), ones * mesh.size)
        check(scaled(spread(ones, mesh)), ones * mesh.size * 1000)
        with fails_at_run_time("different programs"):
            (plain, scaled)[me](spread(ones, mesh)).block_until_ready()


def a_stock_export(mesh, me):
    x = distinct(mesh.size)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxcoll_v1_reduce")]
    stored = jax.export.export(on_each(total, mesh), disabled_checks=allowed)(spread(x, mesh))
    call = jax.jit(stored.call) if me == 0 else on_each(total, mesh)
    check(call(spread(x, mesh)), np.full(mesh.size, x.sum()))


def run():
    """All in one job, since starting one takes longer than any of them."""
    jaxcoll.initialize()
    for case in (
        warm_cache_in_one_process,
        compiling_from_threads,
        threads_call_one_function,
        one_process_logs_a_look_alike,
        a_retry_gets_no_old_message,
        a_failure_beside_a_collective_of_gloo,
        known_programs_are_not_mixed,
        a_stock_export,
    ):
        case(make_mesh(jax.device_count()), jax.process_index())
        meet(case.__name__)
