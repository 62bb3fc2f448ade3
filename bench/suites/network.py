"""Messages and puts between two hosts of one device each, which are two processes on loopback.

jaxcoll goes through UCX's TCP transport, and "gloo" is two `lax.ppermute`s. "ucx_perftest" is UCX's
own loop of puts (`ucp_put_bw`) on the same two cores, which waits for no put before the next.
"""

import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

import jaxcoll
from bench import loops, mpi, pair, ranks
from bench.collectives import KIB, MIB
from bench.ranks import AXIS
from bench.results import Ratio, Row
from bench.session import Session, speedup
from bench.suites import processes, signals

ROUND_TRIP_TARGET, PUT_TARGET = 3, 0.7


def run(session: Session) -> None:
    is_isolated = mpi.enter_isolation()  # ucx_perftest listens on every interface
    os.environ.update(JAX_NUM_CPU_DEVICES="1", UCX_TLS="tcp", UCX_NET_DEVICES="lo")
    if not is_isolated:
        session.note("ucx_perftest: not measured, since `unshare` cannot keep it on loopback here")
    command = [sys.executable, "-m", __name__, json.dumps(asdict(session))]
    command += [str(processes.free_port()), str(processes.free_port() * is_isolated)]
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(mpi.running([*command, host])) for host in "01"]
        processes.supervise(hosts, [])


def _by_messages(x: jax.Array) -> jax.Array:
    def serve() -> jax.Array:
        return jaxcoll.recv(jaxcoll.send(jaxcoll.create_token(), x, 1, AXIS), x, 1, AXIS)[1]

    def answer() -> jax.Array:
        token, y = jaxcoll.recv(jaxcoll.create_token(), x, 0, AXIS)
        jaxcoll.send(token, signals.reply(y), 0, AXIS)
        return y

    is_first = lax.axis_index(AXIS) == 0
    return is_first * lax.cond(is_first, serve, answer)  # as ppermute leaves zeros on rank 1


def _round_trips(session: Session) -> None:
    mesh = ranks.line(2)
    for size in session.pick([KIB, 64 * KIB, MIB], check=[KIB]):
        case, count = {"bytes": size}, size // 4
        if not session.wants("network-messages", case):
            continue
        repeaters = {}
        # Ours are in the branches of a conditional, and their side effects keep them there.
        for name, trip, calls in ("jaxcoll", _by_messages, 0), ("gloo", signals.two_ppermutes, 2):
            zeros = ranks.distribute(np.zeros((2, count), np.int32), mesh)
            repeaters[name] = loops.Loop.of(name, trip, zeros, mesh, collectives=calls)
            ranks.check_parts(name, repeaters[name](3), np.outer([3, 0], np.arange(1, count + 1)))
        times = loops.compare_loops(session, repeaters)
        target = ROUND_TRIP_TARGET if size == KIB else None
        session.record_times("network-messages", case, times, speedup(times, "gloo", target))


def _perftest_seconds(port: int, size: int, puts: int) -> float:
    """Host 1 is the server. Each child inherits its host's core."""
    (folder,) = importlib.util.find_spec("libucx").submodule_search_locations
    command = [f"{folder}/bin/ucx_perftest", "-p", str(port), "-t", "ucp_put_bw", "-s", str(size)]
    command += ["-n", str(puts), "-w", str(puts // 4), "-f"]
    options = {"env": os.environ | {"LD_LIBRARY_PATH": f"{folder}/lib"}, "timeout": 120}
    multihost_utils.sync_global_devices("ucx_perftest")
    if jax.process_index() == 1:
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True, **options)
        return 1.0  # only host 0 records
    deadline, listening = time.monotonic() + 60, f":{port:04X} 00000000:0000 0A"
    while listening not in Path("/proc/net/tcp").read_text() and time.monotonic() < deadline:
        time.sleep(0.01)
    report = subprocess.check_output([*command, "127.0.0.1"], text=True, **options)
    return size / (float(report.splitlines()[-1].split()[5]) * MIB)  # the overall MiB/s


def _puts(session: Session, port: int) -> None:
    def put(state: tuple[jaxcoll.SymmetricBuffer, jax.Array]) -> tuple:
        buf, x = state
        is_first = lax.axis_index(AXIS) == 0
        return lax.cond(is_first, lambda: jaxcoll.put(buf, x, 1, AXIS), lambda: buf), x

    mesh = ranks.line(2)
    for size in session.pick([MIB, 16 * MIB], check=[MIB]):
        case, x = {"bytes": size}, np.arange(size // 4, dtype=np.int32)
        if not session.wants("network-puts", case):
            continue
        buf = jaxcoll.symmetric_zeros(x.shape, x.dtype, mesh)
        loop = loops.Loop.of("put", put, (buf, ranks.distribute([x, x], mesh)), mesh, collectives=0)
        jax.block_until_ready(loop(1))
        multihost_utils.sync_global_devices("put")
        ranks.check_parts("put", buf.to_array(), [0 * x[None], x[None]])
        puts = session.pick(1024 * MIB // size, quick=256 * MIB // size, check=4)
        samples: dict[str, list[float]] = {"jaxcoll": [], "ucx_perftest": []}
        for _ in range(session.pick(5, quick=2, check=1)):
            multihost_utils.sync_global_devices("puts")
            jax.block_until_ready(loop(puts // 4))
            start = time.perf_counter()
            jax.block_until_ready(loop(puts))
            samples["jaxcoll"].append((time.perf_counter() - start) / puts)
            # Host 1 waits here without polling, and its network thread takes the puts.
            if port:
                samples["ucx_perftest"].append(_perftest_seconds(port, size, puts))
        rates = {name: size / statistics.median(each) for name, each in samples.items() if each}
        target = PUT_TARGET if size == 16 * MIB else None
        share = [rates["jaxcoll"] / rates["ucx_perftest"]] if port else []
        ratios = [Ratio("vs ucx_perftest", value, target) for value in share]
        session.record(Row("network-puts", case, rates, ratios, "B/s"))
        buf.free()


def _be_a_host(session_json: str, port: str, perftest_port: str, host: str) -> None:
    session = Session(**json.loads(session_json))
    session = session if host == "0" else replace(session, log=None)
    os.environ["JAXCOLL_HOST"] = host
    pair.take_a_core(int(host))
    pair.connect(port, int(host), network=True)
    _round_trips(session)
    _puts(session, int(perftest_port))
    multihost_utils.sync_global_devices("the end")


if __name__ == "__main__":
    _be_a_host(*sys.argv[1:])
