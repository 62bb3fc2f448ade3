"""Collectives of f32 on two hosts of two devices each. The hosts are two processes on loopback.

jaxcoll works in two levels: shared memory within a host, and gloo between the hosts. "gloo" is
`lax` on the same four devices. Each host has one core, and the bytes are those of one operand.
"""

import contextlib
import json
import os
import sys
from dataclasses import asdict, replace

from jax import lax
from jax.experimental import multihost_utils

import jaxcoll
from bench import loops, mpi, pair, ranks
from bench.collectives import KIB, MIB, Problem
from bench.session import Session, speedup
from bench.suites import processes

SIZES = (KIB, 8 * KIB, 64 * KIB, MIB, 16 * MIB)
LARGE_TARGET, SMALL_TARGET = 1.3, 0.95

# Each op's custom calls within a host. Counting them also shows that it has taken two levels.
_CALLS = {"psum": 2, "all_gather": 1}


def run(session: Session) -> None:
    command = [sys.executable, "-m", __name__, json.dumps(asdict(session))]
    command.append(str(processes.free_port()))
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(mpi.running([*command, host])) for host in "01"]
        processes.supervise(hosts, [])


def _measure(session: Session) -> None:
    mesh = ranks.line(4)
    for op, calls in _CALLS.items():
        for size in session.pick(SIZES, quick=[KIB, MIB], check=[KIB]):
            case = {"op": op, "bytes": size}
            if not session.wants("hosts", case):
                continue
            problem = Problem.of(op, size, mesh.size)
            repeaters = {
                "jaxcoll": problem.loop(jaxcoll, mesh, calls),
                "gloo": problem.loop(lax, mesh),
            }
            times = loops.compare_loops(session, repeaters)
            target = LARGE_TARGET if size >= MIB else SMALL_TARGET
            session.record_times("hosts", case, times, speedup(times, "gloo", target))


def _be_a_host(session_json: str, port: str, host: str) -> None:
    session = Session(**json.loads(session_json))
    os.environ["JAXCOLL_HOST"] = host
    pair.take_a_core(int(host))
    pair.connect(port, int(host))
    _measure(session if host == "0" else replace(session, log=None))
    multihost_utils.sync_global_devices("the end")


if __name__ == "__main__":
    _be_a_host(*sys.argv[1:])
